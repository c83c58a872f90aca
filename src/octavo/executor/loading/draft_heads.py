"""Finds a model's own draft head in its files' headers, and says where it cannot run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from octavo.checkpoints.checkpoint import FoundModel, StoredPart
from octavo.config.arguments import EngineArgs
from octavo.models.decoder import DecoderSpec
from octavo.models.draft_head import DraftHeadSpec, describe_draft_head
from octavo.models.interface import ModelSpec
from octavo.models.names import DraftHeadNames
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.choice import Choice
from octavo.ops.interface import AttentionSpec, CacheSpec


@dataclass(frozen=True)
class FoundDraftHead:
    spec: DraftHeadSpec
    stored: StoredPart

    def measure_block(self, measure_layer: Callable[[AttentionSpec, CacheSpec], int], cache: CacheSpec) -> int:
        """Its keys and values, and the model's last hidden state, from which a prefix hit goes on."""
        return measure_layer(self.spec.attention, cache) + 4 * self.spec.decoder.hidden_size


def find_draft_head(model: FoundModel, model_spec: ModelSpec) -> FoundDraftHead | None:
    """The tensors decide, since many fine-tunes drop them and keep the config's keys."""
    decoder = model_spec.decoder if isinstance(model_spec, VisionModelSpec) else model_spec
    if not isinstance(decoder, DecoderSpec):
        return None
    if model.draft_layer is not None:
        spec = describe_draft_head(decoder, DraftHeadNames.after_layers(len(decoder.blocks)))
        return None if spec is None else FoundDraftHead(spec, model.draft_layer)
    for names in decoder.names.draft_heads:
        if size := model.measure_weights(names.unread) - model.measure_weights((names.prefix,)):
            spec = describe_draft_head(decoder, names)
            return None if spec is None else FoundDraftHead(spec, StoredPart(size, model.open_checkpoint))
    return None


def find_obstacle(arguments: EngineArgs, choice: Choice) -> str | None:
    """Why no draft head can run in this engine."""
    if arguments.uses_ranks:
        return "the model runs in ranks, and a draft head runs only in the engine's own process"
    if choice.backend == "cuda" or choice.gpus:
        return "a draft head runs only on a CPU"
    return None
