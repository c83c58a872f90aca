"""Turns texts, token ids and pairs of texts into the requests of a model that embeds or scores."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from octavo.errors import InvalidRequestError
from octavo.params import checks
from octavo.pooling_params import PoolingParams
from octavo.runtime.request import Request, RequestBuilder
from octavo.sampling.rules import TokenRules
from octavo.sampling_params import RequestOutputKind, SamplingParams
from octavo.text.tokenizer import require_unicode
from octavo.text.tokenizer_files import read_settings
from octavo.text.truncation import Truncation

# An encoding takes far more memory than its ids.
_TOKENIZED_AT_ONCE = 512
_request_numbers = itertools.count()


class PoolingInput(NamedTuple):
    content: str | tuple[str, str] | list[int]
    params: PoolingParams
    # The caller's argument that holds it, and its place there.
    field: str
    position: int
    # The most tokens of its first and its second text.
    limits: tuple[int | None, int | None] = (None, None)


@dataclass(frozen=True)
class PoolingOptions:
    """What holds for all inputs of a call."""

    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "right"
    # For inputs whose `PoolingParams` have none.
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None


# Token ids, and their types if they are a pair's.
_Tokens: TypeAlias = tuple[list[int], list[int] | None]


class PoolingRequests:
    """Safe to use from any thread. It raises `InvalidRequestError`."""

    def __init__(self, builder: RequestBuilder) -> None:
        self._config = builder.config
        self._builder = builder
        self._params = SamplingParams(temperature=0, output_kind=RequestOutputKind.FINAL_ONLY)
        # The constructor takes 0 only beside prompt_logprobs.
        self._params.max_tokens = 0
        self._rules = TokenRules()
        settings = read_settings(self._config.source.folder / "sentence_bert_config.json")
        self._lowers_case = bool(settings.get("do_lower_case"))

    def build(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> list[Request]:
        arrival_time = time.time()
        priority = checks.integer("priority", options.priority, -(2**63), 2**63 - 1)
        if priority and self._config.arguments.scheduling_policy != "priority":
            raise InvalidRequestError(
                "A priority needs an engine started with --scheduling-policy priority.", "priority"
            )
        if options.cache_salt == "":
            raise checks.refusal("cache_salt", "a string that is not empty", "")
        salt = (options.cache_salt or "").encode(errors="surrogatepass")
        requests = []
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            batch = inputs[start : start + _TOKENIZED_AT_ONCE]
            for item, (token_ids, types) in zip(batch, self._tokenize(batch, options), strict=True):
                self._check(token_ids, item)
                request = Request(
                    f"pooling-{next(_request_numbers)}",
                    None,
                    token_ids,
                    self._params,
                    len(token_ids),
                    arrival_time,
                    self._rules,
                    priority,
                    salt,
                    # XLM-RoBERTa gives both texts the same type.
                    second_text_start=types.index(1) if types and 1 in types else None,
                )
                requests.append(request)
        return requests

    def _tokenize(self, batch: Sequence[PoolingInput], options: PoolingOptions) -> list[_Tokens]:
        texts = [self._clean(item.content, item.field) for item in batch if not isinstance(item.content, list)]
        backend = self._builder.tokenizer.backend
        encodings = iter(backend.encode_batch_fast(texts, add_special_tokens=options.add_special_tokens))
        results: list[_Tokens] = []
        for item in batch:
            encoding = None if isinstance(item.content, list) else next(encodings)
            token_ids: Any = list(item.content) if encoding is None else encoding.ids
            types = encoding.type_ids if encoding is not None and isinstance(item.content, tuple) else None
            total = item.params.truncate_prompt_tokens or options.truncate_prompt_tokens
            if total or any(item.limits):
                truncation = Truncation(self._total_limit(total), item.limits, options.truncation_side)
                if truncation.may_cut(len(token_ids)):
                    kept = truncation.kept_positions(
                        [0] * len(token_ids) if encoding is None else encoding.sequence_ids
                    )
                    token_ids, types = [token_ids[at] for at in kept], types and [types[at] for at in kept]
            results.append((token_ids, types))
        return results

    def _clean(self, content: str | tuple[str, str], field: str) -> str | tuple[str, ...]:
        if isinstance(content, tuple):
            return tuple(str(self._clean(text, field)) for text in content)
        require_unicode(content, field)
        return content.lower() if self._lowers_case else content

    def _total_limit(self, asked: int | None) -> int | None:
        context = self._config.max_model_len
        if asked is not None and asked > context:
            raise checks.refusal("truncate_prompt_tokens", f"-1, or at most the model's limit of {context}", asked)
        return context if asked == -1 else asked

    def _check(self, token_ids: list[int], item: PoolingInput) -> None:
        context, size = self._config.max_model_len, self._config.vocabulary_size
        if not token_ids:
            fault = "The input is empty. It needs at least one token."
        elif len(token_ids) > context:
            fault = (
                f"This model's maximum context length is {context} tokens, but the input has {len(token_ids)}. "
                "Shorten it, or set truncate_prompt_tokens to -1."
            )
        elif min(token_ids) < 0 or max(token_ids) >= size:
            fault = f"The input holds a token id outside the model's vocabulary (0 to {size - 1})."
        else:
            return
        raise InvalidRequestError(f"At index {item.position} of `{item.field}`: {fault}", item.field)
