"""Writes the grammar of the tool calls that a model must make, or may make in place of a constrained answer."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence

from octavo.sampling_params.schemas import Schema
from octavo.sampling_params.structured import (
    JSON_WHITESPACE,
    CallGrammar,
    Rule,
    StructuredOutputsParams,
    ToolGrammar,
    lark_literal,
)
from octavo.text.parsers.argument_grammar import TERMINALS, ArgumentGrammar, RuleWriter
from octavo.text.parsers.call_format import NAME, CallFormat, CallSyntax, Notation, XmlTags
from octavo.text.parsers.call_formats import CALL_FORMATS, HARMONY
from octavo.text.parsers.schema_branches import StepLimit, UnreadableSchema
from octavo.text.parsers.tool_schemas import arguments_schema

# For all of a request's tools.
_MAX_STEPS = 300_000
_PLACEHOLDERS = re.compile(r"(\$name|\$id|\$arguments)")

# Each syntax with the format that reads it.
Syntaxes = Sequence[tuple[CallFormat, CallSyntax]]


def can_name(syntax: CallSyntax, names: Collection[str]) -> bool:
    """Only JSON can hold any name."""
    return (syntax.notation == "json" and '"$name"' in syntax.head) or all(map(NAME.fullmatch, names))


def choose_syntaxes(formats: Sequence[CallFormat], names: Collection[str], answer: StructuredOutputsParams) -> Syntaxes:
    """Those of the model's formats that can name every tool and that no answer is meant to have, or else another."""
    texts = [json.dumps(answer.json)] if answer.json else answer.choice or [answer.regex or answer.grammar or ""]
    described = "\n".join(texts).replace("\\", "")
    names_a_tool = not set(NAME.findall(described)).isdisjoint(names)

    def is_usable(form: CallFormat, syntax: CallSyntax) -> bool:
        if not can_name(syntax, names):
            return False
        # JSON can be taken only for a call that is bare JSON, and nothing for a message to a function.
        if form is HARMONY or (answer.json is not None and syntax.before):
            return True
        signs = syntax.signs or [opener for opener in form.openers if syntax.before.startswith(opener)]
        return not all(names_a_tool if sign == "$name" else sign in described for sign in signs)

    def usable(forms: Sequence[CallFormat]) -> Syntaxes:
        return [(form, syntax) for form in forms for syntax in form.syntaxes if is_usable(form, syntax)]

    hermes = CALL_FORMATS["hermes"]
    return usable(formats) or usable([hermes, CALL_FORMATS["mistral"]])[:1] or [(hermes, hermes.syntaxes[0])]


def write_calls(
    syntaxes: Syntaxes, tools: Mapping[str, Schema], allows_several: bool, *, is_forced: bool = False
) -> CallGrammar:
    writer = RuleWriter("call")
    notations = list(dict.fromkeys(syntax.notation for _, syntax in syntaxes))

    def lark(syntax: CallSyntax, template: str, name: str = "", index: int = 0) -> str:
        known = {
            "$name": lark_literal(syntax.spelling(name)),
            "$id": "ID",
            "$arguments": f"arguments_{index}_{notations.index(syntax.notation)}",
        }
        gap = "LINES" if isinstance(syntax.notation, XmlTags) else "GAP"
        return " ".join(known.get(piece) or writer.fixed(piece, gap) for piece in _PLACEHOLDERS.split(template))

    choices = []
    for form, syntax in syntaxes:
        calls = []
        for index, name in enumerate(tools):
            head = writer.new_name()
            writer.rules.append(f'{head}[capture="{CallGrammar.CAPTURE}"]: {lark(syntax, syntax.head, name)}')
            calls.append(f"{head} {lark(syntax, syntax.rest, name, index)}")
        call = writer.add(" | ".join(calls))
        more = f"({lark(syntax, syntax.between)} {call})*" if allows_several and syntax.between is not None else ""
        # Some models begin with a line break. Beside a constraint, that would decide against the answer.
        gap = "LINES?" if is_forced and form is not HARMONY else ""
        choice = f"{gap} {lark(syntax, syntax.before)} {call} {more} {lark(syntax, syntax.after)}"
        choices.append(choice if form is HARMONY else f"answer_header {choice}")
    limit = StepLimit(_MAX_STEPS)
    grammars = [
        _tool_grammar(f"arguments_{index}_{number}", parameters, notation, limit)
        for index, parameters in enumerate(tools.values())
        for number, notation in enumerate(notations)
    ]
    return CallGrammar([f"start: {' | '.join(choices)}", *writer.rules], TERMINALS, grammars)


def _tool_grammar(name: str, parameters: Schema, notation: Notation, limit: StepLimit) -> ToolGrammar:
    def rules(schema: Schema) -> tuple[list[Rule], bool]:
        if notation == "json":
            # A keyword that cannot be enforced is passed over. A forced call's schema has none.
            options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE, "lenient": True}}
            return [f"{name}: %json {json.dumps(arguments_schema(schema) | options)}"], True
        grammar = ArgumentGrammar(name, schema, notation, limit)
        return [f"{name}: {grammar.start}", *grammar.rules], grammar.is_exact

    fallback, _ = rules({"type": "object"})
    try:
        own, is_exact = rules(parameters)
    except (UnreadableSchema, RecursionError):
        own, is_exact = fallback, False
    return ToolGrammar(name, parameters, own, fallback, is_exact)
