"""Rewrites of a conversation for templates that cannot express all of it. Each keeps every text, in its order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from octavo.text.templates.conversation import (
    OTHER_REASONING_KEYS,
    REASONING_KEYS,
    Conversation,
    current_turn_start,
    opening_length,
    reasoning_in_text,
    with_callers,
    without,
)
from octavo.text.templates.messages import (
    Content,
    Message,
    function_of,
    has_result_image,
    has_text,
    is_system,
    joined_content,
    text_of,
)
from octavo.text.templates.tool_prompts import call_text, describe_tools, result_text

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Some templates refuse an empty one.
_BLANK_TURN = {"role": "user", "content": "..."}
Rewrite = Callable[[Conversation], Conversation]


def _of_messages(rewrite: Callable[[list[Message]], list[Message]]) -> Rewrite:
    return lambda conversation: replace(conversation, messages=rewrite(conversation.messages))


def _labelled(message: Message, role: str) -> Message:
    """As part of another speaker's turn."""
    return {"role": role, "content": joined_content([f"{message['role'].capitalize()}:", message["content"]], " ")}


def _merged(
    messages: list[Message], joins: Callable[[Message, Message], bool], separator: str = "\n\n"
) -> list[Message]:
    """Each message that `joins` the one before it becomes a part of that one."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and joins(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    merged = []
    for run in runs:
        fields = {key: value for message in run for key, value in message.items()}
        if len(run) > 1:
            fields["content"] = joined_content((message["content"] for message in run), separator)
            if thoughts := separator.join(message["reasoning"] for message in run if "reasoning" in message):
                fields |= {key: thoughts for key in REASONING_KEYS if key in fields}
        merged.append(fields)
    return merged


def _are_users(first: Message, second: Message) -> bool:
    return bool(first["role"] == second["role"] == "user")


def _no_tools_as_empty_list(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=conversation.tools or [])


def _complete_tools(conversation: Conversation) -> Conversation:
    """Templates count on keys that the protocols make optional."""

    def completed(tool: Any) -> Any:
        function = {key: value for key, value in function_of(tool).items() if value is not None}
        parameters = function.get("parameters", {})
        if not function or not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
            return tool
        properties = {
            name: {**schema, "description": schema.get("description", "")} if isinstance(schema, dict) else schema
            for name, schema in parameters.get("properties", {}).items()
        }
        parameters = {"type": "object", **parameters, "properties": properties}
        parameters.setdefault("required", [])
        function |= {"description": function.get("description", ""), "parameters": parameters}
        return {"type": "function", "function": function}

    return replace(conversation, tools=conversation.tools and list(map(completed, conversation.tools)))


@_of_messages
def _one_text_part(messages: list[Message]) -> list[Message]:
    return [{**message, "content": joined_content([message["content"]], "\n")} for message in messages]


@_of_messages
def _result_images_as_text(messages: list[Message]) -> list[Message]:
    """Many templates read only the text of a result. An image's text is its placeholder, which serves as well."""
    return [{**message, "content": text_of(message)} if has_result_image(message) else message for message in messages]


def _parts_from_user_alone(conversation: Conversation) -> Conversation:
    is_parts = conversation.content_format == "openai"
    return replace(_one_text_part(conversation), content_format="user") if is_parts else conversation


@_of_messages
def _name_results(messages: list[Message]) -> list[Message]:
    return [
        message if call is None else {**message, "name": call["function"]["name"], "tool_call_id": call["id"]}
        for message, call in with_callers(messages)
    ]


@_of_messages
def _name_in_call_ids(messages: list[Message]) -> list[Message]:
    """Kimi's templates print a call's id and not its name, since their models write the name there."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    ids = {id(call): f"functions.{call['function']['name']}:{number}" for number, call in enumerate(calls)}
    rewritten = []
    for message, answered in with_callers(messages):
        if "tool_calls" in message:
            message = {**message, "tool_calls": [{**call, "id": ids[id(call)]} for call in message["tool_calls"]]}
        rewritten.append(message if answered is None else {**message, "tool_call_id": ids[id(answered)]})
    return rewritten


@_of_messages
def _drop_empty_messages(messages: list[Message]) -> list[Message]:
    def says_something(message: Message) -> bool:
        return has_text(message) or message["role"] == "tool" or not {"tool_calls", "reasoning"}.isdisjoint(message)

    return list(filter(says_something, messages)) or [_BLANK_TURN]


@_of_messages
def _drop_unanswered_reasoning(messages: list[Message]) -> list[Message]:
    """An earlier reply that was cut off within its reasoning is empty, once the template has dropped that."""
    start = current_turn_start(messages)
    return [
        message
        for index, message in enumerate(messages)
        if index >= start or "reasoning" not in message or "tool_calls" in message or has_text(message)
    ]


@_of_messages
def _reasoning_under_other_keys(messages: list[Message]) -> list[Message]:
    start = current_turn_start(messages)
    return messages[:start] + [
        {**message, **dict.fromkeys(OTHER_REASONING_KEYS, message["reasoning"])} if "reasoning" in message else message
        for message in messages[start:]
    ]


def _insert_preambles(conversation: Conversation) -> Conversation:
    form = conversation.call_format
    return replace(conversation, inserts_preambles=form is not None and form.preamble is not None)


@_of_messages
def _reasoning_as_text(messages: list[Message]) -> list[Message]:
    return reasoning_in_text(messages, "{}", "\n\n")


@_of_messages
def _one_opening_system_message(messages: list[Message]) -> list[Message]:
    length = opening_length(messages)
    opening = [{**message, "role": "system"} for message in messages[:length]]
    return _merged(opening, lambda *_: True) + messages[length:]


def _with_user_turns(messages: list[Message], turns: dict[int, Content], separator: str = "\n\n") -> list[Message]:
    """`turns` replace the messages at their indices, and are merged with the user's messages beside them."""
    new = {index: {"role": "user", "content": content} for index, content in turns.items()}
    moved = set(map(id, new.values()))
    return _merged(
        [new.get(index, message) for index, message in enumerate(messages)],
        lambda first, second: _are_users(first, second) and not moved.isdisjoint((id(first), id(second))),
        separator,
    )


@_of_messages
def _other_roles_as_user(messages: list[Message]) -> list[Message]:
    others = {index: message for index, message in enumerate(messages) if message["role"] not in _ROLES}
    return _with_user_turns(messages, {index: _labelled(other, "user")["content"] for index, other in others.items()})


def _system_as_user(messages: list[Message], start: int) -> list[Message]:
    later = enumerate(messages[start:], start)
    return _with_user_turns(messages, {index: message["content"] for index, message in later if is_system(message)})


@_of_messages
def _later_system_as_user(messages: list[Message]) -> list[Message]:
    return _system_as_user(messages, opening_length(messages))


@_of_messages
def _all_system_as_user(messages: list[Message]) -> list[Message]:
    return _system_as_user(messages, 0)


@_of_messages
def _one_call_a_message(messages: list[Message]) -> list[Message]:
    rewritten = []
    for message in messages:
        calls = message.get("tool_calls", [])
        rewritten.append({**message, "tool_calls": calls[:1]} if calls else message)
        rewritten += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return rewritten


@_of_messages
def _each_result_after_its_call(messages: list[Message]) -> list[Message]:
    """For templates that take a result to be the last call's."""
    pairs = list(with_callers(messages))
    results = {id(call): message for message, call in pairs if call is not None}
    rewritten = []
    for message, answered in pairs:
        if answered is None:
            rewritten.append(message)
            rewritten += [results[id(call)] for call in message.get("tool_calls", ()) if id(call) in results]
    return rewritten


@_of_messages
def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    rewritten = []
    for message in messages:
        if "tool_calls" in message and has_text(message):
            rewritten.append(without(message, "tool_calls"))
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        rewritten.append(message)
    return rewritten


def _results_as_user(messages: list[Message], keeps_answers: bool) -> list[Message]:
    results = {
        index: result_text(message["content"])
        for index, (message, call) in enumerate(with_callers(messages))
        if message["role"] == "tool" and not (keeps_answers and call)
    }
    return _with_user_turns(messages, results, "\n")


@_of_messages
def _stray_results_as_user(messages: list[Message]) -> list[Message]:
    return _results_as_user(messages, keeps_answers=True)


@_of_messages
def _start_with_user(messages: list[Message]) -> list[Message]:
    length = opening_length(messages)
    if length < len(messages) and messages[length]["role"] == "user":
        return messages
    return [*messages[:length], _BLANK_TURN, *messages[length:]]


@_of_messages
def _merge_neighbours(messages: list[Message]) -> list[Message]:
    def joins(first: Message, second: Message) -> bool:
        return first["role"] == second["role"] != "tool" and "tool_calls" not in first

    # The current turn's reasoning becomes text where it would come to stand before the earlier message's text.
    pairs = zip(messages, messages[1:], reasoning_in_text(messages, "{}", "\n\n")[1:], strict=False)
    later = [as_text if joins(first, second) and has_text(first) else second for first, second, as_text in pairs]
    return _merged(messages[:1] + later, joins)


def _folded_back(messages: list[Message], folds: Callable[[int, str], bool]) -> list[Message]:
    """`folds` gets a message's index and the role of the turn before it, and says whether the text joins that turn."""
    turns: list[list[Message]] = []
    for index, message in enumerate(messages):
        if turns and folds(index, role := turns[-1][0]["role"]):
            if has_text(message):
                turns[-1].append(_labelled(message, role))
            if "tool_calls" in message:
                turns.append([{**message, "content": ""}])
        else:
            turns.append([message])
    return [_merged(turn, lambda *_: True)[0] for turn in turns]


@_of_messages
def _user_after_result_in_result(messages: list[Message]) -> list[Message]:
    return _folded_back(messages, lambda index, before: before == "tool" and messages[index]["role"] == "user")


@_of_messages
def _text_before_calls_in_earlier_turn(messages: list[Message]) -> list[Message]:
    """For templates that allow the assistant one text between two of the user's, and none beside a call."""

    def folds(index: int, before: str) -> bool:
        leads_to_call = any("tool_calls" in message for message in messages[index : index + 2])
        return before in ("user", "tool") and messages[index]["role"] == "assistant" and leads_to_call

    return _folded_back(messages, folds)


@_of_messages
def _results_as_text(messages: list[Message]) -> list[Message]:
    return _results_as_user(messages, keeps_answers=False)


def _calls_as_text(conversation: Conversation) -> Conversation:
    write = conversation.call_format.write if conversation.call_format else None

    def content(message: Message) -> Content:
        calls = message["tool_calls"]
        if write is None:
            return joined_content([message["content"], *map(call_text, calls)], "\n")
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        return joined_content([message["content"], write(functions)], "")

    messages = [
        {**without(message, "tool_calls"), "content": content(message)} if "tool_calls" in message else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def tools_as_text(conversation: Conversation) -> Conversation:
    """The tools are described at the start, and calls and results are written as that description says."""
    if not conversation.tools:
        return conversation
    description, block = describe_tools(conversation.tools), conversation.reasoning_block
    messages = reasoning_in_text(conversation.messages, block or "{}", "" if block else "\n\n")
    conversation = replace(conversation, messages=messages, call_format=None)
    first, *others = _results_as_text(_calls_as_text(conversation)).messages
    if is_system(first):
        opening = [{**first, "content": joined_content([first["content"], description], "\n\n")}]
    else:
        opening = _merged([{"role": "user", "content": description}, first], _are_users)
    return replace(conversation, messages=[*opening, *others], tools=None)


# From the least change to the greatest. They are applied in this order too.
REWRITES: Sequence[Rewrite] = (
    _no_tools_as_empty_list,
    lambda conversation: replace(conversation, lists_functions=True),
    lambda conversation: replace(conversation, fills_reasoning=True),
    _complete_tools,
    _one_text_part,
    _result_images_as_text,
    _parts_from_user_alone,
    _name_results,
    _name_in_call_ids,
    _drop_empty_messages,
    _drop_unanswered_reasoning,
    _reasoning_under_other_keys,
    _insert_preambles,
    lambda conversation: replace(conversation, tags_reasoning=bool(conversation.reasoning_block)),
    _reasoning_as_text,
    _one_opening_system_message,
    _other_roles_as_user,
    _later_system_as_user,
    _all_system_as_user,
    _start_with_user,
    _stray_results_as_user,
    _merge_neighbours,
    _one_call_a_message,
    _each_result_after_its_call,
    _text_apart_from_calls,
    _user_after_result_in_result,
    _text_before_calls_in_earlier_turn,
    _calls_as_text,
    _results_as_text,
    tools_as_text,
    _no_tools_as_empty_list,
    _merge_neighbours,
)
