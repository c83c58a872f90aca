"""What the executor asks of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from octavo.models.builder import LayerBuilder
from octavo.ops.interface import AttentionSpec, Batch, StateSpec, Value


class Model(Protocol):
    def forward(self, batch: Batch) -> Value:
        """The final hidden states of `batch.output_rows`."""

    def head(self, hidden: Value) -> Value:
        """Their logits."""


@runtime_checkable
class Stage(Protocol):
    """A model whose layers can be divided among pipeline stages."""

    hidden_size: int
    # The numbers in a token's position.
    position_axes: int

    def transform(self, embedded: Value, batch: Batch) -> Value:
        """This stage's layers. All stages but the last give a row for every token."""


@runtime_checkable
class TextEncoder(Protocol):
    """A model with no cache, which reads each text whole."""

    def encode(self, batch: Batch, token_types: Value) -> Value:
        """The final hidden states of every token, or of `batch.output_rows` if its spec says so."""


@runtime_checkable
class ReadsSettings(Protocol):
    """A spec whose config is read by other code than a family's."""

    def read_settings(self, values: dict[str, Any]) -> object:
        """What that code would take from another config."""


class LayerCache(NamedTuple):
    """What one layer keeps of a sequence."""

    kv: AttentionSpec | None
    # In the order in which they are built.
    states: tuple[StateSpec, ...] = ()


class ModelSpec(Protocol):
    """What is known of a model before any weight is read."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """The layers that have a KV cache."""

    @property
    def layer_caches(self) -> Sequence[LayerCache]:
        """One for each layer that pipeline stages divide. Empty for a model with no cache."""

    def build(self, builder: LayerBuilder) -> Model | TextEncoder: ...
