"""Typed access to config.json, in the layouts of Transformers 4 and 5."""

from __future__ import annotations

from typing import Any, TypeVar

from octavo.errors import CheckpointError
from octavo.ops.interface import Activation

T = TypeVar("T")

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


class ConfigReader:
    """A value that is missing or null takes the default, which must be Transformers' own for the family."""

    def __init__(self, values: dict[str, Any], max_model_len: int | None = None) -> None:
        self.values = values
        # What the user asked for, if anything.
        self.max_model_len = max_model_len

    def with_defaults(self, **defaults: Any) -> ConfigReader:
        """The defaults apply to missing keys, and not to null ones."""
        return ConfigReader({**defaults, **self.values}, self.max_model_len)

    def with_values(self, **values: Any) -> ConfigReader:
        return ConfigReader({**self.values, **values}, self.max_model_len)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 1 or value % 1:
            raise self.fault(key, "a positive integer")
        return int(value)

    def count(self, key: str, default: int | None = None) -> int:
        """A size that may be 0."""
        return 0 if self._get(key, default) == 0 else self.size(key, default)

    def integers(self, key: str, default: list[int]) -> list[int]:
        value = self._get(key, default)
        if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
            raise self.fault(key, "a list of integers")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise self.fault(key, "a number that is not negative")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) == 0:
            raise self.fault(key, "above 0")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.fault(key, "true or false")
        return bool(value)

    def require(self, key: str, value: bool, reason: str) -> None:
        """For a flag of which only the default can run."""
        if self.flag(key, value) != value:
            raise self.fault(key, f"{str(value).lower()} {reason}")

    def choice(self, key: str, default: str | None, choices: dict[str, T]) -> T:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.fault(key, f"one of {', '.join(choices)}")
        return choices[value]

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, default, _ACTIVATIONS)

    def section(self, key: str) -> ConfigReader:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.fault(key, "an object")
        return ConfigReader(value, self.max_model_len)

    def fault(self, key: str, expected: str) -> CheckpointError:
        found = repr(self.values[key]) if key in self else "missing"
        return CheckpointError(f"In the model's config, {key} must be {expected}, but is {found}.")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if key in self else default
