"""Writes the grammar of one tool's arguments in a notation that is not JSON.

llguidance reads the longest lexeme and never goes back, so bare text and the tag that ends it are one lexeme.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Literal

from octavo.sampling_params.closed_objects import closed
from octavo.sampling_params.schemas import BOUNDS, Schema
from octavo.sampling_params.structured import Rule, TaggedText, lark_literal
from octavo.text.parsers import gemma_calls, xml_calls
from octavo.text.parsers.call_format import GAP, NAME, XmlTags
from octavo.text.parsers.schema_branches import Branches, StepLimit, UnreadableSchema
from octavo.text.parsers.string_patterns import ANY_TEXT, escaped, length_bounds, string_conditions, terminal

TERMINALS = r"""
GAP: /[ \n]{1,4}/
LINES: /\n{1,2}/
SPACE: /[ \n]{1,24}/
ID: /[A-Za-z0-9]{9}/
INTEGER: /-?(0|[1-9][0-9]*)/
NUMBER: INTEGER /(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/
BOOLEAN: "true" | "false" | "True" | "False"
NULL: "null" | "None"
ESCAPE: /\\([\\"bfnrt]|u([0-9a-cA-CeEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})/
IN_DOUBLE: /[^"\\\x00]/ | ESCAPE
IN_SINGLE: /[^'\\\x00]/ | ESCAPE | /\\('|x[0-9a-f]{2})/
STRING: "\"" IN_DOUBLE* "\"" | "'" IN_SINGLE* "'"
ANY_BYTES: ~("a" & "b")
APOSTROPHES: /'[^'\\\x00]+('[a-z][^'\\\x00]*)+'/
"""
# Every other keyword of a branch is one that these grammars cannot enforce.
_ENFORCED = frozenset(
    {"type", "const", "properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems"}
    | {"minLength", "maxLength", "pattern", "format", *BOUNDS}
)
_CONSTANTS = {"boolean": "BOOLEAN", "null": "NULL"}
# A rule's parameter has a bit for each key that has been written.
_MAX_KEYS = 64
_KEYWORD = "/[A-Za-z_][A-Za-z0-9_]*/"
# The readers strip a key, so with a space at its end it would pass for a listed one.
_ANY_KEY = r"""/[^\s:,{}\[\]<>"']( *[^\s:,{}\[\]<>"'])*/"""


class RuleWriter:
    """Collects rules, and names each. The same rule is written once."""

    def __init__(self, prefix: str) -> None:
        self.rules: list[Rule] = []
        self._prefix = prefix
        self._count = 0
        self._names: dict[object, str] = {}

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def add(self, body: str, is_terminal: bool = False) -> str:
        if (body, is_terminal) not in self._names:
            name = self._names[body, is_terminal] = self.new_name().upper() if is_terminal else self.new_name()
            self.rules.append(f"{name}: {body}")
        return self._names[body, is_terminal]

    def tagged(self, pattern: str, tag: str) -> str:
        if (pattern, tag) not in self._names:
            name = self._names[pattern, tag] = self.new_name()
            self.rules.append(TaggedText(name, pattern, tag))
        return self._names[pattern, tag]

    def fixed(self, text: str, gap: str) -> str:
        """Tags and punctuation, which may hold special tokens."""
        return f" {gap}? ".join(self.tagged("", tag) if tag else "" for tag in text.split(GAP))


class ArgumentGrammar(RuleWriter):
    """Keys come in any order, each once. Raises `UnreadableSchema`."""

    def __init__(
        self, prefix: str, parameters: Schema, notation: XmlTags | Literal["python", "gemma"], limit: StepLimit
    ) -> None:
        super().__init__(prefix)
        # Whether the grammar enforces all of the schema.
        self.is_exact = True
        self._notation = notation
        self._values: dict[int, tuple[object, str]] = {}
        try:
            root = closed(parameters) | {"type": "object"}
            self._branches = Branches(root, limit)
            self.start = self.add(_either(map(self._arguments, self._checked(root))))
        except (RecursionError, TypeError, ValueError, OverflowError, AttributeError):
            raise UnreadableSchema from None

    def _checked(self, schema: object) -> list[Schema]:
        branches = self._branches.of(schema)
        self.is_exact &= all(map(self._can_enforce, branches))
        return branches

    def _can_enforce(self, branch: Schema) -> bool:
        if "const" not in branch:
            return branch.keys() <= _ENFORCED
        # A constant is not checked against other keywords, and is written without escapes.
        closing_tag = self._notation.value_end if isinstance(self._notation, XmlTags) else gemma_calls.DELIMITER
        return branch.keys() == {"type", "const"} and closing_tag not in str(branch["const"])

    def _arguments(self, branch: Schema) -> str:
        if isinstance(tags := self._notation, XmlTags):
            start = self.fixed(GAP + tags.key_start, "LINES")
            return self._members(
                branch, xml_calls.KEY, _ANY_KEY, "", lambda key, schema: f"{start} {key} {self._bare(schema, tags)}"
            )
        if self._notation == "gemma":
            return self._object_members(branch)
        return self._members(branch, NAME, _KEYWORD, '"," GAP?', self._keyword)

    def _keyword(self, key: str, schema: object) -> str:
        is_free = {"type": "string"} in self._checked(schema)
        return f'{key} "=" ({self._value(schema)}{" | APOSTROPHES" * is_free})'

    def _object_members(self, branch: Schema) -> str:
        def member(key: str, schema: object) -> str:
            return f'{key} ":" SPACE? {self._value(schema)}'

        if self._notation == "gemma":
            return self._members(branch, gemma_calls.KEY, _ANY_KEY, '"," SPACE?', member)
        return self._members(branch, None, "STRING", '"," SPACE?', member)

    def _members(
        self,
        branch: Schema,
        bare_keys: re.Pattern[str] | None,
        any_key: str,
        separator: str,
        member: Callable[[str, object], str],
    ) -> str:
        """Keys are quoted, unless `bare_keys` says what they can be."""
        properties, others = branch.get("properties", {}), branch.get("additionalProperties", True)
        if "patternProperties" in branch:
            others = True
        required = list(dict.fromkeys(branch.get("required", ())))
        if "const" in branch:
            properties, others = {key: {"const": value} for key, value in branch["const"].items()}, False
            required = list(properties)
        keys = list(dict.fromkeys([*required, *(key for key in properties if properties[key] is not False)]))
        if len(keys) > _MAX_KEYS or (
            bare_keys and not all(key and key == key.strip() and bare_keys.fullmatch(key) for key in keys)
        ):
            raise UnreadableSchema
        spellings = {key: lark_literal(key) if bare_keys else _spellings(key) for key in (*keys, *properties)}
        rest = self.new_name()
        firsts = [] if required else ['""']
        laters = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, key in enumerate(keys):
            one = self.add(member(spellings[key], properties.get(key, others)))
            firsts.append(f"{one} {rest}::{1 << bit:#x}")
            laters.append(f"{self.add(f'{separator} {one}')} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if others is not False:
            unlisted = f"{any_key} & ~({' | '.join(spellings.values())})" if spellings else any_key
            one = self.add(member(self.add(unlisted, is_terminal=True), others))
            if not keys:
                return self.add(f"({one} ({separator} {one})*)?")
            firsts.append(f"{one} {rest}::0x0")
            laters.append(f"{self.add(f'{separator} {one}')} {rest}::_")
        if keys:
            self.rules.append(f"{rest}::_: " + "\n | ".join(laters))
        return self.add(" | ".join(firsts))

    def _bare(self, schema: object, tags: XmlTags) -> str:
        """A value with the tags on both sides of it."""
        branches, end = self._checked(schema), tags.padding + tags.value_end
        inside = self._inside(tags.value_end, "<")
        texts = [self._text(branch, inside) for branch in branches if branch["type"] == "string"]
        others = [branch for branch in branches if branch["type"] != "string"]
        choices = []
        if texts:
            if not tags.typed_key_end:
                # The reader takes text that spells a value of another type for that, whether or not it fits.
                if any(branch["type"] == "string" and "const" not in branch for branch in branches):
                    self.is_exact &= not any(map(_is_narrowed, others))
                texts += [self._literal(branch) for branch in others if branch["type"] in _CONSTANTS]
                others = [branch for branch in others if branch["type"] not in _CONSTANTS and inside not in texts]
            # Free text may hold the padding, or lack it.
            text = self.tagged(inside, tags.value_end) if inside in texts else self.tagged(_either(texts), end)
            choices.append(f"{self.fixed(tags.key_end + tags.padding, 'LINES')} {text}")
        if others:
            start = self.fixed((tags.typed_key_end or tags.key_end) + tags.padding, "LINES")
            choices.append(f"{start} {self._literals(others)} {self.tagged('', end)}")
        return self.add(_either(choices))

    def _inside(self, tag: str, followers: str) -> str:
        """Text in which the reader takes no `tag` for the closing one."""
        tagged, follower = terminal(f"{ANY_TEXT}{escaped(tag)} *"), terminal(f"[^\\S ]|[{escaped(followers)}]")
        # With any text in place of any bytes, llguidance would try every length that a string may have before it saw
        # that nothing can follow, and run out of fuel.
        ended = f"({tagged} ({follower} ANY_BYTES)?)"
        return self.add(f"{terminal(ANY_TEXT)} & ~{ended}", is_terminal=True)

    def _text(self, branch: Schema, inside: str) -> str:
        if "const" in branch:
            return lark_literal(branch["const"])
        conditions = string_conditions(branch)
        self.is_exact &= all(conditions)
        return " & ".join([*filter(None, conditions), inside])

    def _value(self, schema: object) -> str:
        if id(schema) not in self._values:
            name = self.new_name()
            self._values[id(schema)] = schema, name
            self.rules.append(f"{name}: {self._literals(self._checked(schema))}")
        return self._values[id(schema)][1]

    def _literals(self, branches: list[Schema]) -> str:
        """Constants share a lexeme, since llguidance gives up at a position with thousands of alternatives."""
        texts, constants, choices = [], [], []
        for branch in branches:
            if branch["type"] == "string" and self._notation == "gemma":
                texts.append(self._text(branch, self._inside(gemma_calls.DELIMITER, gemma_calls.AFTER_STRING)))
            elif "const" in branch and branch["type"] not in ("object", "array"):
                constants.append(self._literal(branch))
            else:
                choices.append(self._literal(branch))
        if texts:
            choices.append(
                f"{self.tagged('', gemma_calls.DELIMITER)} {self.tagged(_either(texts), gemma_calls.DELIMITER)}"
            )
        if constants:
            choices.append(self.add(_either(constants), is_terminal=True))
        return _either(choices)

    def _literal(self, branch: Schema) -> str:
        kind = branch["type"]
        if kind == "object":
            return f'"{{" SPACE? {self._object_members(branch)} SPACE? "}}"'
        if kind == "array":
            return f'"[" SPACE? {self._items(branch)} SPACE? "]"'
        if "const" in branch:
            return _spellings(branch["const"])
        if kind == "string":
            return self._quoted_string(branch)
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if bounds := {keyword: branch[keyword] for keyword in BOUNDS if keyword in branch}:
            return self.add(
                f"%json {json.dumps({'type': kind, **bounds, 'x-guidance': {'whitespace_flexible': False}})}"
            )
        return str(kind.upper())

    def _quoted_string(self, branch: Schema) -> str:
        if branch.get("maxLength") == 0:
            return _spellings("")
        if branch.keys().isdisjoint(("pattern", "format")):
            insides = [characters + length_bounds(branch) for characters in ("IN_SINGLE", "IN_DOUBLE")]
        elif "\\\\" in branch.get("pattern", ""):
            self.is_exact = False
            return "STRING"
        else:
            # Without escapes, a string's text is its value. So a pattern that asks for a backslash cannot be met.
            insides = [self._text(branch, terminal(f"[^{quote}\\\\\\x00]*")) for quote in "'\""]
        if isinstance(self._notation, XmlTags):
            # The reader looks for the closing tag without regard to quotes.
            insides = [f"{inside} & {self._inside(self._notation.value_end, '<')}" for inside in insides]
        return self.add('"\'" ({}) "\'" | "\\"" ({}) "\\""'.format(*insides), is_terminal=True)

    def _items(self, branch: Schema) -> str:
        fewest, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        listed = [{"const": value} for value in branch["const"]] if "const" in branch else branch.get("prefixItems")
        if listed is None and isinstance(branch.get("items"), list):
            listed = branch["items"]
        if "const" in branch or (listed and fewest == most == len(listed)):
            return ' "," SPACE? '.join(map(self._value, listed or ()))
        items = branch.get("items", True)
        if listed or isinstance(items, list):
            self.is_exact, items = False, True
        if most == 0 or items is False:
            return ""
        item = self._value(items)
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f'("," SPACE? {item}){count}'
        return f"({item} {more}){'' if fewest else '?'}"


def _either(choices: Iterable[str]) -> str:
    if not (unique := sorted(set(choices))):
        raise UnreadableSchema
    return f"({' | '.join(unique)})"


def _is_narrowed(branch: Schema) -> bool:
    """Whether some value of its type does not fit."""
    return branch["type"] != "null" and len(branch) > 1


def _spellings(constant: object) -> str:
    return _either(map(lark_literal, (json.dumps(constant, ensure_ascii=False), repr(constant))))
