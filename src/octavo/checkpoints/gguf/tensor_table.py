"""Where each tensor lies in a model's files, by the name that llama.cpp gives it when it stands alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.layout import Config, Fusion, Layout


@dataclass(frozen=True)
class Location:
    stored_name: str
    # None if it is the whole of that tensor.
    fusion: Fusion | None = None
    part: int = 0

    def rows(self, count: int, config: Config) -> tuple[torch.Tensor, int]:
        """The stored rows of a part that has `count`, and how many the stored tensor must then have."""
        if self.fusion is None:
            return torch.arange(count), count
        shares, groups = self.fusion.shares(config), self.fusion.group_count(config)
        pieces = self.fusion.pieces or (1,) * len(shares)
        own = slice(sum(pieces[: self.part]), sum(pieces[: self.part + 1]))
        sizes = [max(1, count * share // (sum(shares[own]) * groups)) for share in shares]
        stored = torch.arange(groups * sum(sizes)).view(groups, -1)
        return torch.cat([piece.flatten() for piece in stored.split(sizes, dim=1)[own]]), stored.numel()


class TensorTable:
    def __init__(self, files: GgufFiles, layout: Layout) -> None:
        self.files, self._layout = files, layout
        self.locations = {name: Location(name) for name in files.tensors}
        fusions = {fusion.name: fusion for fusion in layout.fusions}
        # A stored tensor's name -> all that it may stand for.
        self._names = {name: [layout.usual_name(name)] for name in files.tensors}
        for stored_name, names in self._names.items():
            self.locations.setdefault(names[0], Location(stored_name))
            match names[0].split("."):
                case ["blk", layer, module, kind] if module in fusions:
                    for index, part in enumerate(fusions[module].parts):
                        names.append(f"blk.{layer}.{part}.{kind}")
                        self.locations.setdefault(names[-1], Location(stored_name, fusions[module], index))

    def original_names(self, stored_name: str, expert: int | None = None) -> list[str]:
        """Transformers' names for what a stored tensor may hold."""
        return [found for name in self._names[stored_name] if (found := self._layout.original_name(name, expert))]

    def has(self, ending: str) -> bool:
        """In any layer."""
        return self._first(ending) is not None

    def shape(self, ending: str) -> tuple[int, ...]:
        """As stored, in the first layer that has it."""
        location = self._first(ending)
        if location is None:
            raise self.files.fault(ending, "is missing")
        return self.files.tensors[location.stored_name].shape

    def _first(self, ending: str) -> Location | None:
        return next((place for name, place in self.locations.items() if f".{name}".endswith(f".{ending}")), None)
