"""OpenAI's request bodies with vLLM's extra fields, and their translation into calls."""

from __future__ import annotations

from functools import lru_cache
from itertools import islice
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, StrictInt, model_validator

from octavo.errors import InvalidRequestError
from octavo.logs import logger
from octavo.server.service import ChatCall, CompletionCall

# Fields of OpenAI and vLLM that would change the result and that Octavo lacks.
# Each has the values, besides null, that ask for nothing and are therefore accepted.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("echo", "use_beam_search", "watermarking", "return_prompt_text"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_offsets"), (False,)),
    **dict.fromkeys(("tools", "functions", "documents", "bad_words", "logits_processors"), ([],)),
    **dict.fromkeys(("logit_bias", "mm_processor_kwargs", "vllm_xargs", "kv_transfer_params"), ({},)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice"), ()),
    **dict.fromkeys(("guided_grammar", "allowed_token_ids", "prompt_logprobs", "logprob_token_ids"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "chat_template", "cache_salt"), ()),
    **dict.fromkeys(("reasoning_effort", "thinking_token_budget", "repetition_detection"), ()),
    **dict.fromkeys(("audio", "web_search_options"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "best_of": (1,),
    "length_penalty": (1,),
    "priority": (0,),
    "spaces_between_special_tokens": (True,),
}
_MAX_WARNINGS_PER_REQUEST = 8
_MAX_LOGGED_NAME_LENGTH = 64


@lru_cache(maxsize=256)
def _warn_once_of_unknown_field(name: str) -> None:
    logger.warning("A request has the field %r, which Octavo does not know. It has no effect.", name)


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Null means unset, except in `max_tokens`, where it means no limit."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None or name == "max_tokens"}

    def check_other_fields(self) -> None:
        others = self.model_extra or {}
        for name, value in others.items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise InvalidRequestError(f"Octavo does not support `{name}`. Leave it out.", name)
        for name in islice((name for name in others if name not in _UNSUPPORTED), _MAX_WARNINGS_PER_REQUEST):
            _warn_once_of_unknown_field(name[:_MAX_LOGGED_NAME_LENGTH])


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _SamplingFields(_Body):
    """These go to `SamplingParams` under the same names, which checks their ranges."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


_SAMPLING_NAMES = frozenset(_SamplingFields.model_fields)


class GenerationBody(_SamplingFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    # Names the end user to OpenAI, and has no effect on a result there either.
    user: str | None = None

    def check_other_fields(self) -> None:
        super().check_other_fields()
        if self.stream_options is not None:
            if not self.stream:
                raise InvalidRequestError("`stream_options` needs `stream` to be true.", "stream_options")
            self.stream_options.check_other_fields()

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def to_call(self) -> CompletionCall:
        self.check_other_fields()
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return CompletionCall(
            model=self.model,
            prompts=cast("list[str | list[int]]", [self.prompt] if is_single else self.prompt),
            sampling={**self.sampling(), "logprobs": self.logprobs},
            stream=self.stream,
            add_special_tokens=self.add_special_tokens,
        )


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # The template writes them itself.
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def to_call(self) -> ChatCall:
        self.check_other_fields()
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        sampling = {**self.sampling(), "logprobs": self.top_logprobs if self.logprobs else None}
        field_names = {"prompt": "messages", "logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
            field_names["max_tokens"] = "max_completion_tokens"
        starts_message = self.add_generation_prompt
        if starts_message is None:
            starts_message = not self.continue_final_message
        return ChatCall(
            model=self.model,
            messages=self.messages,
            sampling=sampling,
            stream=self.stream,
            add_special_tokens=self.add_special_tokens,
            add_generation_prompt=starts_message,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs,
            field_names=field_names,
        )
