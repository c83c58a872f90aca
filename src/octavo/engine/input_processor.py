"""Turns what a caller gives into a request that the engine can trust."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

from octavo.common import checks
from octavo.common.image_input import ImageInput
from octavo.config.settings import EngineConfig
from octavo.engine.chat import ChatOptions, ChatRenderer, RenderedChat
from octavo.engine.lora_store import AdapterStore, NamedAdapter
from octavo.engine.tasks import require_task
from octavo.engine.thinking import find_thinking_budget
from octavo.engine.turns import TurnFinder
from octavo.errors import ContextLengthError, InvalidRequestError
from octavo.inputs import ChatMessage, PromptType
from octavo.lora.adapter import Adapter
from octavo.lora.request import LoRARequest
from octavo.multimodal.prompts import PromptBudget, PromptImages, TextOnly
from octavo.multimodal.sources import ImageSource, leave_out_images, read_multi_modal_data, take_images
from octavo.sampling.grammar import GrammarCompiler
from octavo.sampling.rules import TokenRules
from octavo.sampling_params import ReasoningSpan, SamplingParams
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.literals import ChatPrompt
from octavo.text.tokenizer.long_text import LongTexts

_PROMPT_FORMS = 'a string, a list of token ids, {"prompt": ...} or {"prompt_token_ids": ...}'
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs")


@dataclass(frozen=True)
class Request:
    """Tokenised and validated. It shares nothing with the caller's objects."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    # Prompt and output together: what `max_tokens` allows, cut to the context.
    max_length: int
    # On `time.time`'s clock.
    arrival_time: float
    rules: TokenRules = field(default_factory=TokenRules)
    priority: int = 0
    cache_salt: bytes = b""
    # A digest of the API key that it came with, in a server.
    owner: bytes = b""
    images: tuple[ImageInput, ...] = ()
    adapter: Adapter | None = None
    second_text_start: int | None = None
    # Positions at which later prompts are likely to leave this one, for a cache that cannot keep them all.
    branch_points: tuple[int, ...] = ()
    # The caller's request for the adapter, which the outputs report.
    lora_request: LoRARequest | None = None
    # Called with each step's token count, on a thread of the engine's. An `OctavoError` from it ends the request.
    on_tokens: Callable[[int], None] | None = None


@dataclass(frozen=True)
class RequestOptions:
    """What a caller may say of a request beside its prompt and its sampling."""

    # Lower runs first.
    priority: int = 0
    # Applies to text. A chat template writes the special tokens itself.
    add_special_tokens: bool = True
    # The side from which `truncate_prompt_tokens` cuts.
    truncation_side: Literal["left", "right"] = "left"
    reasoning: ReasoningSpan | None = None
    # A prompt's own settings override these.
    mm_processor_kwargs: Mapping[str, Any] | None = None
    # The argument that a refusal of the prompt names.
    prompt_field: str = "prompt"
    # From `AdapterStore.load`.
    adapter: NamedAdapter | None = None
    # An earlier request with the same parameters and options. Checking them again could take long.
    sibling: Request | None = None


_PLAIN = RequestOptions()


@dataclass(frozen=True)
class InputProcessor:
    """Safe to use from any thread. Its methods raise `InvalidRequestError`."""

    config: EngineConfig
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    images: PromptImages = field(default_factory=TextOnly)
    adapters: AdapterStore = field(default_factory=AdapterStore)

    def default_params(self) -> SamplingParams:
        return SamplingParams.from_optional(**self.config.default_sampling)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        config = self.config
        limits = config.arguments.max_schema_depth, config.arguments.max_grammar_ms_per_token
        return GrammarCompiler(self.tokenizer.to_json, config.vocabulary_size, config.end_token_ids, *limits)

    @cached_property
    def long_texts(self) -> LongTexts:
        return LongTexts(self.tokenizer, self.config)

    @cached_property
    def chats(self) -> ChatRenderer:
        return ChatRenderer(self.chat_template, self.tokenizer, self.config.arguments.allow_special_tokens_in_messages)

    @cached_property
    def _turns(self) -> TurnFinder:
        return TurnFinder(self.tokenizer)

    def from_prompt(
        self, prompt: PromptType, params: SamplingParams | None, request_id: str, options: RequestOptions = _PLAIN
    ) -> Request:
        require_task(self.config, "generate")
        arrival_time = time.time()
        text, token_ids = _read_prompt(prompt)
        extras: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {}
        if own := _read_processor_kwargs(extras.get("mm_processor_kwargs")):
            options = replace(options, mm_processor_kwargs=_read_processor_kwargs(options.mm_processor_kwargs) | own)
        salt = extras.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise checks.refusal("cache_salt", "a string that is not empty", salt)
        sources = [replace(source, cache_salt=salt) for source in prompt_images(prompt)]
        request = self._build(request_id, text, token_ids, sources, params, options, arrival_time)
        return request if salt is None else replace(request, cache_salt=salt.encode(errors="surrogatepass"))

    def from_conversation(
        self,
        messages: Sequence[ChatMessage],
        chat: ChatOptions,
        params: SamplingParams | None,
        request_id: str,
        options: RequestOptions = _PLAIN,
    ) -> Request:
        require_task(self.config, "generate")
        messages, sources = take_images(messages, self.images.placeholder)
        changes = _read_processor_kwargs(options.mm_processor_kwargs)
        messages, sources = leave_out_images(messages, self.images.screen(sources, changes, self.config.max_model_len))
        prompt: Any = {"prompt": self.chats.render(messages, chat), "multi_modal_data": {"image": sources}}
        options = replace(options, prompt_field="messages", add_special_tokens=chat.add_special_tokens)
        return self.from_prompt(prompt, params, request_id, options)

    def _build(
        self,
        request_id: str,
        text: str | ChatPrompt | None,
        token_ids: list[int] | None,
        sources: list[ImageSource],
        params: SamplingParams | None,
        options: RequestOptions,
        arrival_time: float,
    ) -> Request:
        if not isinstance(request_id, str):
            raise InvalidRequestError(f"request_id must be a string, not {type(request_id).__name__}.", "request_id")
        sibling, context = options.sibling, self.config.max_model_len
        params = self._snapshot(params) if sibling is None else sibling.params
        field, keep = options.prompt_field, _kept_count(params, context)
        budget = PromptBudget(context, field, keep, cuts_left=keep is not None and options.truncation_side == "left")
        if token_ids is None:
            if text is None:
                raise InvalidRequestError(f"A prompt must be {_PROMPT_FORMS}.", "prompt")
            if sources and keep is not None:
                # Each image needs its placeholder, even one that truncation drops.
                token_ids = self.long_texts.encode(text, options.add_special_tokens, field)
            else:
                side = options.truncation_side
                token_ids = self.long_texts.encode_prompt(text, options.add_special_tokens, field, keep, side)
        changes = _read_processor_kwargs(options.mm_processor_kwargs)
        token_ids, images = self.images.expand(token_ids, sources, changes, budget)
        if not token_ids:
            raise InvalidRequestError("The prompt is empty. It needs at least one token.", field)
        if len(token_ids) + (params.max_tokens != 0) > context:
            raise ContextLengthError(
                f"This model's maximum context length is {context} tokens, but the prompt has "
                f"{len(token_ids)}{' and the output needs at least 1' * (params.max_tokens != 0)}. "
                "Shorten the prompt, or raise max_model_len.",
                field,
                (len(token_ids), context - (params.max_tokens != 0)),
            )
        self._check_vocabulary(token_ids, field)
        priority = checks.integer("priority", options.priority, -(2**63), 2**63 - 1)
        if priority and self.config.arguments.scheduling_policy != "priority":
            raise InvalidRequestError(
                "A priority needs an engine started with --scheduling-policy priority.", "priority"
            )
        max_length = min(context, len(token_ids) + (context if params.max_tokens is None else params.max_tokens))
        rules = self._rules(params, options.reasoning) if sibling is None else sibling.rules
        if thinking := find_thinking_budget(params, options.reasoning, token_ids, self.tokenizer, self.chat_template):
            rules = replace(rules, thinking=thinking)
        shown = text.text if isinstance(text, ChatPrompt) else text
        request = Request(
            request_id, shown, token_ids, params, max_length, arrival_time, rules, priority, images=images
        )
        if self.config.cache_layout.needs_branch_points:
            # Images and truncation move the tokens away from their text.
            whole = text if keep is None and not images else None
            request = replace(request, branch_points=self._find_branch_points(token_ids, whole, options))
        if options.adapter is None:
            return request
        if images and options.adapter.adapter.changes_tower:
            raise InvalidRequestError(
                "This adapter trains the vision tower, which Octavo cannot adapt. Send it only text, or merge it into "
                "the model.",
                field,
            )
        return replace(request, adapter=options.adapter.adapter, lora_request=options.adapter.request)

    def _find_branch_points(self, token_ids: list[int], text: object, options: RequestOptions) -> tuple[int, ...]:
        points = self._turns.find_branch_points(token_ids)
        if points or not isinstance(text, RenderedChat) or (span := text.find_user_span()) is None:
            return points
        # The template opens its turns with plain words.
        start, end = span
        head = self.long_texts.encode(text.text[:start], options.add_special_tokens, options.prompt_field)
        tail = self.long_texts.encode(text.text[end:], False, options.prompt_field)
        return min(len(head), len(token_ids) - 1), max(0, len(token_ids) - len(tail) - 1)

    def _rules(self, params: SamplingParams, reasoning: ReasoningSpan | None) -> TokenRules:
        bad_sequences = [[token_id] for token_id in self.config.suppressed_token_ids]
        for word in dict.fromkeys(params.bad_words or ()):
            if self.long_texts.cannot_fit(word):
                raise checks.refusal("bad_words", "strings that fit the model's context", word)
            for spelling in (word.lstrip() or word, " " + word.lstrip() if word.strip() else word):
                if token_ids := self.long_texts.encode(spelling, False, "bad_words"):
                    self._check_vocabulary(token_ids, "bad_words")
                    bad_sequences.append(token_ids)
        constraint = params.structured_outputs
        grammar = None if constraint is None else self.grammars.compile(constraint, reasoning)
        return TokenRules.build(params, bad_sequences, grammar, self.config.vocabulary_size)

    def _snapshot(self, params: SamplingParams | None) -> SamplingParams:
        if params is not None and not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                f"sampling_params must be a SamplingParams, not {type(params).__name__}.", "sampling_params"
            )
        params = self.default_params() if params is None else params.clone()
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if token_ids := getattr(params, name):
                self._check_vocabulary(list(token_ids), name)
        params.stop_token_ids = list(dict.fromkeys(params.stop_token_ids or ()))
        params.logprobs = self._logprob_count(params.logprobs, "logprobs")
        params.prompt_logprobs = self._logprob_count(params.prompt_logprobs, "prompt_logprobs")
        return params

    def _logprob_count(self, asked: int | None, field: str) -> int | None:
        if asked is None:
            return None
        size, limit = self.config.vocabulary_size, self.config.arguments.max_logprobs
        count = size if asked == -1 else asked
        if limit != -1 and count > limit:
            raise InvalidRequestError(
                f"The request asks for {count} logprobs a token, but the limit is {limit}. "
                "Ask for fewer, or raise max_logprobs.",
                field,
            )
        return min(count, size)

    def _check_vocabulary(self, token_ids: list[int], field: str) -> None:
        size = self.config.vocabulary_size
        if min(token_ids) >= 0 and max(token_ids) < size:
            return
        outlier = next(token_id for token_id in token_ids if not 0 <= token_id < size)
        shown = f"the token id {outlier}" if abs(outlier) < 2**64 else "a huge token id"
        raise InvalidRequestError(
            f"{field} holds {shown}, which is outside the model's vocabulary (0 to {size - 1}).", field
        )


def prompt_images(prompt: object) -> list[ImageSource]:
    return read_multi_modal_data(prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None)


def _read_processor_kwargs(value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise checks.refusal("mm_processor_kwargs", "a dict", value)
    return dict(value or {})


def _kept_count(params: SamplingParams, context: int) -> int | None:
    if params.truncate_prompt_tokens == -1:
        return max(1, context - (1 if params.max_tokens is None else params.max_tokens))
    return params.truncate_prompt_tokens


def _read_prompt(prompt: object) -> tuple[str | ChatPrompt | None, list[int] | None]:
    """A prompt's text and its token ids, as far as it gives them."""
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Mapping):
        return None, _read_token_ids(prompt)
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            raise InvalidRequestError(
                f"The key {key!r} is not supported in a prompt, which must be {_PROMPT_FORMS}.", "prompt"
            )
    text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if text is not None and not isinstance(text, str | ChatPrompt):
        raise InvalidRequestError(f'"prompt" must be a string, not {type(text).__name__}.', "prompt")
    return text, None if token_ids is None else _read_token_ids(token_ids)


def _read_token_ids(value: object) -> list[int]:
    # An array or a tensor.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"A prompt must be {_PROMPT_FORMS}, not {type(value).__name__}.", "prompt")
    items = list(value)
    for kind in set(map(type, items)):
        if kind is bool or not issubclass(kind, Integral):
            raise InvalidRequestError(f"A prompt's token ids must be integers, not {kind.__name__}.", "prompt")
    return list(map(int, items))
