"""Adds the adapter that came with a model to its matrices, as they are read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from octavo.checkpoints.adapted_model import explain_refusal
from octavo.checkpoints.adapter_config import MERGE
from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.conversion import Conversion
from octavo.checkpoints.part import ALL
from octavo.errors import CheckpointError
from octavo.lora.adapter import LowRank
from octavo.models.adaptable import AdaptableModel
from octavo.models.decoder import DecoderSpec
from octavo.models.interface import ModelSpec
from octavo.models.vision.model import VisionModelSpec
from octavo.weights.forms import FloatWeight, Weight


def merge_own_adapter(model: FoundModel, spec: ModelSpec, conversion: Conversion) -> FoundModel:
    """Reads the adapter, and none of the model's weights."""
    if model.adapter is None:
        return model
    try:
        if not isinstance(spec, DecoderSpec | VisionModelSpec):
            raise CheckpointError(f"It adapts only the decoders that it runs itself. {MERGE}")
        if model.scheme is not None:
            raise CheckpointError(
                f"The base is quantised ({model.scheme}). Serve that with --enable-lora, and name the adapter in "
                "--lora-modules."
            )
        adaptable = AdaptableModel(spec, sys.maxsize)
        adapter = adaptable.fit(model.adapter.read_config(), model.adapter.read_tensors())
        if adapter.changes_tower:
            raise CheckpointError(f"It trains the vision tower. For text alone, pass --language-model-only. {MERGE}")
        updates = adapter.updates
    except CheckpointError as error:
        raise CheckpointError(explain_refusal(model.source.name, error)) from None

    def open_checkpoint() -> Checkpoint:
        merged = _Merged(model.open_checkpoint(), lambda name: updates.get(adaptable.key(name)), conversion.asked_dtype)
        return cast(Checkpoint, merged)

    return replace(model, open_checkpoint=open_checkpoint)


class _Merged:
    def __init__(self, base: Checkpoint, update_of: Callable[[str], LowRank | None], dtype: torch.dtype | None) -> None:
        self._base = base
        self._update_of = update_of
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def matrix(self, module: str, *shape: int, rows: slice = ALL, columns: slice = ALL, **layout: bool) -> Weight:
        outputs, inputs = shape
        weight = self._base.matrix(module, outputs, inputs, rows=rows, columns=columns, **layout)
        if (update := self._update_of(module)) is None:
            return weight
        assert isinstance(weight, FloatWeight)
        up, down = torch.from_numpy(update.up[rows]), torch.from_numpy(update.down[:, columns])
        return FloatWeight(torch.addmm(weight.values.float(), up, down).to(self._dtype or weight.values.dtype))
