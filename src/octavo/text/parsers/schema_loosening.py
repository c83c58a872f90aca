"""Rewrites a tool's schema into one that llguidance compiles, and that admits every value that the first does.

It compiles a client's patterns, so it runs in a limited subprocess.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from llguidance import LLMatcher

from octavo.sampling.grammar_trial import summary
from octavo.sampling_params.closed_objects import References
from octavo.sampling_params.schemas import BOUNDS, DEMANDS, Schema, walk
from octavo.text.parsers.schema_validation import CHECKED_FORMATS, PATTERN_FORMATS, find_schema_fault, is_well_formed
from octavo.text.parsers.string_patterns import FORMATS, without_look_arounds
from octavo.text.parsers.tool_schemas import arguments_schema

_UNSUPPORTED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
    "$dynamicRef",
)
# Without these, an object would be closed to keys that they allow.
_ADD_KEYS = ("then", "else", "dependencies", "dependentSchemas", "patternProperties", "unevaluatedProperties")
_COUNTS = ("minProperties", "maxProperties")
_COSTLY = ("pattern", "patternProperties", "multipleOf", "minLength", "maxLength", "minItems", "maxItems", *_COUNTS)
# zod's way to write that there is no value.
_NEVER: Schema = {"not": {}}


def start_loosening() -> Callable[[list[Schema]], list[tuple[Schema, bool, str]]]:
    """For each schema, the job gives the new one, whether that demands as much, and any fault of the schema itself."""
    return lambda schemas: list(map(_loosen, schemas))


def _loosen(original: Schema) -> tuple[Schema, bool, str]:
    schema: Schema = json.loads(json.dumps(original))
    references = References(schema)
    for node in walk(schema):
        _restate(node, references)
    # A list, since every node must be visited.
    is_exact = not any([_loosen_node(node, references) for node in walk(schema)])  # noqa: C419
    problem = _problem(arguments_schema(schema))
    if is_exact and not problem:
        return schema, True, ""
    fault = find_schema_fault(original)
    for dropped in ((), _COSTLY):
        for node in walk(schema):
            _drop(node, *dropped)
            # Looser branches may overlap, and llguidance takes only those that it can tell apart.
            if "oneOf" in node and "anyOf" not in node:
                node["anyOf"] = node.pop("oneOf")
            node.pop("oneOf", None)
        if not (problem := _problem(arguments_schema(schema))):
            return schema, False, fault
        if problem.startswith("Unsatisfiable"):
            fault = fault or problem
    return {"type": "object"}, False, fault or ("" if is_well_formed(original) else problem)


def _restate(node: Schema, references: References) -> None:
    """Changes that keep the meaning."""
    if isinstance(name := node.get("format"), str) and name not in FORMATS and name not in CHECKED_FORMATS:
        # JSON Schema makes any other format an annotation.
        del node["format"]
        if name in PATTERN_FORMATS:
            node.setdefault("pattern", PATTERN_FORMATS[name])
    # Some releases of zod call a time with no zone `time`, which must have one. Their pattern is what they check.
    if "pattern" in node and "format" in node:
        string = {"type": "string", "pattern": node["pattern"]}
        if not _problem(string) and _problem(string | {"format": node["format"]}).startswith("Unsatisfiable"):
            del node["format"]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(names := node.get("propertyNames"), dict):
        _restate_names(node, names, references)
    if isinstance(properties := node.get("properties"), dict):
        properties.update({name: False for name, entry in properties.items() if entry == _NEVER})
    if isinstance(branches := node.get("anyOf"), list):
        node["anyOf"] = [False if entry == _NEVER else entry for entry in branches]


def _restate_names(node: Schema, names: Schema, references: References) -> None:
    """A record's keys: any string, those of a list, or those that match a pattern."""
    if DEMANDS.intersection(names) == {"$ref"}:
        names = references.follow(names) or names
    demands = {key for key in DEMANDS.intersection(names) if (key, names[key]) != ("type", "string")}
    listed = [names["const"]] if demands == {"const"} else names["enum"] if demands == {"enum"} else None
    is_record, values = (
        node.keys().isdisjoint(("properties", "patternProperties")),
        node.get("additionalProperties", {}),
    )
    if is_record and isinstance(listed, list):
        node.update(properties={name: values for name in listed if isinstance(name, str)}, additionalProperties=False)
    elif is_record and demands == {"pattern"} and not _problem({"type": "string", "pattern": names["pattern"]}):
        node.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif demands:
        return
    del node["propertyNames"]


def _loosen_node(node: Schema, references: References) -> bool:
    """Says whether it now demands less."""

    def fails(kind: str, *keywords: str) -> bool:
        own = {keyword: node[keyword] for keyword in keywords if keyword in node}
        return bool(own and _problem({"type": kind, **own}))

    before = dict(node)
    _drop(node, *_UNSUPPORTED)
    if "$ref" in node and references.follow(node) is None:
        _drop(node, "$ref")
    if isinstance(node.get("pattern"), str) and fails("string", "pattern"):
        node["pattern"] = without_look_arounds(node["pattern"])
    for keyword in ("pattern", "format"):
        if fails("string", keyword):
            _drop(node, keyword)
    if fails("integer" if node.get("type") == "integer" else "number", *BOUNDS):
        _drop(node, *(key for key in BOUNDS if fails("number", key) or fails("integer", key)))
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and _problem({"patternProperties": dict.fromkeys(patterns, True)}):
        _drop(node, "patternProperties")
    if not node.keys().isdisjoint(_COUNTS) and isinstance(properties := node.get("properties", {}), dict):
        outline = {key: node[key] for key in (*_COUNTS, "required") if key in node}
        if _problem({**outline, "properties": dict.fromkeys(properties, True)}):
            _drop(node, *_COUNTS)
    return node != before


def _drop(node: Schema, *keywords: str) -> None:
    for keyword in keywords:
        value = node.pop(keyword, False)
        if keyword == "patternProperties" and value:
            node["additionalProperties"] = True
        elif keyword in _ADD_KEYS and value:
            node.setdefault("additionalProperties", True)


def _problem(schema: Schema) -> str:
    source = json.dumps({"grammars": [{"json_schema": schema}]})
    return summary(" ".join(LLMatcher.validate_grammar_with_warnings(source)[1]))
