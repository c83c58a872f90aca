"""Turns a value that is written as JSON or as a Python literal into JSON. Nothing is run."""

from __future__ import annotations

import ast
import json
import re
from typing import NoReturn

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_STRING = re.compile(r"""(?s)('''|\"\"\"|'|")(?:\\.|(?!\1)[^\\])*\1?""")
_ESCAPE = re.compile(r"(?s)\\.|[\n\r]")
# Python warns of an unknown escape, and refuses a line break.
_KNOWN_ESCAPES = "\n\\'\"abfnrtvxuUN01234567"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(source: str) -> str | None:
    """JSON is returned as it is, so a number keeps its spelling. None, if `source` is no literal that JSON can hold."""
    try:
        try:
            # JSON is tried first, since Python reads a few of its escapes otherwise.
            _dumped(json.loads(source, parse_constant=_refuse))
        except json.JSONDecodeError:
            tree = ast.parse(_STRING.sub(_with_escapes, source), mode="eval")
            return _dumped(ast.literal_eval(_JsonConstants().visit(tree)))
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
    return source


def _dumped(value: object) -> str:
    # Encoding refuses half of a surrogate pair, which no response could carry.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _with_escapes(string: re.Match[str]) -> str:
    def escaped(match: re.Match[str]) -> str:
        if len(match[0]) == 1:
            return repr(match[0])[1:-1]
        return match[0] if match[0][1] in _KNOWN_ESCAPES else "\\" + match[0]

    return _ESCAPE.sub(escaped, string[0])


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
