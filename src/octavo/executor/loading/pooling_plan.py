"""Decides whether a model pools, and refuses the settings that cannot go with that."""

from __future__ import annotations

from octavo.checkpoints.checkpoint import FoundModel
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.pooling import read_pooler_config
from octavo.errors import ConfigurationError
from octavo.models.interface import ModelSpec
from octavo.models.own_code import POOLING_CLASSES, own_classes, refuse_own_classes
from octavo.models.pooling.description import describe_pooling_model, is_encoder, is_made_for_pooling
from octavo.models.pooling.pooler import PoolerSpec


def plan_pooling(arguments: EngineArgs, model: FoundModel) -> tuple[ModelSpec, PoolerSpec] | None:
    """None for a model that generates."""
    name, has_no_cache = model.source.name, is_encoder(model.source.config)
    if arguments.runner == "generate" and has_no_cache:
        raise ConfigurationError(f"{name} is an encoder, which cannot generate text. Drop --runner generate.")
    if arguments.runner == "generate" or (arguments.runner == "auto" and not is_made_for_pooling(model)):
        if arguments.pooler_config:
            raise ConfigurationError(f"{name} is set to generate text. Drop --pooler-config, or pass --runner pooling.")
        return None
    for flag, is_given in (
        ("--enable-lora", arguments.enable_lora),
        ("--speculation", arguments.speculation),
        ("--speculative-config", arguments.speculative_config),
        ("--model-impl transformers", arguments.model_impl == "transformers"),
    ):
        if is_given:
            raise ConfigurationError(f"{flag} is for models that generate text, and {name} embeds or scores. Drop it.")
    if arguments.trust_remote_code:
        refuse_own_classes(model.source.config, POOLING_CLASSES, "embed or score")
    elif classes := own_classes(model.source.config, POOLING_CLASSES):
        logger.warning("the model runs without its own code in auto_map (%s), as in Transformers", classes)
    if has_no_cache:
        _check_encoder_settings(arguments)
    return describe_pooling_model(model, read_pooler_config(arguments.pooler_config), arguments.max_model_len)


def require_whole_prompts(arguments: EngineArgs, length: int) -> None:
    if (arguments.max_num_batched_tokens or length) < length:
        raise ConfigurationError(
            f"An encoder reads a text in one step, so max_num_batched_tokens ({arguments.max_num_batched_tokens:,}) "
            f"must hold the longest ({length:,}). Raise it, or lower max_model_len."
        )


def _check_encoder_settings(arguments: EngineArgs) -> None:
    if arguments.pipeline_parallel_size > 1:
        raise ConfigurationError(
            "An encoder cannot be split into pipeline stages. "
            "Drop --pipeline-parallel-size; --data-parallel-size and --tensor-parallel-size work."
        )
    for setting, is_given in (
        ("kv_cache_dtype", arguments.kv_cache_dtype != "auto"),
        ("kv_cache_memory_bytes", arguments.kv_cache_memory_bytes is not None),
        ("num_gpu_blocks_override", arguments.num_gpu_blocks_override is not None),
        ("long_prefill_token_threshold", arguments.long_prefill_token_threshold),
    ):
        if is_given:
            logger.info("%s has no effect: an encoder has no KV cache, and reads a text in one step", setting)
