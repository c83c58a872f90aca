"""The models that a server has, by the names that requests use."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator

from octavo.errors import ConfigurationError
from octavo.server.errors import UnknownModelError
from octavo.server.serving.served_model import ServedModel


class ModelRegistry:
    """Routes look up a model here for each request, and keep none. Only the event loop uses it."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._models = list(models)
        owners = Counter(name for model in self for name in set(model.all_names()))
        for name, count in owners.items():
            if count > 1:
                raise ConfigurationError(f"Two models have the name {name!r}. Give each its own.")

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    @property
    def default(self) -> ServedModel:
        """It answers the requests that name no model."""
        return self._models[0]

    def names(self) -> list[str]:
        return [name for model in self for name in model.all_names()]

    def get(self, name: str) -> ServedModel | None:
        """The model that has this name, or that has an adapter with this name."""
        return next((model for model in self if name in model.names or name in model.adapters), None)

    def resolve(self, name: str | None) -> ServedModel:
        """The model for a request's `model` field. Raises `UnknownModelError`."""
        if not name:
            return self.default
        if (model := self.get(name)) is None:
            raise UnknownModelError(
                f"The model {reprlib.repr(name)} does not exist. This server has: {', '.join(self.names())}.", "model"
            )
        return model
