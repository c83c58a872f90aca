"""The request of OpenAI's Responses API, and its translation into a chat."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field

from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.openai.translation import (
    Conversation,
    Node,
    TranslatedBody,
    function_tool,
    image_part,
    nodes,
    text_part,
)
from octavo.server.serving.served_model import ChatCall
from octavo.text.reply_plan import NamedTool

_STATELESS = "It stores nothing: send the whole conversation in `input`."
_LOGPROBS = "Ask /v1/chat/completions for logprobs."
_FUNCTIONS_ONLY = 'It runs no tools itself: use the type "function".'
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ResponsesBody(TranslatedBody):
    refused: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management"), _STATELESS),
        **dict.fromkeys(("background", "background_options"), "Wait for the reply, or stream it."),
        "top_logprobs": _LOGPROBS,
        "moderation": "Leave it out.",
    }
    # `max_tool_calls` counts only built-in tools.
    without_effect = frozenset(
        {
            *("store", "storage_routing", "user", "safety_identifier", "client_metadata", "service_tier"),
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

    def to_call(self) -> ChatCall:
        self.check_other_fields()
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError(f"Octavo does not support logprobs in `include`. {_LOGPROBS}", "include")
        if self.truncation == "auto":
            raise InvalidRequestError(
                'Octavo does not support "auto" as `truncation`. Shorten `input` yourself.', "truncation"
            )
        tools, tool_choice = self._tools()
        effort = Node(self.reasoning or {}, "reasoning").get("effort", str)
        form = self._format()
        return ChatCall(
            messages=self._messages(),
            tools=tools or None,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=effort,
            **self.call_fields(
                sampling={"max_tokens": self.max_output_tokens, "stop": self.stop},
                constraint=None if form is None else ("text.format", form),
                field_names={"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"},
            ),
        )

    def _messages(self) -> list[dict[str, Any]]:
        conversation = Conversation()
        if self.instructions:
            conversation.add_parts("system", [text_part(self.instructions)])
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in nodes(items, "input"):
            _add_item(conversation, item)
        if not (messages := conversation.messages()):
            raise InvalidRequestError("`input` must hold at least one message.", "input")
        return messages

    def _tools(self) -> tuple[list[dict[str, Any]], Literal["auto", "none", "required"] | NamedTool]:
        tools = [function_tool(_function(tool), "parameters") for tool in nodes(self.tools, "tools")]
        if isinstance(self.tool_choice, str):
            return tools, self.tool_choice
        choice = Node(self.tool_choice, "tool_choice")
        if choice.need("type", str) != "allowed_tools":
            return tools, NamedTool(_function(choice).need("name", str))
        by_name = {tool["function"]["name"]: tool for tool in tools}
        allowed = {}
        for tool in choice.children("tools"):
            if (name := _function(tool).need("name", str)) not in by_name:
                raise tool.refusal("name", "Name one of `tools`.")
            allowed[name] = by_name[name]
        if (mode := choice.need("mode", str)) not in ("auto", "required"):
            raise choice.refusal("mode", 'Use "auto" or "required".')
        return list(allowed.values()), "auto" if mode == "auto" else "required"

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


def _function(tool: Node) -> Node:
    if tool.need("type", str) != "function":
        raise tool.refusal("type", _FUNCTIONS_ONLY)
    return tool


def _add_item(conversation: Conversation, item: Node) -> None:
    match item.get("type", str) or "message":
        case "message":
            if (role := item.need("role", str)) not in _ROLES:
                raise item.refusal("role", f"Use one of: {', '.join(_ROLES)}.")
            conversation.add_parts(_ROLES[role], _parts(item, "content"))
        case "function_call":
            conversation.add_call(item.need("call_id", str), item.need("name", str), item.need("arguments", str))
        case "function_call_output":
            conversation.add_result(item.need("call_id", str), _parts(item, "output"))
        case "reasoning":
            key = "content" if item.get("content", list) else "summary"
            if item.get(key, list):
                conversation.add_reasoning("\n".join(part.need("text", str) for part in item.children(key)))
        case "item_reference":
            raise item.refusal("type", _STATELESS)
        case _:
            raise item.refusal("type", "Send messages, reasoning, function calls and their outputs.")


def _parts(item: Node, key: str) -> list[dict[str, Any]]:
    return [_part(part) for part in item.children(key, "input_text")]


def _part(part: Node) -> dict[str, Any]:
    match part.need("type", str):
        case "input_text" | "output_text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image":
            if part.get("file_id", str):
                raise part.refusal("file_id", "It stores no files: send `image_url`.")
            return image_part(part.need("image_url", str), part.get("detail", str))
    raise part.refusal("type", "Send text or an image.")
