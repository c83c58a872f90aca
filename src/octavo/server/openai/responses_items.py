"""Translates the input items of the Responses API into a conversation."""

from __future__ import annotations

import json
from typing import Any

from octavo.server.openai.responses_tools import CUSTOM_INPUT, TOOL_SEARCH, full_name, namespace_name
from octavo.server.openai.translation import Conversation, Node, file_part, image_part, text_part

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def add_item(conversation: Conversation, item: Node) -> None:
    conversation.origin = item.path
    match item.get("type", str) or "message":
        case "message":
            if (role := item.need("role", str)) not in _ROLES:
                raise item.refusal("role", f"Use one of: {', '.join(_ROLES)}.")
            conversation.add_parts(_ROLES[role], _parts(item, "content"))
        case "agent_message":
            conversation.add_parts("user", list(map(_agents_part, _children(item, "content"))))
        case "reasoning":
            key = "content" if item.get("content", list) else "summary"
            if item.get(key, list):
                conversation.add_reasoning("\n".join(part.need("text", str) for part in item.children(key)))
        case "function_call":
            conversation.add_call(item.need("call_id", str), _tool_name(item), item.need("arguments", str))
        case "custom_tool_call":
            arguments = json.dumps({CUSTOM_INPUT: item.need("input", str)}, ensure_ascii=False)
            conversation.add_call(item.need("call_id", str), _tool_name(item), arguments)
        case "function_call_output" if item.get("call_id", str) is None and item.values.get("name"):
            # It answers no call, and a template has no place for such a result.
            conversation.add_parts("user", [text_part(f"Output of {_tool_name(item)}:"), *_parts(item, "output")])
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(item.need("call_id", str), list(map(_result_part, _children(item, "output"))))
        case "tool_search_call" | "tool_search_output" if item.get("call_id", str) is None:
            # Another server ran this search.
            pass
        case "tool_search_call":
            given = item.values.get("arguments")
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            conversation.add_call(item.need("call_id", str), TOOL_SEARCH, arguments)
        case "tool_search_output":
            conversation.add_result(item.need("call_id", str), [text_part(_search_result(item))])
        case "additional_tools" | "configuration_update":
            # These are settings, which the body reads.
            pass
        case "web_search_call":
            # It holds no results. The message that follows it says what another server found.
            pass
        case _:
            raise item.refusal("type", "Send messages, reasoning, and the calls and outputs of the client's own tools.")


def _tool_name(item: Node) -> str:
    return full_name(item.get("namespace", str), item.need("name", str))


def _search_result(item: Node) -> str:
    """The tools themselves join the prompt's list."""
    names = []
    for tool in item.children("tools"):
        if tool.need("type", str) == "namespace":
            names += [full_name(namespace_name(tool), each.need("name", str)) for each in tool.children("tools")]
        elif name := tool.get("name", str):
            names.append(name)
    return f"You can now call: {', '.join(names)}." if names else "No tool was found."


def _children(item: Node, key: str) -> list[Node]:
    return list(item.children(key, "input_text"))


def _parts(item: Node, key: str) -> list[dict[str, Any]]:
    return list(map(_part, _children(item, key)))


def _part(part: Node) -> dict[str, Any]:
    match part.need("type", str):
        case "input_text" | "output_text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image":
            if part.get("file_id", str):
                raise part.refusal("file_id", "It stores no files: send `image_url`.")
            return image_part(part.need("image_url", str), part.get("detail", str), path=part.path)
    raise part.refusal("type", "Send text or an image.")


def _agents_part(part: Node) -> dict[str, Any]:
    """Codex passes on one agent's words to another as it got them. OpenAI would have encrypted them."""
    if part.need("type", str) == "encrypted_content":
        return text_part(part.need("encrypted_content", str))
    return _part(part)


def _result_part(part: Node) -> dict[str, Any]:
    """A result stays in the history, so to refuse an attachment would end the conversation."""
    match part.need("type", str):
        case "input_file":
            return file_part(part.get("filename", str))
        case "input_image" if part.get("file_id", str):
            return file_part("image")
        case "input_audio" | "input_video" | "encrypted_content" as kind:
            return file_part(kind.removeprefix("input_").replace("_", " "))
    return _part(part)
