"""Checks a call's arguments against all of a schema. It runs a client's patterns, so only in a limited subprocess."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from octavo.sampling_params.closed_objects import References
from octavo.sampling_params.schemas import Schema, walk
from octavo.text.parsers.string_patterns import ATOM, FORMATS

_HEX = "[0-9a-fA-F]"
# Pydantic's formats, for a schema that has no pattern of its own.
PATTERN_FORMATS = {
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)},
    **{
        name: f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"
        for name, digit in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
}
# No grammar has these. Each function raises on a string that does not fit.
CHECKED_FORMATS: dict[str, Callable[[str], object]] = {
    "ipvanyaddress": ipaddress.ip_address,
    "ipvanynetwork": ipaddress.ip_network,
    "ipvanyinterface": ipaddress.ip_interface,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipv4interface": ipaddress.IPv4Interface,
    "ipv6interface": ipaddress.IPv6Interface,
    "json-string": json.loads,
}
_PATTERN_SECONDS = 2
_LONGEST_MESSAGE = 300
# Where JavaScript's patterns differ from Python's.
_RESPELT = {"$": r"\Z", r"\z": r"\Z", "[^]": r"[\s\S]"}


def start_validation() -> Callable[[list[tuple[Schema, str]]], list[str]]:
    """For each schema and JSON text, the job gives the reason why they may not be taken to fit, or nothing."""
    return lambda calls: [_find_misfit(schema, arguments)[:_LONGEST_MESSAGE] for schema, arguments in calls]


def find_schema_fault(schema: Schema) -> str:
    """Why values could not be checked against it, if so."""
    references = References(schema)
    for node in walk(schema):
        if "$ref" in node and references.follow(node) is None:
            return f"Its $ref {node['$ref']!r:.100} names nothing within it, and Octavo fetches no schema."
        try:
            _compiled(node.get("pattern", ""))
        except Exception as error:  # The libraries of patterns raise several types.
            return f"Its pattern {node['pattern']!r:.100} cannot be read: {error}."
    return ""


def is_well_formed(schema: Schema) -> bool:
    draft = _draft(schema)
    return bool(draft(draft.META_SCHEMA).is_valid(schema))


def _draft(schema: Schema) -> Any:
    from jsonschema import Draft201909Validator, Draft202012Validator, validators

    has_old_tuples = any(isinstance(node.get("items"), list) for node in walk(schema))
    return validators.validator_for(schema, Draft201909Validator if has_old_tuples else Draft202012Validator)


def _find_misfit(schema: Schema, arguments: str) -> str:
    from jsonschema.exceptions import best_match

    try:
        error = best_match(_validator(schema).iter_errors(json.loads(arguments)))
    except Exception as failure:  # A schema is a client's program, and may fail in any way.
        return f"could not be checked against its schema ({type(failure).__name__}: {failure})"
    return "" if error is None else f"do not fit `{error.validator}` of its schema at {error.json_path}"


def _validator(schema: Schema) -> Any:
    from jsonschema import Draft7Validator, ValidationError, validators
    from referencing import Registry

    def keyword(kind: str, fits: Callable[[Any, Any], object]) -> Callable[..., Iterator[ValidationError]]:
        def check(validator: Any, demand: Any, value: Any, _: Schema) -> Iterator[ValidationError]:
            if validator.is_type(value, kind) and not fits(demand, value):
                yield ValidationError("")

        return check

    draft = _draft(schema)
    for node in walk(schema):
        # It would bring back the library's own keywords.
        node.pop("$schema", None)
        if isinstance(name := node.get("format"), str) and name in PATTERN_FORMATS:
            node.setdefault("pattern", PATTERN_FORMATS[name])
        # The two may disagree, and then the grammar has followed the pattern.
        if "pattern" in node and node.get("format") in ("time", "date-time"):
            del node["format"]
        if node.get("nullable") is True and isinstance(node.get("type"), str):
            node["type"] = [node["type"], "null"]
    own = {
        "pattern": keyword("string", lambda pattern, text: _compiled(pattern).search(text, timeout=_PATTERN_SECONDS)),
        "format": keyword("string", _has_format),
        # In binary, 0.07 is no multiple of 0.01.
        "multipleOf": keyword("number", lambda step, number: not Fraction(str(number)) % Fraction(str(step))),
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    }
    # The default registry would fetch a reference that is a URL.
    return validators.extend(draft, own)(schema, registry=Registry())


def _compiled(pattern: str) -> Any:
    import regex

    respelt = "".join(_RESPELT.get(atom, atom) for atom in ATOM.findall(pattern))
    # In a schema, \d and \w are ASCII. The flag would narrow Unicode's properties too.
    return regex.compile(respelt, 0 if r"\p{" in pattern.lower() else regex.ASCII)


def _has_format(name: str, text: str) -> bool:
    try:
        if name in CHECKED_FORMATS:
            CHECKED_FORMATS[name](text)
    except ValueError:
        return False
    return name not in FORMATS or bool(re.fullmatch(FORMATS[name], text))
