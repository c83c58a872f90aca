"""Writes a constraint in llguidance's grammar format."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from octavo.params.closed_objects import closed
from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams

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
    if reasoning is None:
        return json.dumps({"grammars": [answer]})
    outer = {"lark_grammar": _after_reasoning(reasoning, find_special_token)}
    return json.dumps({"grammars": [outer, {**answer, "name": "answer"}]})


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
    # A special token has no text that a pattern could match, so it is named by its id.
    start_id, end_id = find_special_token(span.start), find_special_token(span.end)
    start = _literal(span.start) if start_id is None else f"<[{start_id}]>"
    thoughts = f"thoughts[lazy]: TEXT {_literal(span.end)}" if end_id is None else f"thoughts: TEXT <[{end_id}]>"
    opening = "thoughts GAP?" if span.is_open else f"({start} thoughts GAP?)?"
    return f"start: {opening} @answer\n{thoughts}\nTEXT: /(?s:.*)/\nGAP: /\\n{{1,2}}/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
