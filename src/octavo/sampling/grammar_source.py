"""Writes a constraint in llguidance's grammar format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from llguidance import regex_to_lark

from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams
from octavo.sampling_params.closed_objects import closed
from octavo.sampling_params.structured import JSON_WHITESPACE, CallGrammar, Rule, ToolGrammar, lark_literal

# Splits a text into plain text and the ids of its special tokens.
SplitTag = Callable[[str], list[str | int]]


def write_grammar(
    constraint: StructuredOutputsParams, lark: str | None, reasoning: ReasoningSpan | None, split: SplitTag
) -> str:
    """`lark` is the constraint's `grammar` in Lark, if it has one."""
    answer = _answer(constraint) if lark is None else {"lark_grammar": lark}
    return _source(answer, reasoning, _answer_header(reasoning, split), split)


def write_call_grammar(
    calls: CallGrammar, are_kept: Iterable[bool], reasoning: ReasoningSpan | None, split: SplitTag, has_rival: bool
) -> str:
    """A tool whose rules are not kept gets its fallback. `has_rival` says whether the reply may be an answer."""
    chosen = (tool.rules if is_kept else tool.fallback for tool, is_kept in zip(calls.tools, are_kept, strict=True))
    rules = [*calls.rules, *chain.from_iterable(chosen), calls.terminals]
    rules.append(f"answer_header: {_answer_header(reasoning, split) or lark_literal('')}")
    if has_rival:
        # Forced text would complete the capture before the model has written it.
        rules.insert(0, '%llguidance {"no_forcing": true}')
    return _source(_lark(rules, split), reasoning, "", split, may_stay_open=not has_rival)


def write_arguments_grammar(calls: CallGrammar, tool: ToolGrammar, split: SplitTag) -> str:
    return json.dumps({"grammars": [_lark([f"start: {tool.name}", *tool.rules, calls.terminals], split)]})


def _lark(rules: Iterable[Rule], split: SplitTag) -> dict[str, Any]:
    lines = []
    for rule in rules:
        if isinstance(rule, str):
            lines.append(rule)
        elif not rule.pattern:
            lines.append(f"{rule.name}: {_sequence(split(rule.tag))}")
        else:
            text, tokens = _leading_text(split(rule.tag))
            lexeme = rule.name.upper()
            lines += [f"{rule.name}: {lexeme} {tokens}", f"{lexeme}: ({rule.pattern}) {text}"]
    return {"lark_grammar": "\n".join(lines)}


def _source(
    main: dict[str, Any], reasoning: ReasoningSpan | None, header: str, split: SplitTag, may_stay_open: bool = False
) -> str:
    """With `may_stay_open`, a special token that starts both a line and `main` ends the reasoning too."""
    if reasoning is None:
        return json.dumps({"grammars": [main]})
    outer = {"lark_grammar": _after_reasoning(reasoning, header, split, may_stay_open)}
    return json.dumps({"grammars": [outer, {**main, "name": "answer"}]})


def _answer(constraint: StructuredOutputsParams) -> dict[str, Any]:
    if constraint.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(constraint.regex, 'd')}/" if constraint.regex else 'start: ""'}
    if constraint.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(lark_literal, constraint.choice))}"}

    schema = {"type": "object"} if constraint.json is None else constraint.json
    if constraint.disable_additional_properties is not False:
        schema = closed(schema)
    # These replace any that the schema brings, which could ask for keywords to be ignored.
    options: dict[str, Any] = {"whitespace_flexible": False}
    if not constraint.disable_any_whitespace and constraint.whitespace_pattern != "":
        options = {"whitespace_pattern": constraint.whitespace_pattern or JSON_WHITESPACE}
    return {"json_schema": {**schema, "x-guidance": options}}


def _after_reasoning(span: ReasoningSpan, header: str, split: SplitTag, may_stay_open: bool) -> str:
    text, tokens = _leading_text(split(span.end))
    thoughts = f"thoughts[lazy]: TEXT {text}" if text else "thoughts: TEXT"
    # Headers follow one another directly. Around a block in tags, models put line breaks.
    gap = "" if span.answer_headers else "GAP?"
    block = f"thoughts {tokens} {gap}"
    if may_stay_open and not span.answer_headers:
        block = f"({block} | /(?s:.*)\\n/)"
    opening = block if span.is_open else f"({gap} {_sequence(split(span.start))} {block})?"
    return f"start: {opening} {header} @answer\n{thoughts}\nTEXT: /(?s:.*)/\nGAP: /\\n{{1,2}}/"


def _answer_header(span: ReasoningSpan | None, split: SplitTag) -> str:
    headers = () if span is None else span.answer_headers
    return f"({' | '.join(_sequence(split(header)) for header in headers)})" if headers else ""


def _leading_text(parts: list[str | int]) -> tuple[str, str]:
    """The text before a tag's first special token, which a terminal can hold, and the rest."""
    length = isinstance(parts[0], str)
    return _sequence(parts[:length]), _sequence(parts[length:])


def _sequence(parts: list[str | int]) -> str:
    # A special token has no text that a pattern could match, so it is named by its id.
    return " ".join(lark_literal(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)
