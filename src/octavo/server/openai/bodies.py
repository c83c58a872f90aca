"""OpenAI's request bodies with vLLM's extra fields, and their translation into calls."""

from __future__ import annotations

from typing import Any, Literal, cast

from pydantic import BaseModel, Field, StrictInt

from octavo.errors import InvalidRequestError
from octavo.server.http.fields import Body, Label, SharedSampling
from octavo.server.openai.constraints import ConstraintFields
from octavo.server.serving.served_model import ChatCall, CompletionCall
from octavo.text.reply_plan import AllowedTools, NamedTool


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _SamplingFields(SharedSampling):
    """These go to `SamplingParams` under the same names, which checks their ranges."""

    n: int | None = None
    best_of: int | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    allowed_token_ids: list[StrictInt] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


_SAMPLING_NAMES = frozenset(_SamplingFields.model_fields)


class GenerationBody(_SamplingFields, ConstraintFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: int = 0
    cache_salt: Label | None = None
    request_id: Label | None = None
    # Names the end user to OpenAI, and has no effect on a result there either.
    user: str | None = None

    def check_other_fields(self) -> None:
        super().check_other_fields()
        if self.stream_options is not None:
            if not self.stream:
                raise InvalidRequestError("`stream_options` needs `stream` to be true.", "stream_options")
            self.stream_options.check_other_fields()

    def _call_fields(self, logprobs: int | None, logprobs_name: str) -> dict[str, Any]:
        """The fields of `Call`, except `add_special_tokens`."""
        self.check_other_fields()
        sampling = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        sampling["logprobs"] = logprobs
        field_names = {"logprobs": logprobs_name}
        if self.echo and logprobs is not None and self.prompt_logprobs is None:
            sampling["prompt_logprobs"] = logprobs
            field_names["prompt_logprobs"] = logprobs_name
        if constraint := self.constraint():
            field_names["structured_outputs"], sampling["structured_outputs"] = constraint
        return {
            "sampling": sampling,
            "field_names": field_names,
            **self.model_dump(include={"stream", "request_id", "priority", "cache_salt", "truncation_side"}),
        }


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str = Field("", description="The text after the completion, for a model that fills in the middle.")

    def to_call(self) -> CompletionCall:
        fields = self._call_fields(self.logprobs, "logprobs")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            if not self.echo:
                raise InvalidRequestError(
                    "`max_tokens` must be at least 1, unless `echo` or `prompt_logprobs` is set.", "max_tokens"
                )
            # The engine runs a prompt without output only to score it.
            fields["sampling"].setdefault("prompt_logprobs", 0)
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = cast("list[str | list[int]]", [self.prompt] if is_single else self.prompt)
        if self.suffix and (self.echo or self.truncate_prompt_tokens or not isinstance(prompts[0], str)):
            raise InvalidRequestError(
                "`suffix` needs a `prompt` that is text, and goes with neither `echo` nor `truncate_prompt_tokens`.",
                "suffix",
            )
        return CompletionCall(prompts=prompts, suffix=self.suffix, add_special_tokens=self.add_special_tokens, **fields)


class ConversationFields(Body):
    """What decides a conversation's prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    # They stay plain data: the template writes them out, in the client's order of keys.
    tools: list[dict[str, Any]] | None = None

    @property
    def starts_message(self) -> bool:
        return not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt

    def conversation_fields(self) -> dict[str, Any]:
        """Under the names of `ChatCall`."""
        return {
            "add_generation_prompt": self.starts_message,
            "continue_final_message": self.continue_final_message,
            "template": self.chat_template,
            "template_variables": self.chat_template_kwargs,
            "mm_processor_kwargs": self.mm_processor_kwargs,
            "documents": self.documents,
            "reasoning_effort": self.reasoning_effort,
            "tools": self.tools,
        }


class FunctionName(BaseModel):
    name: str


class NamedToolChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedToolSet(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolSet


class ChatBody(GenerationBody, ConversationFields):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # The template writes them itself.
    add_special_tokens: bool = False
    include_reasoning: bool = True
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | AllowedToolsChoice | None = None
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] | None = Field(None, description="OpenAI's older form of `tools`.")
    function_call: Literal["auto", "none"] | FunctionName | None = None

    def to_call(self) -> ChatCall:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        fields = self._call_fields(self.top_logprobs if self.logprobs else None, "top_logprobs")
        fields |= self.conversation_fields()
        fields["field_names"]["prompt"] = "messages"
        if self.max_completion_tokens is not None:
            fields["sampling"]["max_tokens"] = self.max_completion_tokens
            fields["field_names"]["max_tokens"] = "max_completion_tokens"
        if (self.functions or self.function_call) and (self.tools or self.tool_choice):
            raise InvalidRequestError(
                "`functions` and `function_call` are the older form of `tools` and `tool_choice`. Use one form.",
                "functions" if self.functions else "function_call",
            )
        if self.functions or self.function_call:
            fields["tools"] = [{"type": "function", "function": function} for function in self.functions or ()]
            fields["field_names"] |= {"tools": "functions", "tool_choice": "function_call"}
        return ChatCall(
            messages=self.messages,
            add_special_tokens=self.add_special_tokens,
            tool_choice=self._choice(),
            # A reply in the older form can hold only one call.
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            **fields,
        )

    def _choice(self) -> Literal["auto", "none", "required"] | NamedTool | AllowedTools:
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, AllowedToolsChoice):
            allowed = choice.allowed_tools
            return AllowedTools(tuple(tool.function.name for tool in allowed.tools), allowed.mode == "required")
        if isinstance(choice, NamedToolChoice):
            choice = choice.function
        return NamedTool(choice.name) if isinstance(choice, FunctionName) else choice
