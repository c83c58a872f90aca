"""What the decoder asks of a mixer, which is the part of a block that passes information between tokens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.ops.interface import AttentionSpec, Batch, StateSpec, Value


class ForwardContext:
    """The batch of one forward pass, and the values that its mixers have in common."""

    def __init__(self, batch: Batch, output_positions: Value | None = None) -> None:
        """With `output_positions`, the tables have only the batch's output rows."""
        self.batch = batch
        self.has_every_row = output_positions is None
        self.positions = batch.positions if output_positions is None else output_positions
        self._values: dict[Hashable, Value] = {}

    def compute_once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


class Mixer(Protocol):
    def mix(self, x: Value, context: ForwardContext) -> Value:
        """[tokens, hidden] -> a row for each token. This is the only part of a block that may use a cache."""

    def project(self, mixed: Value) -> Value:
        """Rows from `mix` -> [rows, hidden], each row by itself. It may be given only the output rows."""


@dataclass(frozen=True)
class BuildContext:
    """What a mixer is built from."""

    builder: LayerBuilder
    # For the layers of `Mixer.project`, whose adapters may see only the output rows.
    output_builder: LayerBuilder
    # The block's path in the checkpoint, such as "model.layers.3".
    path: str
    hidden_size: int
    norm: NormSpec
    # The mixers of the earlier blocks in this pipeline stage, by layer index.
    earlier: Mapping[int, Mixer]


class MixerSpec(Protocol):
    """What is known of a mixer before any weight is read."""

    @property
    def kv_cache(self) -> AttentionSpec | None:
        """The heads whose keys and values it writes to a cache. None if it writes none."""

    @property
    def kv_source_layer(self) -> int | None:
        """The earlier layer whose KV cache is all that it knows of other tokens. It can then mix any rows alone."""

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """The recurrent states that it keeps, in the order in which it builds them."""

    @property
    def context_length(self) -> int | None:
        """The longest sequence that it is meant for. None if it has no limit."""

    @property
    def position_axes(self) -> int:
        """The numbers that it reads in a token's position."""

    def adaptable_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each matrix that a LoRA adapter may change, by its name in the block."""

    def build(self, context: BuildContext) -> Mixer: ...


class RecurrentSpec:
    """The part of a `MixerSpec` that is the same for every mixer which keeps only states."""

    kv_cache = kv_source_layer = context_length = None
    position_axes = 1
