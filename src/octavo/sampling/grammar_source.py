"""Writes a constraint in llguidance's grammar format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import regex_to_lark

from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams
from octavo.sampling_params.closed_objects import closed
from octavo.sampling_params.schemas import Schema
from octavo.sampling_params.structured import CallGrammar

# Enough for any indentation. Unbounded, a model can loop in whitespace until its tokens run out.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


def write_grammar(
    constraint: StructuredOutputsParams,
    lark: str | None,
    reasoning: ReasoningSpan | None,
    find_special_token: Callable[[str], int | None],
) -> str:
    """`lark` is the constraint's `grammar` in Lark, if it has one."""
    answer = _answer(constraint) if lark is None else {"lark_grammar": lark}
    return _source(answer, [], reasoning, find_special_token)


def write_call_grammar(
    calls: CallGrammar,
    schemas: Iterable[Schema],
    reasoning: ReasoningSpan | None,
    find_special_token: Callable[[str], int | None],
) -> str:
    """`schemas` has one of each pair in `calls`."""
    markers = (f"marker_{index}: {_marker(text, find_special_token)}" for index, text in enumerate(calls.markers))
    others = [{**_arguments(schema), "name": f"schema_{index}"} for index, schema in enumerate(schemas)]
    # Forced text would complete the capture before the model has written it.
    lark = "\n".join(['%llguidance {"no_forcing": true}', calls.lark, *markers])
    return _source({"lark_grammar": lark}, others, reasoning, find_special_token)


def write_arguments_grammar(schema: Schema) -> str:
    return json.dumps({"grammars": [_arguments(schema)]})


def _arguments(schema: Schema) -> dict[str, Any]:
    """Nobody asked for these to be enforced, so a keyword that cannot be is passed over."""
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": True}}}


def _source(
    main: dict[str, Any],
    others: list[dict[str, Any]],
    reasoning: ReasoningSpan | None,
    find_special_token: Callable[[str], int | None],
) -> str:
    if reasoning is None:
        return json.dumps({"grammars": [main, *others]})
    outer = {"lark_grammar": _after_reasoning(reasoning, find_special_token)}
    return json.dumps({"grammars": [outer, {**main, "name": "answer"}, *others]})


def _answer(constraint: StructuredOutputsParams) -> dict[str, Any]:
    if constraint.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(constraint.regex, 'd')}/" if constraint.regex else 'start: ""'}
    if constraint.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, constraint.choice))}"}

    schema = {"type": "object"} if constraint.json is None else constraint.json
    if constraint.disable_additional_properties is not False:
        schema = closed(schema)
    # These replace any that the schema brings, which could ask for keywords to be ignored.
    options: dict[str, Any] = {"whitespace_flexible": False}
    if not constraint.disable_any_whitespace and constraint.whitespace_pattern != "":
        options = {"whitespace_pattern": constraint.whitespace_pattern or _WHITESPACE}
    return {"json_schema": {**schema, "x-guidance": options}}


def _after_reasoning(span: ReasoningSpan, find_special_token: Callable[[str], int | None]) -> str:
    start, end_id = _marker(span.start, find_special_token), find_special_token(span.end)
    thoughts = f"thoughts[lazy]: TEXT {_literal(span.end)}" if end_id is None else f"thoughts: TEXT <[{end_id}]>"
    opening = "thoughts GAP?" if span.is_open else f"({start} thoughts GAP?)?"
    return f"start: {opening} @answer\n{thoughts}\nTEXT: /(?s:.*)/\nGAP: /\\n{{1,2}}/"


def _marker(text: str, find_special_token: Callable[[str], int | None]) -> str:
    # A special token has no text that a pattern could match, so it is named by its id.
    token_id = find_special_token(text)
    return _literal(text) if token_id is None else f"<[{token_id}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
