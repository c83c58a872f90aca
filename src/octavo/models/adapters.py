"""The adapters that one rank holds, each cut as the rank's matrices are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from octavo.lora.adapter import EMBEDDING, HEAD, Adapter, LowRank
from octavo.models.embedding_updates import EmbeddingUpdates
from octavo.ops.interface import AdapterRows, Batch, Integers, Ops, Updates, Value

# Some rows or columns of a matrix: a range, or a list in any order.
Selection: TypeAlias = slice | Integers


def adapter_key(module: str) -> str:
    """Transformers renames LFM3's attention gate as it loads, so a base and its adapter may have either name."""
    return module.replace(".self_attn.gate_proj", ".self_attn.g_proj")


@dataclass(frozen=True)
class _Site:
    """Some rows and columns of a module's matrix, which has that shape."""

    key: str
    shape: tuple[int, int]
    rows: Selection
    columns: Selection
    updates: Updates


class AdapterBank:
    def __init__(self, ops: Ops, slot_count: int, max_rank: int, dtype: torch.dtype) -> None:
        self._max_rank = max_rank
        self._new_embedding = partial(EmbeddingUpdates, ops, slot_count, max_rank, dtype)
        self._tokens = ops.adapter_rows(slot_count, max_rank, dtype)
        self._output_rows = ops.adapter_rows(slot_count, max_rank, dtype)
        self._head_rows = ops.adapter_rows(slot_count, max_rank, dtype, in_graphs=False)
        self._sites: list[_Site] = []
        self._embedding: EmbeddingUpdates | None = None
        self._digests: dict[int, bytes] = {}
        self._slots_with_head: set[int] = set()
        # The step's, for each token and for each output row.
        self._token_slots: Integers | None = None
        self._output_slots: Integers | None = None

    def add_site(
        self, key: str, shape: tuple[int, int], rows: Selection, columns: Selection, *, sees_output_rows: bool
    ) -> Updates:
        """A shard of the inputs needs nothing more: the sum over the ranks adds up the updates too."""
        return self._add(self._output_rows if sees_output_rows else self._tokens, key, shape, rows, columns)

    def add_head(self, shape: tuple[int, int], rows: slice) -> Updates:
        return self._add(self._head_rows, HEAD, shape, rows, slice(None))

    def add_embedding(self, width: int, scale: float) -> None:
        self._embedding = self._new_embedding(width, scale)

    def select(self, loaded: Mapping[int, Adapter], slots: Integers | None, batch: Batch) -> None:
        """Comes before each step. `slots` has each token's slot, or -1."""
        for slot, adapter in loaded.items():
            if self._digests.get(slot) != adapter.digest:
                self._load(slot, adapter)
        self._token_slots, self._output_slots = slots, None if slots is None else slots[batch.output_rows]
        self._tokens.assign(self._token_slots)
        self._output_rows.assign(self._output_slots)

    def embedding_updates(self, token_ids: Integers) -> Value | None:
        """For the step's tokens. None if no adapter of theirs has any, and in a later stage."""
        return None if self._embedding is None else self._embedding.compute(token_ids, self._token_slots)

    def select_head_rows(self, rows: Integers | None) -> None:
        """Comes before each run of the output layer, which takes these of the step's output rows, or a draft head's."""
        slots = self._output_slots if self._slots_with_head else None
        self._head_rows.assign(None if slots is None or rows is None else slots[rows])

    def _add(
        self, source: AdapterRows, key: str, shape: tuple[int, int], rows: Selection, columns: Selection
    ) -> Updates:
        updates = source.updates(len(np.arange(shape[0])[rows]), len(np.arange(shape[1])[columns]))
        self._sites.append(_Site(key, shape, rows, columns, updates))
        return updates

    def _load(self, slot: int, adapter: Adapter) -> None:
        self._digests.pop(slot, None)
        self._require_sites(adapter)
        for rows in (self._tokens, self._output_rows, self._head_rows):
            rows.renew(slot)
        if self._embedding is not None:
            self._embedding.load(slot, adapter.updates.get(EMBEDDING))
        (self._slots_with_head.add if HEAD in adapter.updates else self._slots_with_head.discard)(slot)
        for site in self._sites:
            update = adapter.updates.get(site.key)
            site.updates.load(slot, None if update is None else self._cut(update, site))
        self._digests[slot] = adapter.digest

    def _require_sites(self, adapter: Adapter) -> None:
        """Other stages answer for the layers that this one lacks."""
        keys = {site.key for site in self._sites}
        layers = {key.partition(".")[0] for key in keys}
        for key in adapter.updates:
            if key not in keys and key.partition(".")[0] in layers:
                raise ValueError(f"The adapter updates {key!r}, which takes no adapters in this model.")

    def _cut(self, update: LowRank, site: _Site) -> LowRank:
        (outputs, inputs), rank = site.shape, len(update.down)
        if (update.up.shape, update.down.shape) != ((outputs, rank), (rank, inputs)):
            raise ValueError(f"The adapter's update of {site.key!r} does not fit a matrix of {outputs} by {inputs}.")
        if rank > self._max_rank:
            raise ValueError(f"The adapter has rank {rank} in {site.key!r}. Raise max_lora_rank from {self._max_rank}.")
        return LowRank(update.down[:, site.columns], update.up[site.rows])


@dataclass(frozen=True)
class AdaptedLayer:
    """The decoder layer that a builder is making."""

    bank: AdapterBank
    index: int
    # Of the layer, in the checkpoint.
    path: str
    sees_output_rows: bool

    def updates(self, module: str, shape: tuple[int, int], rows: Selection, columns: Selection) -> Updates:
        key = adapter_key(f"{self.index}{module.removeprefix(self.path)}")
        return self.bank.add_site(key, shape, rows, columns, sees_output_rows=self.sees_output_rows)
