"""Limits an object to the keys that its schema lists. Left open, a model invents keys until its tokens run out."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import unquote

from octavo.sampling_params.schemas import DEFINITIONS, Schema, subschemas, walk

_ADDS_PROPERTIES = {"additionalProperties", "unevaluatedProperties", "patternProperties", "minProperties"}
_DESCRIBES_CONTENTS = _ADDS_PROPERTIES | {"properties", "required", "items", "prefixItems"}
_DESCRIBES_WHOLE = {"$ref", "anyOf", "oneOf", "enum", "const"}
_SCALARS = ("string", "number", "integer", "boolean", "null")


def closed(schema: Schema) -> Schema:
    """A copy in which an object with `properties` has no others, unless its schema speaks of others.

    Where several schemas describe one value, each would forbid the others' keys, so all within them stays open.
    """
    root: Schema = json.loads(json.dumps(schema))
    references = References(root)
    # By identity: whether it describes a value together with another schema.
    visited: dict[int, tuple[Schema, bool]] = {}
    pending = [(root, False)]
    while pending:
        node, is_joint = pending.pop()
        if id(node) in visited and visited[id(node)][1] >= is_joint:
            continue
        is_joint = is_joint or _joins_schemas(node, references)
        visited[id(node)] = node, is_joint
        pending += ((entry, is_joint) for keyword, entry in subschemas(node) if keyword not in DEFINITIONS)
        if "$ref" in node:
            if (target := references.follow(node)) is not None:
                pending.append((target, is_joint))
            elif is_joint:
                # It might be any of the definitions.
                return root
    for node, is_joint in visited.values():
        # Within a schema, people write an empty `properties` for a free-form object.
        if not is_joint and _lists_every_key(node) and (node["properties"] or node is root):
            node.setdefault("type", "object")
            node["additionalProperties"] = False
    return root


def _lists_every_key(node: Schema) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or _ADDS_PROPERTIES.intersection(node):
        return False
    return all(str(name) in properties for name in required)


def _joins_schemas(node: Schema, references: References) -> bool:
    if "allOf" in node or {"properties", "patternProperties"} <= node.keys():
        return True
    if len(_DESCRIBES_WHOLE.intersection(node)) + bool(_DESCRIBES_CONTENTS.intersection(node)) > 1:
        return True
    # Closing could part branches that overlap, and a value that fits two of them is no answer.
    branches = [references.follow(entry) or entry for keyword, entry in subschemas(node) if keyword == "oneOf"]
    return not _are_apart([branch for branch in branches if branch.get("type") not in _SCALARS])


def _are_apart(branches: list[Schema]) -> bool:
    """Whether a required property has other values in each, as in a tagged union."""
    if len(branches) < 2:
        return True
    tags = [_tags(branch) for branch in branches]
    for name in set(tags[0]).intersection(*tags):
        values = [repr(value) for branch in tags for value in branch[name]]
        if len(set(values)) == len(values):
            return True
    return False


def _tags(branch: Schema) -> dict[str, list[Any]]:
    """The values of each required property that lists its values."""
    properties, required = branch.get("properties"), branch.get("required")
    if not isinstance(properties, dict) or not isinstance(required, list):
        return {}
    entries = {name: properties[name] for name in map(str, required) if isinstance(properties.get(name), dict)}
    listed = {name: [entry["const"]] if "const" in entry else entry.get("enum") for name, entry in entries.items()}
    return {name: values for name, values in listed.items() if isinstance(values, list)}


class References:
    """The parts of a schema that a `$ref` within it can name."""

    def __init__(self, root: Schema) -> None:
        self._named = {"": root}
        for node in walk(root):
            if "$id" in node:
                self._named.setdefault(str(node["$id"]).rstrip("#"), node)
            if "$anchor" in node:
                self._named[f"#{node['$anchor']}"] = node

    def follow(self, node: Schema) -> Schema | None:
        """What its `$ref` names, if it has one that can be found."""
        if "$ref" not in node:
            return None
        document, _, fragment = str(node["$ref"]).partition("#")
        if fragment[:1] not in ("", "/"):
            return self._named.get(f"#{fragment}")
        target: Any = self._named.get(document)
        for step in unquote(fragment).split("/")[1:]:
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                return None
        return target if isinstance(target, dict) else None
