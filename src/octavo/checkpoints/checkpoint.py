"""What the rest of Octavo sees of a model's files, whatever their format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from octavo.checkpoints.part import ALL
from octavo.config.settings import ModelSource
from octavo.weights.forms import Weight

if TYPE_CHECKING:
    from octavo.checkpoints.adapter_files import AdapterFiles
    from octavo.checkpoints.sentence_files import SentenceFiles


class Checkpoint(Protocol):
    """Weights by their Transformers names. A matrix may stay in its file until it is used, and fail only then."""

    @property
    def stored_bytes(self) -> int: ...

    def has_matrix(self, module: str) -> bool: ...

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        transposed: bool = False,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Weight:
        """Those rows and columns of a matrix of [outputs, inputs], at any offset. The rest is not converted.

        With `transposed`, Transformers stores the module's floats as [inputs, outputs].
        """

    def has_tensor(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """A small tensor of floats, such as a norm's weight or a bias."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """The scales of an 8-bit cache's keys and values for that module; 1 where there are none."""

    def ignore(self, prefix: str) -> None:
        """Tensors whose names start with this may stay unread."""

    def finish(self) -> None:
        """Refuse a checkpoint that holds more than the model has read."""


@dataclass(frozen=True)
class StoredPart:
    """Tensors that a model can run without."""

    stored_bytes: int
    open_checkpoint: Callable[[], Checkpoint]


@dataclass(frozen=True)
class FoundModel:
    """A model whose format is known to be readable."""

    source: ModelSource
    # How its matrices are quantised, for the log, such as "awq 4-bit". None if they are floats.
    scheme: str | None
    # The values of `--quantization` that name this scheme.
    scheme_names: frozenset[str]
    # Downloads the weights if they are not there yet.
    open_checkpoint: Callable[[], Checkpoint]
    # The checkpoint's `stored_bytes`, from its headers alone, less any tensors with the given prefixes.
    measure_weights: Callable[[tuple[str, ...]], int]
    # None for a format that has no such files.
    sentence_files: SentenceFiles | None = None
    # `source.config` before `hf_overrides`.
    stored_config: dict[str, Any] = field(default_factory=dict)
    # One that came with the model, and that the checkpoint's weights do not hold yet.
    adapter: AdapterFiles | None = None
    # A GGUF file's layer that drafts tokens, which `open_checkpoint` and `measure_weights` leave out.
    draft_layer: StoredPart | None = None
