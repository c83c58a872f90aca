"""Adds the adapter that came with a model to its matrices, as they are read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from octavo.checkpoints.adapted_model import explain_refusal
from octavo.checkpoints.adapter_config import MERGE
from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.conversion import Conversion
from octavo.checkpoints.part import ALL
from octavo.errors import CheckpointError
from octavo.lora.adapter import EMBEDDING, HEAD, LowRank
from octavo.models.adaptable import AdaptableModel
from octavo.models.decoder import DecoderSpec
from octavo.models.interface import ModelSpec
from octavo.models.vision.model import VisionModelSpec
from octavo.models.vocabulary import stored_vocabulary
from octavo.weights.forms import FloatWeight, Weight
from octavo.weights.rows import convert_rows


def merge_own_adapter(model: FoundModel, spec: ModelSpec, conversion: Conversion, *, has_head: bool) -> FoundModel:
    """Reads the adapter, and none of the model's weights."""
    if (files := model.adapter) is None:
        return model
    with _explaining(model):
        if not isinstance(spec, DecoderSpec | VisionModelSpec):
            raise CheckpointError(f"It adapts only the decoders that it runs itself. {MERGE}")
        if model.scheme is not None:
            raise CheckpointError(
                f"The base is quantised ({model.scheme}). Serve that with --enable-lora, and name the adapter in "
                "--lora-modules."
            )
        adaptable = AdaptableModel(spec, sys.maxsize)
        config, tensors = files.read_config(), files.read_tensors()
        adapter, has_copies = adaptable.fit(config, tensors), any(map(adaptable.copied_key, tensors))
        if adapter.changes_tower:
            raise CheckpointError(f"It trains the vision tower. For text alone, pass --language-model-only. {MERGE}")
        updates = adapter.updates

    decoder = spec.decoder if isinstance(spec, VisionModelSpec) else spec
    # PEFT changes each matrix of a tied pair by itself, so they become two.
    unties = has_head and decoder.ties_embedding and not updates.keys().isdisjoint((EMBEDDING, HEAD))
    extra_bytes = unties * decoder.vocabulary_size * decoder.hidden_size * conversion.stored_dtype.itemsize

    def open_checkpoint() -> Checkpoint:
        base, sources = model.open_checkpoint(), {}
        if has_copies:
            # They are read again, because they are too large to keep.
            with _explaining(model):
                adaptable.check_copies(files.read_tensors(), lambda: base)
        if unties:
            prefix, head = decoder.names.locate(base.has_matrix)
            stored = stored_vocabulary(base, decoder.names, tied=True)
            sources = {prefix + decoder.names.embedding: stored[EMBEDDING], head: stored[HEAD]}
        return cast(Checkpoint, _Merged(base, adaptable.key, updates, sources, conversion.asked_dtype))

    return replace(
        model,
        open_checkpoint=open_checkpoint,
        measure_weights=lambda unread: model.measure_weights(unread) + extra_bytes,
    )


@contextmanager
def _explaining(model: FoundModel) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(explain_refusal(model.source.name, error)) from None


@dataclass(frozen=True)
class _Merged:
    base: Checkpoint
    key: Callable[[str], str]
    updates: Mapping[str, LowRank]
    # For each module of a pair that is no longer tied, the one that is stored.
    sources: Mapping[str, str]
    dtype: torch.dtype | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def has_matrix(self, module: str) -> bool:
        return module in self.sources or self.base.has_matrix(module)

    def matrix(self, module: str, *shape: int, rows: slice = ALL, columns: slice = ALL, **layout: bool) -> Weight:
        (outputs, inputs), key = shape, self.key(module)
        weight = self.base.matrix(
            self.sources.get(module, module), outputs, inputs, rows=rows, columns=columns, **layout
        )
        if (update := self.updates.get(key)) is None:
            return weight
        assert isinstance(weight, FloatWeight)
        if key == EMBEDDING:
            update = LowRank(update.up.T, update.down.T)
        values, up, down = weight.values, torch.from_numpy(update.up[rows]), torch.from_numpy(update.down[:, columns])

        def merge(part: slice) -> list[torch.Tensor]:
            return [torch.addmm(values[part].float(), up[part], down).to(self.dtype or values.dtype)]

        # In float32, a matrix of the vocabulary may take gigabytes.
        (merged,) = convert_rows(*weight.shape, merge) if key in (EMBEDDING, HEAD) else merge(ALL)
        return FloatWeight(merged)
