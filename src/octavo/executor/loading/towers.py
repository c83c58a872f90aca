"""Decides whether a model runs with its vision tower. The driver and every rank decide alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.gguf.projector_keys import PROJECTOR_TYPES
from octavo.checkpoints.processor_files import PROJECTOR_KEY, read_processor_settings, tower_family
from octavo.checkpoints.source import read_json
from octavo.config.arguments import EngineArgs
from octavo.config.rank import parallel_ranks
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError, ConfigurationError
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import gemma3_vl, gemma4_vl, qwen3_5_vl, qwen3_vl
from octavo.models.interface import ModelSpec
from octavo.models.own_code import PROCESSOR_CLASSES, refuse_own_classes
from octavo.models.shards import length, shard_layers
from octavo.models.vision.model import VisionModelSpec

# The families that also run as text models, by `tower_family`. Each takes the config and its text part's decoder.
_OPTIONAL_TOWERS: dict[str, Callable[[ConfigReader, DecoderSpec], VisionModelSpec]] = {
    "gemma3": gemma3_vl.add_tower,
    "gemma4": gemma4_vl.add_tower,
    "gemma4_unified": gemma4_vl.add_unified_tower,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen3_5_vl.add_tower),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen3_vl.add_tower),
}


class TowerChoice(NamedTuple):
    spec: ModelSpec
    # Why a model that might read images does not.
    obstacle: str | None = None


def choose_tower(arguments: EngineArgs, model: FoundModel, spec: ModelSpec) -> TowerChoice:
    """`spec` is what the model's family made of its config."""
    source = model.source
    if not arguments.reads_images:
        return TowerChoice(spec.without_tower() if isinstance(spec, VisionModelSpec) else spec)
    if isinstance(spec, VisionModelSpec):
        _refuse_own_code(arguments, source)
        return TowerChoice(spec)
    if source.config.get("vision_config") is None:
        if "gguf" not in model.scheme_names or tower_family(source.config) not in PROJECTOR_TYPES:
            return TowerChoice(spec)
        return TowerChoice(spec, "For images, put the mmproj file that was published with it, if any, in its folder.")
    try:
        whole = with_tower(source.config, arguments.max_model_len, spec)
        if not isinstance(whole, VisionModelSpec):
            return TowerChoice(spec)
        read_processor_settings(source)
        _refuse_own_code(arguments, source)
    except (CheckpointError, ConfigurationError) as error:
        projector = source.config.get(PROJECTOR_KEY)
        return TowerChoice(spec, f"Cannot use {projector['file']}: {error}" if projector else str(error))
    if (encoder := whole.tower.encoder) and (heads := encoder.attention.query_heads) < arguments.tensor_parallel_size:
        return TowerChoice(spec, f"Its tower has only {heads} heads. For images, lower --tensor-parallel-size.")
    first_stage = shard_layers(len(whole.decoder.blocks), parallel_ranks(1, arguments.pipeline_parallel_size)[0])
    if length(first_stage) < whole.deep_feature_count:
        raise ConfigurationError(
            f"Images are added to the model's first {whole.deep_feature_count} layers (deepstack_visual_indexes), "
            "which must all be in the first stage. Lower --pipeline-parallel-size, or pass --language-model-only."
        )
    return TowerChoice(whole)


def with_tower(config: dict[str, Any], max_model_len: int | None, spec: ModelSpec) -> ModelSpec:
    add_tower = _OPTIONAL_TOWERS.get(tower_family(config))
    if add_tower is None or not isinstance(spec, DecoderSpec) or config.get("vision_config") is None:
        return spec
    return add_tower(ConfigReader(config, max_model_len), spec)


def _refuse_own_code(arguments: EngineArgs, source: ModelSource) -> None:
    if arguments.trust_remote_code:
        refuse_own_classes(source.config, ("AutoModel", *PROCESSOR_CLASSES), "read images")
        for path in source.folder.glob("*processor_config.json"):
            refuse_own_classes(read_json(path), PROCESSOR_CLASSES, "read images")
