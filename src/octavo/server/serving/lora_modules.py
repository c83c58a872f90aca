"""Reads --lora-modules: the adapters that a request's `model` can name from the start."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence

from octavo.errors import ConfigurationError
from octavo.lora.request import LoRARequest

_KEYS = ("name", "path", "base_model_name")


def read_lora_modules(words: Sequence[str] | None) -> dict[str, LoRARequest]:
    """Each word of --lora-modules is name=path, a JSON object, or a JSON list of those objects."""
    requests: dict[str, LoRARequest] = {}
    for word in words or ():
        for module in _read_word(word):
            name = module["name"]
            if name in requests:
                raise ConfigurationError(f"lora_modules has the name {name!r} twice. Give each adapter its own.")
            requests[name] = LoRARequest(name, len(requests) + 1, module["path"], module.get("base_model_name"))
    return requests


def _read_word(word: str) -> list[dict[str, str]]:
    if word.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(word)
        except ValueError as error:
            raise ConfigurationError(f"lora_modules has {reprlib.repr(word)}, which is not JSON: {error}") from None
    else:
        name, _, path = word.partition("=")
        value = {"name": name, "path": path}
    modules = value if isinstance(value, list) else [value]
    if not all(map(_is_module, modules)):
        raise ConfigurationError(
            f'lora_modules has {word!r:.200}. Write name=path, or {{"name": ..., "path": ...}}, '
            "whose only other key is base_model_name."
        )
    return modules


def _is_module(module: object) -> bool:
    if not isinstance(module, dict):
        return False
    given = {key: value for key, value in module.items() if value is not None}
    has_text = all(isinstance(value, str) and value for value in given.values())
    return has_text and {"name", "path"} <= given.keys() <= set(_KEYS)
