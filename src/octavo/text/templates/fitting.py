"""Finds the least rewriting with which a template shows all of a conversation.

A template's source says little about what it drops, and what it drops depends on the whole conversation. So it is
tried on an outline of this one, in which each text is a short, unique word.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, count, groupby, pairwise
from typing import Any

from octavo.text.templates.conversation import (
    REASONING_KEYS,
    Conversation,
    current_turn_start,
    opening_length,
    with_callers,
)
from octavo.text.templates.folding import REWRITES, Rewrite
from octavo.text.templates.messages import Message, function_of, has_result_image, has_text, images_of, text_of

# None, if the template fails.
Render = Callable[[Conversation], str | None]

_FEW_MESSAGES = 16
# What a template that expects a string makes of a list of parts.
_PRINTED_PART = re.compile(r"type\W+(?:text\W+text\W+octavotext|image['\"]\W+text['\"])")
_WORD = re.compile(r"octavo(?:text|name)\d+x")


def fit(conversation: Conversation, render: Render) -> Conversation | None:
    """The conversation itself if the template shows all of it. None if no rewriting helps."""

    def shows_all(attempt: Conversation) -> bool:
        prompt = render(attempt)
        return prompt is not None and _shows_all(prompt, attempt)

    outline = _outline(conversation)
    # Some templates take quadratic time, and a search renders a dozen times.
    sample = replace(outline, messages=_without_repeats(outline.messages))
    chosen = _search(sample, shows_all)
    if sample != outline and (chosen is None or not shows_all(_rewritten(outline, chosen))):
        chosen = _search(outline, shows_all)
    return None if chosen is None else _rewritten(conversation, chosen)


def _search(outline: Conversation, shows_all: Callable[[Conversation], bool]) -> list[Rewrite] | None:
    """Adds rewrites until they are enough, and then takes out each that was not needed."""
    chosen: list[Rewrite] = []
    attempt, rewrites = outline, iter(REWRITES)
    while not shows_all(attempt):
        if (rewrite := next((rewrite for rewrite in rewrites if rewrite(attempt) != attempt), None)) is None:
            return None
        chosen.append(rewrite)
        attempt = rewrite(attempt)
    for index in reversed(range(len(chosen) - 1)):
        if shows_all(_rewritten(outline, fewer := chosen[:index] + chosen[index + 1 :])):
            chosen = fewer
    return chosen


def _without_repeats(messages: list[Message]) -> list[Message]:
    """A shorter conversation with the same ends, in which the same kinds of turn follow each other."""
    if len(messages) <= _FEW_MESSAGES:
        return messages
    starts = [index for index, message in enumerate(messages) if not index or message["role"] != "tool"]
    kept: list[Message] = []
    # The turns since the last new pair, by their kind.
    pending: dict[str, list[Message]] = {}
    pairs, previous = set(), ""
    for start, end in pairwise([*starts, len(messages)]):
        turn = messages[start:end]
        kind = str([(m["role"], sorted(m), has_text(m), type(m["content"]), "old" in m.values()) for m in turn])
        while kind in pending:
            pending.popitem()
        pending[kind] = turn
        if (previous, kind) not in pairs or end == len(messages):
            kept += chain.from_iterable(pending.values())
            pending.clear()
        pairs.add((previous, kind))
        previous = kind
    return kept


def _rewritten(conversation: Conversation, rewrites: Sequence[Rewrite]) -> Conversation:
    return reduce(lambda result, rewrite: rewrite(result), rewrites, conversation)


def _outline(conversation: Conversation) -> Conversation:
    numbers = count()
    names: dict[str, str] = defaultdict(lambda: f"octavoname{next(numbers)}x")

    def word(text: str) -> str:
        return f"octavotext{next(numbers)}x" if text.strip() else text[:1]

    def outline_call(call: dict[str, Any]) -> dict[str, Any]:
        return {**call, "function": {"name": names[call["function"]["name"]], "arguments": {"key": word("-")}}}

    def outline_tool(tool: Any) -> Any:
        if not (function := function_of(tool)):
            return tool
        outlined = {**function, "name": names[function["name"]]}
        if isinstance(function.get("description"), str):
            outlined["description"] = word(function["description"])
        if parameters := _described_parameters(function):
            described = {name: {**schema, "description": word("-")} for name, schema in parameters.items()}
            schema = function["parameters"]
            outlined["parameters"] = {**schema, "properties": schema["properties"] | described}
        return outlined if function is tool else {**tool, "function": outlined}

    messages, start = [], current_turn_start(conversation.messages)
    for index, message in enumerate(conversation.messages):
        message, content = dict(message), message["content"]
        if "reasoning" in message:
            thought = word(message["reasoning"]) if index >= start else "old"
            message |= {key: thought for key in REASONING_KEYS if key in message}
        if isinstance(content, str):
            message["content"] = word(content)
        else:
            message["content"] = [
                part if part["type"] == "image" else {"type": "text", "text": ""} | part | {"text": word(part["text"])}
                for part in content
            ]
        if "tool_calls" in message:
            message["tool_calls"] = list(map(outline_call, message["tool_calls"]))
        if message["role"] == "tool" and isinstance(message.get("name"), str):
            message["name"] = names[message["name"]]
        messages.append(message)
    return replace(
        conversation, messages=messages, tools=conversation.tools and list(map(outline_tool, conversation.tools))
    )


def _described_parameters(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schemas = properties.items() if isinstance(properties, dict) else ()
    return {name: schema for name, schema in schemas if isinstance(schema, dict) and schema.get("description")}


def _shows_all(prompt: str, outline: Conversation) -> bool:
    shown = _WORD.findall(prompt)
    positions = defaultdict(list)
    for position, word in enumerate(shown):
        positions[word].append(position)
    # The tools and the opening system message stand where the template's model was trained to find them.
    length = opening_length(outline.messages)
    anywhere = [function_of(tool).get(key) for tool in outline.tools or () for key in ("name", "description")]
    anywhere += [_described_parameters(function_of(tool)) for tool in outline.tools or ()]
    anywhere += map(text_of, outline.messages[:length])
    if _PRINTED_PART.search(prompt) or not positions.keys() >= set(_WORD.findall(str(anywhere))):
        return False
    if any(map(has_result_image, outline.messages)):
        images = [image for message in outline.messages for image in images_of(message)]
        if prompt.count(images[0]) < len(images):
            return False
    end = 0
    for turn in _turns(outline.messages[length:]):
        start = end
        for words, function in turn:
            position = start
            for word in words:
                if (index := bisect_left(positions[word], position)) == len(positions[word]):
                    return False
                position = positions[word][index] + 1
                # A result must not stand under another function's name.
                if (
                    function
                    and position - 2 >= start
                    and "name" in shown[position - 2]
                    and shown[position - 2] != function
                ):
                    return False
            end = max(end, position)
    return True


def _turns(messages: list[Message]) -> Iterator[list[tuple[list[str], str | None]]]:
    """Each turn's sequences of words, which the template may put in any order, and for a result its function."""
    for is_result, run in groupby(with_callers(messages), lambda pair: pair[0]["role"] == "tool"):
        if is_result:
            yield [(_WORD.findall(text_of(message)), function_of(call).get("name")) for message, call in run]
            continue
        for message, _ in run:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            names = [function["name"] for function in functions]
            arguments = [function["arguments"]["key"] for function in functions]
            thoughts, texts = (_WORD.findall(text) for text in (message.get("reasoning", ""), text_of(message)))
            yield [(words, None) for words in (thoughts, texts + names, arguments)]
