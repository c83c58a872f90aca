"""The request of Anthropic's Messages API, and its translation into a chat."""

from __future__ import annotations

import json
import re
from functools import cache
from typing import Any, ClassVar, Literal

from pydantic import Field

from octavo.common.logs import logger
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

_NO_TOOLS_RUN = "It runs no tools itself: give each tool a `name` and an `input_schema`."
_STATELESS = "It stores nothing: send the whole conversation in `messages`."
_TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}
# Anthropic's billing line differs in each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


@cache
def _warn_once_of_budget() -> None:
    logger.warning("A request has `thinking.budget_tokens`. Only `max_tokens` limits how long the model thinks.")


class CountTokensBody(TranslatedBody):
    refused: ClassVar = {
        **dict.fromkeys(("container", "mcp_servers"), _NO_TOOLS_RUN),
        **dict.fromkeys(("thread", "resumption", "compaction"), _STATELESS),
    }
    without_effect = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"}
    )

    messages: list[Any]
    system: str | list[Any] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Any] = Field([])
    tool_choice: dict[str, Any] = Field({"type": "auto"})
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] = Field({})
    # The older name of `output_config.format`.
    output_format: dict[str, Any] | None = None
    context_management: dict[str, Any] = Field({})

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.get("display") != "omitted"

    def to_call(self) -> ChatCall:
        self.check_other_fields()
        self._check_context_edits()
        messages = self._messages()
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        choice = Node(self.tool_choice, "tool_choice")
        output = Node(self.output_config, "output_config")
        format_field = "output_format" if self.output_format else "output_config.format"
        constraint = _constraint(self.output_format or output.get("format", dict), format_field)
        return ChatCall(
            messages=messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            tools=[_tool(tool) for tool in nodes(self.tools, "tools")] or None,
            tool_choice=_tool_choice(choice),
            parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
            reasoning_effort=output.get("effort", str),
            **self.call_fields(
                sampling={"max_tokens": self.max_tokens, "stop": self.stop_sequences},
                constraint=constraint,
                thinks=self._thinks(),
                field_names={"prompt": "messages", "continue_final_message": "messages", "stop": "stop_sequences"},
            ),
        )

    def _check_context_edits(self) -> None:
        for edit in nodes(self.context_management.get("edits") or [], "context_management.edits"):
            if edit.values.get("keep") not in ("all", {"type": "all"}):
                raise edit.refusal("type", "Shorten `messages` yourself.")

    def _thinks(self) -> bool | None:
        if self.thinking is None:
            return None
        thinking = Node(self.thinking, "thinking")
        if (kind := thinking.need("type", str)) not in ("enabled", "adaptive", "disabled"):
            raise thinking.refusal("type", 'Use "enabled", "adaptive" or "disabled".')
        if "budget_tokens" in self.thinking:
            _warn_once_of_budget()
        return kind != "disabled"

    def _messages(self) -> list[dict[str, Any]]:
        conversation = Conversation()
        system = (_BILLING_LINE.sub("", block.need("text", str)) for block in nodes(self.system, "system", "text"))
        conversation.add_parts("system", [text_part(text) for text in system if text])
        for message in nodes(self.messages, "messages"):
            if (role := message.need("role", str)) not in ("user", "assistant", "system"):
                raise message.refusal("role", 'Use "user", "assistant" or "system".')
            for block in message.children("content", "text"):
                _add_block(conversation, role, block)
        if not self.messages or not (messages := conversation.messages()):
            raise InvalidRequestError("`messages` must hold at least one message with content.", "messages")
        return messages


class MessagesBody(CountTokensBody):
    max_tokens: int


def _add_block(conversation: Conversation, role: str, block: Node) -> None:
    match role, block.need("type", str):
        case "assistant", "thinking":
            conversation.add_reasoning(block.need("thinking", str))
        case "assistant", "redacted_thinking":
            # Only Anthropic can read it.
            pass
        case "assistant", "tool_use":
            arguments = json.dumps(block.need("input", dict), ensure_ascii=False)
            conversation.add_call(block.need("id", str), block.need("name", str), arguments)
        case "user", "tool_result":
            has_content = block.values.get("content") is not None
            parts = [_part(part) for part in block.children("content", "text")] if has_content else []
            # Templates have no other way to show a failure.
            failure = [text_part("Error:")] if block.get("is_error", bool) else []
            conversation.add_result(block.need("tool_use_id", str), failure + parts)
        case _:
            conversation.add_parts(role, [_part(block)])


def _part(block: Node) -> dict[str, Any]:
    match block.need("type", str):
        case "text":
            return text_part(block.need("text", str))
        case "image":
            return image_part(_image_url(block.child("source")))
    raise block.refusal(
        "type", "Send text, images, the assistant's thinking and tool use, and the user's tool results."
    )


def _image_url(source: Node) -> str:
    match source.need("type", str):
        case "url":
            return source.need("url", str)
        case "base64":
            return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    raise source.refusal("type", 'Use "base64" or "url".')


def _tool(tool: Node) -> dict[str, Any]:
    if tool.get("type", str) not in (None, "custom"):
        raise tool.refusal("type", _NO_TOOLS_RUN)
    return function_tool(tool, "input_schema")


def _tool_choice(choice: Node) -> Literal["auto", "none", "required"] | NamedTool:
    if (kind := choice.need("type", str)) == "tool":
        return NamedTool(choice.need("name", str))
    if kind not in _TOOL_CHOICES:
        raise choice.refusal("type", 'Use "auto", "any", "tool" or "none".')
    return _TOOL_CHOICES[kind]


def _constraint(values: dict[str, Any] | None, field: str) -> tuple[str, StructuredOutputsParams] | None:
    if values is None:
        return None
    form = Node(values, field)
    if form.need("type", str) != "json_schema":
        raise form.refusal("type", 'Use "json_schema".')
    return field, StructuredOutputsParams(json=form.need("schema", dict))
