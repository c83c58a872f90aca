"""The models that a server offers, by the names that requests use. A name is only ever compared."""

from __future__ import annotations

import asyncio
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from octavo.checkpoints.discovery import without_host
from octavo.errors import ConfigurationError
from octavo.server.errors import UnknownModelError
from octavo.server.models.entry import ModelEntry
from octavo.server.models.manager import ModelManager

_LONGEST_NAME = 4096


@dataclass(frozen=True)
class FoundModels:
    """Those on the machine."""

    entries: list[ModelEntry] = field(default_factory=list)
    # For each name that is not offered, why not. Clients read this, so it holds no path.
    obstacles: Mapping[str, str] = field(default_factory=dict)


class ModelRegistry:
    """Routes look up a model here for each request, and keep none. Only the event loop uses it."""

    def __init__(
        self,
        named: Iterable[ModelEntry],
        manager: ModelManager | None = None,
        find: Callable[[], FoundModels] | None = None,
        *,
        has_default: bool = True,
    ) -> None:
        """`find` looks for the other models on the machine, and gives the same entry while one is unchanged."""
        self._named = list(named)
        owners = Counter(name for entry in self._named for name in set(entry.listed_names()))
        for name, count in owners.items():
            if count > 1:
                raise ConfigurationError(f"Two models have the name {name!r}. Give each its own.")
        # It answers the requests that name no model.
        self.default = self._named[0] if has_default else None
        self.manager = manager or ModelManager()
        self._find = find
        self._found = FoundModels() if find is None else find()
        self._searching = asyncio.Lock()
        self._searched_at = 0.0

    def __iter__(self) -> Iterator[ModelEntry]:
        return iter([*self._named, *self._found.entries])

    def loaded(self) -> list[ModelEntry]:
        return [*(entry for entry in self._named if entry.load is None), *self.manager.loaded()]

    def get(self, name: str) -> ModelEntry | None:
        """The model that has this name, or that has an adapter with this name."""
        for entry in self:
            if name in entry.names or name in entry.adapters or name in entry.unlisted_names:
                return entry
        key = plain_name(name)
        return next((entry for entry in self if key in map(plain_name, (*entry.names, *entry.unlisted_names))), None)

    def require(self, name: str | None) -> ModelEntry:
        """The model for a request's `model` field. Raises `UnknownModelError`."""
        if (entry := self.get(name) if name else self.default) is not None:
            return entry
        if not name:
            problem = "The request names no model."
        elif obstacle := next(
            (why for own, why in self._found.obstacles.items() if plain_name(own) == plain_name(name)), None
        ):
            problem = f"The model {name[:200]!r} is not offered. {obstacle}"
        else:
            problem = f"The model {reprlib.repr(name)} does not exist."
        names = ", ".join(name for entry in self for name in entry.listed_names())
        offer = f"This server has: {names}." if names else "This server has none. Download one with `octavo pull`."
        raise UnknownModelError(f"{problem} {offer}", "model")

    async def resolve(self, name: str | None) -> ModelEntry:
        """Like `require`, but looks at the machine again for an unknown name, and before a found model would load."""
        entry = self.get(name) if name else None
        if name and (entry is None or (entry.status == "unloaded" and entry not in self._named)):
            await self.refresh()
        return self.require(name)

    async def refresh(self) -> None:
        """Callers that arrive during one search share the next."""
        if self._find is not None:
            await asyncio.shield(self._search(self._find, time.monotonic()))

    async def _search(self, find: Callable[[], FoundModels], asked_at: float) -> None:
        async with self._searching:
            if self._searched_at > asked_at:
                return
            self._searched_at = time.monotonic()
            found = await asyncio.to_thread(find)
            for entry in self._found.entries:
                entry.is_withdrawn = entry not in found.entries
            self._found = found
            self.manager.update()


def plain_name(name: str) -> str:
    """Ollama's clients add a host and the tag `latest`, and take no care of case."""
    return without_host(name[:_LONGEST_NAME]).lower().removesuffix(":latest")
