"""A Transformers module as a `Model`. It computes with tensors, so its ops must be eager."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import CONFIG_MAPPING

from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.models.builder import LayerBuilder
from octavo.models.fallback.architecture import Architecture, ObstacleError, find_architecture
from octavo.models.fallback.attention import AttentionCall, connect
from octavo.models.fallback.loading import Loader
from octavo.models.fallback.probe import Findings, probe
from octavo.models.fallback.stages import Stages
from octavo.models.fallback.stored_names import StoredNames, find_stored_names
from octavo.models.interface import LayerCache
from octavo.models.own_code import DROP_TRUST, GENERATOR_CLASSES, own_classes
from octavo.ops.interface import AttentionSpec, Batch, PagedAttention, Value


@dataclass(frozen=True)
class FallbackSpec:
    architecture: Architecture
    context_length: int
    findings: Findings
    stored_names: Mapping[str, StoredNames]

    @property
    def vocabulary_size(self) -> int:
        return self.findings.vocabulary_size

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        return [spec for _, spec in self.findings.attention]

    @property
    def layer_caches(self) -> Sequence[LayerCache]:
        return [LayerCache(spec) for spec in self.attention]

    def read_settings(self, values: dict[str, Any]) -> object:
        return self.architecture.read_settings(values)

    def build(self, builder: LayerBuilder) -> FallbackModel:
        return FallbackModel(builder, self)


def describe_fallback(source: ModelSource, trust_remote_code: bool) -> FallbackSpec:
    try:
        architecture = find_architecture(source, trust_remote_code)
        module, context_length = architecture.create(), architecture.context_length
        stored_names = find_stored_names(module)
        return FallbackSpec(architecture, context_length, probe(module, context_length), stored_names)
    except Exception as error:  # The model's code may raise anything.
        reason = " ".join(str(error).split()).rstrip(".")
        if not isinstance(error, ObstacleError):
            reason = f"a trial run of its module failed ({type(error).__name__}: {reason})"
        model_type = source.config.get("model_type")
        message = f"Octavo cannot run this {model_type!r} model through Transformers: {reason}."
        if trust_remote_code and (classes := own_classes(source.config, GENERATOR_CLASSES)):
            message += f" That is its own code in auto_map ({classes})."
            message += f" {DROP_TRUST}" if str(model_type) in CONFIG_MAPPING else ""
        raise CheckpointError(message) from error


class FallbackModel:
    def __init__(self, builder: LayerBuilder, spec: FallbackSpec) -> None:
        module = spec.architecture.create()
        Loader(builder, module, spec.stored_names).load(spec.findings.packable)
        connect(module, self._attend)
        self._ops = ops = builder.ops
        self._stages = Stages(module)
        self._layers = [(builder.attention(name, layer), layer.head_size) for name, layer in spec.findings.attention]
        # The module rotates its queries and keys by itself.
        self._no_angles = ops.rotary_angles(torch.empty(0), 1.0)
        # What the calls of attention that are still to come in this step need.
        self._pending: Iterator[tuple[PagedAttention, int, Value, Batch]] = iter(())

    def forward(self, batch: Batch) -> Value:
        angles = self._no_angles(batch.positions)
        self._pending = ((layer, head_size, angles, batch) for layer, head_size in self._layers)
        hidden = self._stages.body(self._ops.to_indices(batch.token_ids), self._ops.to_indices(batch.positions))
        if next(self._pending, None) is not None:
            raise RuntimeError("The Transformers module skipped a layer of attention, as it did not when probed.")
        return self._ops.select_rows(self._ops.from_tensor(hidden), batch.output_rows)

    def head(self, hidden: Value) -> Value:
        return self._ops.from_tensor(self._stages.head(self._ops.to_tensor(hidden)))

    def _attend(self, call: AttentionCall) -> Tensor:
        layer, size, angles, batch = next(self._pending)
        # Zeros make keys and values of one size, and change no score.
        heads = [functional.pad(part, (0, size - part.shape[2])) for part in (call.queries, call.keys, call.values)]
        attended = self._ops.to_tensor(layer(self._ops.from_tensor(torch.cat(heads, 1).flatten(1)), angles, batch))
        return attended.view(len(attended), -1, size)[..., : call.values.shape[2]]
