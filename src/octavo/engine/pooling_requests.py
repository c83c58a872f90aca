"""Turns texts, token ids and pairs of texts into the requests of a model that embeds or scores."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from octavo.common import checks
from octavo.config.pooling import read_pooler_config
from octavo.engine.input_processor import InputProcessor, Request
from octavo.errors import InvalidRequestError
from octavo.pooling_params import PoolingParams
from octavo.sampling.rules import TokenRules
from octavo.sampling_params import RequestOutputKind, SamplingParams
from octavo.text.tokenizer import require_unicode
from octavo.text.tokenizer.long_text import LongTexts
from octavo.text.tokenizer.truncation import Truncation

# An encoding takes far more memory than its ids.
_TOKENIZED_AT_ONCE, _CHARS_AT_ONCE = 512, 2**18
_request_numbers = itertools.count()


class PoolingInput(NamedTuple):
    content: str | tuple[str, str] | list[int]
    params: PoolingParams
    # The caller's argument that holds it, and its index there.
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
    # Called with each request as it is made, and may raise to end the work.
    on_request: Callable[[Request], None] | None = None


# Token ids, and their types if they are a pair's.
_Tokens: TypeAlias = tuple[list[int], list[int] | None]


class PoolingRequests:
    """Safe to use from any thread. It raises `InvalidRequestError`."""

    def __init__(self, input_processor: InputProcessor) -> None:
        self._config = input_processor.config
        self._tokenizer = input_processor.tokenizer
        self._long_texts = LongTexts(input_processor.tokenizer, input_processor.config)
        self._params = SamplingParams(temperature=0, output_kind=RequestOutputKind.FINAL_ONLY)
        # The constructor takes 0 only beside prompt_logprobs.
        self._params.max_tokens = 0
        self._rules = TokenRules()
        self._texts = input_processor.config.texts
        default_limit = read_pooler_config(self._config.arguments.pooler_config).truncate_prompt_tokens
        self._default_limit = default_limit and min(default_limit, self._config.max_model_len)
        special = [
            input_processor.tokenizer.added_tokens[token_id] for token_id in input_processor.tokenizer.special_token_ids
        ]
        self._special_tokens = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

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
        requests, skipped = [], self._count_skipped(options)
        for batch in self._batches(inputs, options):
            for item, (token_ids, types) in zip(batch, self._tokenize(batch, options), strict=True):
                self._check(token_ids, item)
                while len(token_ids) > 1 and token_ids[-1] == self._texts.padding_id:
                    token_ids.pop()
                # XLM-RoBERTa gives both texts the same type.
                second_start = types.index(1) if types and 1 in types else None
                if skipped and isinstance(item.content, str):
                    second_start = min(skipped, len(token_ids) - 1)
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
                    second_text_start=second_start,
                )
                requests.append(request)
                if options.on_request is not None:
                    options.on_request(request)
        return requests

    def _count_skipped(self, options: PoolingOptions) -> int:
        """The tokens at the start of a text that are not pooled: the prompt's, and the special ones before them."""
        if self._texts.includes_prompt or not self._texts.prompt:
            return 0
        token_ids = self._tokenizer.encode(self._clean("", "prompt", self._texts.prompt), options.add_special_tokens)
        return len(token_ids) - len(self._tokenizer.special_token_ids.intersection(token_ids[-1:]))

    def _batches(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> Iterator[list[PoolingInput]]:
        """The inputs with their texts cleaned, and shortened as far as truncation would drop their tokens."""
        # One query is paired with many documents, so it is processed only once.
        clean, shorten = lru_cache(2)(self._clean), lru_cache(2)(self._long_texts.shortened)
        batch: list[PoolingInput] = []
        size = 0
        for item in inputs:
            if not isinstance(item.content, list):
                given = item.content if isinstance(item.content, tuple) else (item.content,)
                texts = [clean(text, item.field, "" if at else self._texts.prompt) for at, text in enumerate(given)]
                for index, count in enumerate(self._needed_counts(item, texts, options)):
                    if count is not None:
                        texts[index] = shorten(texts[index], count, options.truncation_side)
                    elif self._long_texts.cannot_fit(texts[index]):
                        raise _refusal(item, self._too_long(f"far more, in {len(texts[index]):,} characters"))
                    self._long_texts.check_size(texts[index], item.field)
                size += sum(map(len, texts))
                item = item._replace(content=texts[0] if len(texts) == 1 else (texts[0], texts[1]))
            batch.append(item)
            if len(batch) == _TOKENIZED_AT_ONCE or size > _CHARS_AT_ONCE:
                yield batch
                batch, size = [], 0
        yield batch

    def _needed_counts(self, item: PoolingInput, texts: list[str], options: PoolingOptions) -> list[int | None]:
        """For each text, the tokens beyond which more make no difference to its truncation. None if none is cut."""
        total = self._total_limit(item, options)
        if total and len(texts) == 2 and self._long_texts.is_moderate(shorter := min(texts, key=len)):
            # The text with more tokens gets the odd one, so it must still have more. A token has a byte at least.
            total = max(total, len(shorter.encode()) + 1)
        context = self._config.max_model_len
        return [limit if limit and limit <= context else total for limit in item.limits[: len(texts)]]

    def _tokenize(self, batch: Sequence[PoolingInput], options: PoolingOptions) -> list[_Tokens]:
        texts = [item.content for item in batch if not isinstance(item.content, list)]
        encodings = iter(self._tokenizer.encode_all(texts, options.add_special_tokens))
        results: list[_Tokens] = []
        for item in batch:
            encoding = None if isinstance(item.content, list) else next(encodings)
            token_ids: Any = list(item.content) if encoding is None else encoding.ids
            types = encoding.type_ids if encoding is not None and isinstance(item.content, tuple) else None
            total = self._total_limit(item, options)
            if total or any(item.limits):
                truncation = Truncation(total, item.limits, options.truncation_side)
                if truncation.may_cut(len(token_ids)):
                    kept = truncation.kept_positions(
                        [0] * len(token_ids) if encoding is None else encoding.sequence_ids
                    )
                    token_ids, types = [token_ids[at] for at in kept], types and [types[at] for at in kept]
            results.append((token_ids, types))
        return results

    def _clean(self, text: str, field: str, prompt: str) -> str:
        require_unicode(text, field)
        if not self._texts.lowers_case:
            return prompt + text
        # As a tokenizer's normaliser does it: between the special tokens, and with no final form of sigma.
        parts = self._special_tokens.split(prompt + text)
        parts[::2] = [
            part.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()
            for part in parts[::2]
        ]
        return "".join(parts)

    def _total_limit(self, item: PoolingInput, options: PoolingOptions) -> int | None:
        asked = item.params.truncate_prompt_tokens or options.truncate_prompt_tokens or self._default_limit
        context = self._config.max_model_len
        if asked is not None and asked > context:
            raise checks.refusal("truncate_prompt_tokens", f"-1, or at most the model's limit of {context}", asked)
        return context if asked == -1 else asked

    def _check(self, token_ids: list[int], item: PoolingInput) -> None:
        context, size = self._config.max_model_len, self._config.vocabulary_size
        if not token_ids:
            fault = "The input is empty. It needs at least one token."
        elif len(token_ids) > context:
            fault = self._too_long(str(len(token_ids)))
        elif min(token_ids) < 0 or max(token_ids) >= size:
            fault = f"The input holds a token id outside the model's vocabulary (0 to {size - 1})."
        else:
            return
        raise _refusal(item, fault)

    def _too_long(self, length: str) -> str:
        return (
            f"This model's maximum context length is {self._config.max_model_len} tokens, but the input has {length}. "
            "Shorten it, or set truncate_prompt_tokens to -1, in the request or in --pooler-config."
        )


def _refusal(item: PoolingInput, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"At index {item.position} of `{item.field}`: {fault}", item.field)
