"""Reads a caller's objects and texts into JSON's own types."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from octavo.errors import InvalidRequestError


def plain_data(value: object, field: str) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's objects."""
    try:
        return json.loads(json.dumps(value, default=_as_mapping))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"`{field}` must be JSON data: {error}", field) from error


def parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _as_mapping(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        # Such as a reply of the `openai` client, put back into the conversation.
        return value.model_dump()
    raise TypeError(f"it holds a {type(value).__name__}.")
