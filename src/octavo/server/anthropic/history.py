"""Translates the system text and the messages of Anthropic's API into a chat's."""

from __future__ import annotations

import base64
import json
import re
from contextlib import suppress
from typing import Any

from octavo.server.anthropic.tools import Tools
from octavo.server.openai.translation import Conversation, Node, file_part, image_part, nodes, text_part

# Anthropic's billing line differs in each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
_SIGNATURE_PREFIX = "octavo:"
# What only Anthropic can read, and the work of its hosted tools, in a history that began there.
_SKIPPED_BLOCK = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result|mcp_tool_listing|fallback")


def signature_holding(thinking: str) -> str:
    """Thinking that the client is not shown comes back in its signature, as at Anthropic. The next call needs it."""
    return _SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()


class History:
    """Reading it loads and removes `tools`."""

    def __init__(self, system: str | list[Any], messages: list[Any], tools: Tools) -> None:
        self._tools = tools
        self.conversation = Conversation()
        # The last that a system message has set.
        self.effort: str | None = None
        self.conversation.origin = "system"
        texts = (_BILLING_LINE.sub("", block.need("text", str)) for block in nodes(system, "system", "text"))
        self.conversation.add_parts("system", [text_part(text) for text in texts if text])
        turns = list(nodes(messages, "messages"))
        last_user = max((index for index, turn in enumerate(turns) if turn.values.get("role") == "user"), default=0)
        for index, turn in enumerate(turns):
            self._add_message(turn, is_past=index < last_user)

    def _add_message(self, message: Node, is_past: bool) -> None:
        if (role := message.need("role", str)) not in ("user", "assistant", "system"):
            raise message.refusal("role", 'Use "user", "assistant" or "system".')
        if role == "system" and message.values.get("output_config"):
            self.effort = message.child("output_config").get("effort", str) or self.effort
            if message.values.get("content") is None:
                return
        is_cleared = role == "system" and is_past and message.get("clear_at", str) == "next_user_message"
        self.conversation.origin = message.path
        for block in message.children("content", "text"):
            if not (is_cleared and block.need("type", str) == "text"):
                self._add_block(role, block)

    def _add_block(self, role: str, block: Node) -> None:
        conversation = self.conversation
        match role, block.need("type", str):
            case "assistant", "thinking":
                conversation.add_reasoning(block.need("thinking", str) or _thinking_in(block.get("signature", str)))
            case "assistant", "tool_use":
                arguments = json.dumps(block.need("input", dict), ensure_ascii=False)
                conversation.add_call(block.need("id", str), block.need("name", str), arguments)
            case "assistant", kind if _SKIPPED_BLOCK.fullmatch(kind):
                pass
            case "user", "tool_result":
                has_content = block.values.get("content") is not None
                parts = self._parts_of(block, in_result=True) if has_content else []
                # Templates have no other way to show a failure.
                has_failed = block.get("is_error", bool) or block.get("status", str) == "failed"
                conversation.add_result(block.need("tool_use_id", str), [text_part("Error:")] * has_failed + parts)
            case _, "tool_addition" | "tool_removal":
                if notice := self._tools.change(block):
                    conversation.add_parts(role, [text_part(notice)])
            case _:
                conversation.add_parts(role, self._parts(block, in_result=False))

    def _parts_of(self, parent: Node, in_result: bool) -> list[dict[str, Any]]:
        return [part for block in parent.children("content", "text") for part in self._parts(block, in_result)]

    def _parts(self, block: Node, in_result: bool) -> list[dict[str, Any]]:
        match kind := block.need("type", str):
            case "text":
                return [text_part(block.need("text", str))]
            case "image":
                return [_image(block)]
            case "tool_reference":
                return [text_part(self._tools.load(block.need("tool_name", str)))]
            case "search_result":
                return _texts(block, "title", "source") + self._parts_of(block, in_result)
            case "document":
                source, heading = block.child("source"), _texts(block, "title", "context")
                if source.need("type", str) == "text":
                    return [*heading, text_part(source.need("data", str))]
                if source.need("type", str) == "content":
                    return heading + self._parts_of(source, in_result)
                return [file_part(block.get("title", str) or source.get("media_type", str) or kind, block.path)]
        if in_result:
            return [file_part(kind)]
        raise block.refusal(
            "type", "Send text, images, the assistant's thinking and tool use, and the user's tool results."
        )


def _texts(block: Node, *keys: str) -> list[dict[str, Any]]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]


def _image(block: Node) -> dict[str, Any]:
    source = block.child("source")
    match source.need("type", str):
        case "url":
            return image_part(source.need("url", str), path=block.path)
        case "base64":
            return image_part(
                f"data:{source.need('media_type', str)};base64,{source.need('data', str)}", path=block.path
            )
        case "file":
            return file_part("a stored image", block.path)
    raise source.refusal("type", 'Use "base64" or "url".')


def _thinking_in(signature: str | None) -> str:
    if signature and signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    return ""
