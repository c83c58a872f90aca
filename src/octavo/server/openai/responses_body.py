"""The request of OpenAI's Responses API, and its translation into a chat."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.http.fields import Label
from octavo.server.openai.responses_items import add_item
from octavo.server.openai.responses_tools import Toolbox
from octavo.server.openai.translation import Conversation, Node, TranslatedBody, nodes, text_part
from octavo.server.serving.served_model import ChatCall

_SEND_ALL = "Send the whole conversation in `input`, or use `previous_response_id`."
_LOGPROBS = "Ask /v1/chat/completions for logprobs."


class ResponsesBody(TranslatedBody):
    refused: ClassVar = {
        **dict.fromkeys(("conversation", "prompt", "context_management"), _SEND_ALL),
        **dict.fromkeys(("background", "background_options"), "Wait for the reply, or stream it."),
        "top_logprobs": _LOGPROBS,
        "moderation": "Leave it out.",
    }
    # `max_tool_calls` counts only built-in tools.
    without_effect = frozenset(
        {
            *("storage_routing", "user", "safety_identifier", "client_metadata", "service_tier"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
            *("stream_options", "max_tool_calls", "access_programs", "image"),
        }
    )

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[Any] = Field([])
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    include: list[str] = Field([])
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] | None = None
    store: bool | None = None
    previous_response_id: Label | None = None

    @cached_property
    def items(self) -> list[Node]:
        """`History` adds the stored ones."""
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return list(nodes(given, "input"))

    @cached_property
    def toolbox(self) -> Toolbox:
        choice = self.tool_choice if isinstance(self.tool_choice, str) else Node(self.tool_choice, "tool_choice")
        return Toolbox(nodes(self.tools, "tools"), self.items, choice)

    def to_call(self) -> ChatCall:
        self.check_other_fields()
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError(f"Octavo does not support logprobs in `include`. {_LOGPROBS}", "include")
        if self.truncation == "auto":
            raise InvalidRequestError(
                'Octavo does not support "auto" as `truncation`. Shorten `input` yourself.', "truncation"
            )
        conversation = self._conversation()
        if not (messages := conversation.messages()):
            raise InvalidRequestError("`input` must hold at least one message.", "input")
        names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens", **conversation.paths()}
        return ChatCall(
            messages=messages,
            tools=[tool.definition for tool in self.toolbox.shown if tool.definition] or None,
            tool_choice=self.toolbox.choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self._effort(),
            **self.call_fields(
                sampling={"max_tokens": self.max_output_tokens, "stop": self.stop},
                constraint=self._own_constraint(),
                field_names=names,
            ),
        )

    def _conversation(self) -> Conversation:
        conversation = Conversation()
        if self.instructions:
            conversation.origin = "instructions"
            conversation.add_parts("system", [text_part(self.instructions)])
        for item in self.items:
            add_item(conversation, item)
        if (tool := self.toolbox.dictated) and self.items:
            request = f"Write the input for the tool {tool.full_name} as your whole answer, and not as a call."
            conversation.add_parts("user", [text_part(request)])
        return conversation

    def _effort(self) -> str | None:
        """Codex changes it with an item, so that the start of its request stays the same."""
        effort = Node(self.reasoning or {}, "reasoning").get("effort", str)
        for item in self.items:
            if item.values.get("type") == "configuration_update":
                if key := next((key for key in ("text", "tools") if item.values.get(key)), None):
                    raise item.refusal(key, f"Set the request's own `{key}`.")
                if item.get("reasoning", dict):
                    effort = item.child("reasoning").get("effort", str) or effort
        return effort

    def _own_constraint(self) -> tuple[str, StructuredOutputsParams] | None:
        form = self._format()
        if (tool := self.toolbox.dictated) is None or (grammar := tool.constraint()) is None:
            return None if form is None else ("text.format", form)
        if form is not None:
            raise InvalidRequestError(
                "`tool_choice` demands a tool call, and `text.format` demands another form. Leave one out.",
                "tool_choice",
            )
        return "tools", grammar

    def _format(self) -> StructuredOutputsParams | None:
        if not self.text or self.text.get("format") is None:
            return None
        form = Node(self.text, "text").child("format")
        match form.need("type", str):
            case "text":
                return None
            case "json_object":
                return StructuredOutputsParams(json_object=True)
            case "json_schema":
                return StructuredOutputsParams(json=form.need("schema", dict))
        raise form.refusal("type", 'Use "text", "json_object" or "json_schema".')
