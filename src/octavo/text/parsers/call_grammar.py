"""Writes the grammar of the tool calls that a model may make in place of a constrained answer."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from octavo.sampling_params.schemas import Schema
from octavo.sampling_params.structured import CallGrammar, StructuredOutputsParams
from octavo.text.parsers.call_formats import CALL_FORMATS, NAME
from octavo.text.parsers.tool_schemas import argument_schemas, arguments_schema

_MARKERS = sorted({mark for form in CALL_FORMATS.values() for mark in form.openers + form.closers + form.inner_markers})
_PIECES = re.compile(f"( |ARGUMENTS|KEYWORDS|{'|'.join(map(re.escape, _MARKERS))}|ID)")
_TERMINALS = r"""
GAP: /[ \n]{1,4}/
ID: /[A-Za-z0-9]{9}/
KEY: /[A-Za-z_][A-Za-z0-9_]*=/
any_keywords: (KEY any_value ("," GAP? KEY any_value)*)?
any_value: %json {"x-guidance": {"whitespace_pattern": " "}}"""


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls, which its format's reader reads.

    A space stands for optional whitespace, NAME for the tool's name, ID for a call's id, ARGUMENTS for a JSON object,
    and KEYWORDS for `key=value, ...` with values in JSON.
    """

    format: str
    before: str
    head: str
    """The start of one call. With `before`, it tells calls from an answer."""
    rest: str
    between: str
    after: str = ""
    signs: tuple[str, ...] = ()
    """A constraint whose text has all of these describes answers that look like such a call."""

    def opening(self, name: str) -> str:
        """Without whitespace."""
        brace = "{" if self.rest.lstrip().startswith("ARGUMENTS") else ""
        return "".join((self.before + self.head.replace("NAME", _escaped(name)) + brace).split())


def _marked(form: str, opener: str, head: str, rest: str, between: str, closer: str = "") -> CallSyntax:
    return CallSyntax(form, opener, head, rest, between, closer, (_PIECES.split(opener)[1],))


_HERMES, _LLAMA = (f'{{ "name" : "NAME" , "{key}" :' for key in ("arguments", "parameters"))
_SYNTAXES = (
    _marked("hermes", "<tool_call> ", _HERMES, " ARGUMENTS }", " </tool_call> <tool_call> ", " </tool_call>"),
    _marked("mistral", "[TOOL_CALLS] [ ", _HERMES, " ARGUMENTS }", " , ", " ]"),
    _marked("mistral", "[TOOL_CALLS] [ ", _HERMES, ' ARGUMENTS , "id" : "ID" }', " , ", " ]"),
    _marked("mistral", "[TOOL_CALLS]", "NAME[ARGS]", "ARGUMENTS", "[TOOL_CALLS]"),
    _marked("mistral", "[TOOL_CALLS]", "NAME[CALL_ID]", "ID[ARGS]ARGUMENTS", "[TOOL_CALLS]"),
    CallSyntax("llama3_json", "", _LLAMA, " ARGUMENTS }", "; ", signs=('"name"', '"parameters"')),
    _marked("llama3_json", "<|python_tag|>", _LLAMA, " ARGUMENTS }", "; "),
    _marked("llama3_json", "<|python_start|>", _LLAMA, " ARGUMENTS }", "; ", "<|python_end|>"),
    CallSyntax("pythonic", "[", "NAME(", "KEYWORDS)", ", ", "]", signs=("[", "NAME", "(")),
    _marked("pythonic", "<|python_tag|>[", "NAME(", "KEYWORDS)", ", ", "]"),
    _marked("pythonic", "<|python_start|>[", "NAME(", "KEYWORDS)", ", ", "]<|python_end|>"),
    _marked("pythonic", "<|tool_call_start|>[", "NAME(", "KEYWORDS)", ", ", "]<|tool_call_end|>"),
)


def choose_syntaxes(
    formats: Collection[str], names: Collection[str], answer: StructuredOutputsParams
) -> list[CallSyntax]:
    """Those of the model's formats that can name every tool and that no answer is meant to have, or else another."""
    texts = [json.dumps(answer.json)] if answer.json else answer.choice or [answer.regex or answer.grammar or ""]
    described = "\n".join(texts).replace("\\", "")
    names_a_tool = not set(NAME.findall(described)).isdisjoint(names)
    are_words = all(map(NAME.fullmatch, names))

    def is_usable(syntax: CallSyntax) -> bool:
        if syntax.head.startswith("NAME") and not are_words:
            return False
        # JSON can be taken only for a call that is bare JSON.
        if answer.json is not None and syntax.before:
            return True
        return not all(names_a_tool if sign == "NAME" else sign in described for sign in syntax.signs)

    usable = list(filter(is_usable, _SYNTAXES)) or _SYNTAXES[:1]
    return [syntax for syntax in usable if syntax.format in formats] or [usable[0]]


def write_calls(syntaxes: Sequence[CallSyntax], tools: Mapping[str, Schema], allows_several: bool) -> CallGrammar:
    rules: list[str] = []
    schemas: list[tuple[Schema, Schema]] = []
    arguments = []
    for index, parameters in enumerate(tools.values()):
        uses = {}
        if any("ARGUMENTS" in syntax.rest for syntax in syntaxes):
            uses["ARGUMENTS"] = f"@schema_{len(schemas)}"
            schemas.append((arguments_schema(parameters), {"type": "object"}))
        if any("KEYWORDS" in syntax.rest for syntax in syntaxes):
            uses["KEYWORDS"] = _add_keywords(f"keywords_{index}", parameters, rules, schemas)
        arguments.append(uses)

    forms = list(dict.fromkeys((syntax.head, syntax.rest) for syntax in syntaxes))
    for number, (head, rest) in enumerate(forms):
        calls = []
        for index, (name, uses) in enumerate(zip(tools, arguments, strict=True)):
            rules.append(f'head_{number}_{index}[capture="{CallGrammar.CAPTURE}"]: {_lark(head, name=_escaped(name))}')
            calls.append(f"head_{number}_{index} {_lark(rest, **uses)}")
        rules.append(f"call_{number}: {' | '.join(calls)}")
    choices = []
    for syntax in syntaxes:
        call = f"call_{forms.index((syntax.head, syntax.rest))}"
        more = f"({_lark(syntax.between)} {call})*" if allows_several else ""
        choices.append(f"{_lark(syntax.before)} {call} {more} {_lark(syntax.after)}")
    return CallGrammar("\n".join([f"start: {' | '.join(choices)}", *rules, _TERMINALS]), _MARKERS, schemas)


def _add_keywords(rule: str, parameters: Schema, rules: list[str], schemas: list[tuple[Schema, Schema]]) -> str:
    """Adds the rules for a tool's keywords in the schema's order, and returns what stands for them."""
    values = argument_schemas(parameters)
    if values is None or not all(key and NAME.fullmatch(key) for key in values):
        return "any_keywords"
    # From the last key backwards: what may come if no key has been written yet, and what if one has.
    required, first, later = set(parameters.get("required") or ()), '""', '""'
    for index, (key, value) in enumerate(reversed(values.items())):
        keyword = f"{json.dumps(f'{key}=', ensure_ascii=False)} @schema_{len(schemas)} {later}"
        schemas.append((value, {}))
        rules.append(f"{rule}_first_{index}: {keyword}" + ("" if key in required else f" | {first}"))
        rules.append(f'{rule}_later_{index}: "," GAP? {keyword}' + ("" if key in required else f" | {later}"))
        first, later = f"{rule}_first_{index}", f"{rule}_later_{index}"
    return first


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _lark(template: str, name: str = "", **uses: str) -> str:
    known = {" ": "GAP?", "ID": "ID", **{mark: f"marker_{index}" for index, mark in enumerate(_MARKERS)}, **uses}
    pieces = filter(None, _PIECES.split(template))
    return " ".join(known.get(piece) or json.dumps(piece.replace("NAME", name), ensure_ascii=False) for piece in pieces)
