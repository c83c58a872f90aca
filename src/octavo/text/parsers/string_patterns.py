"""Writes what a schema demands of a string as a terminal in llguidance's Lark, for strings that are not JSON."""

from __future__ import annotations

import re

from llguidance import regex_to_lark

from octavo.sampling_params.schemas import Schema

_DAY = r"((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_DATE = "[0-9]{4}-" + _DAY
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
# Eight groups, or fewer on the two sides of a double colon.
_IPV6 = f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,6}})?::|" + "|".join(
    f"{':'.join([_GROUP] * before)}::{_GROUP}(:{_GROUP}){{0,{6 - before}}}" for before in range(7)
)
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# The formats that llguidance enforces in JSON.
FORMATS = {
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "ipv6": _IPV6,
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})*",
}
# An escape, a class of characters, or one character.
ATOM = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*\]?|.")
ANY_TEXT = "(?s:.*)"


def terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def escaped(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def length_bounds(schema: Schema) -> str:
    longest = int(schema["maxLength"]) if "maxLength" in schema else ""
    return f"{{{int(schema.get('minLength', 0))},{longest}}}"


def string_conditions(schema: Schema) -> list[str | None]:
    """Terminals that the string must all match. None stands for a demand that cannot be written as one."""
    patterns = []
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{length_bounds(schema)})")
    others = [_whole_match(schema["pattern"])] if "pattern" in schema else []
    others += [FORMATS.get(schema["format"])] if "format" in schema else []
    return [pattern and terminal(pattern) for pattern in (*patterns, *others)]


def without_look_arounds(pattern: str) -> str:
    """A pattern that matches all that this one does, and more."""
    kept, depth = [], 0
    for atom in ATOM.finditer(pattern):
        if depth or pattern.startswith(("(?=", "(?!", "(?<=", "(?<!"), atom.start()):
            depth += (atom[0] == "(") - (atom[0] == ")")
        elif atom[0] not in (r"\b", r"\B"):
            kept.append("$" if atom[0] == r"\Z" else atom[0])
    return "".join(kept)


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere unless it has anchors, and a terminal has none."""
    choices: list[list[str]] = [[]]
    depth = 0
    for atom in ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            choices.append([])
        else:
            choices[-1].append(atom)
    written = []
    for atoms in choices:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        inner = atoms[starts : len(atoms) - ends]
        if "^" in inner or "$" in inner:
            return None
        written.append(f"{'' if starts else ANY_TEXT}({''.join(inner)}){'' if ends else ANY_TEXT}")
    return "|".join(written)
