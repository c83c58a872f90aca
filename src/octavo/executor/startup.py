"""From arguments to a running executor. All that can be refused is refused before the weights load."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.conversion import Conversion, plan_conversion
from octavo.checkpoints.discovery import find_model
from octavo.config import generation
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import GIB, size_cache, wanted_model_length
from octavo.config.machine import available_memory, release_free_memory
from octavo.config.settings import EngineConfig, ModelSource
from octavo.engine.step import Executor
from octavo.executor.forward import prepare_pass
from octavo.executor.implementation import choose_implementation
from octavo.executor.in_process import InProcessExecutor
from octavo.executor.runner import Runner
from octavo.logs import logger
from octavo.models.builder import LayerBuilder
from octavo.models.interface import Model, ModelSpec
from octavo.ops.interface import CacheSpec, Ops
from octavo.ops.selection import select_ops

_CACHE_DTYPES = {
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class ModelPlan:
    arguments: EngineArgs
    model: FoundModel
    spec: ModelSpec
    conversion: Conversion
    cache: CacheSpec
    ops: Ops

    @property
    def source(self) -> ModelSource:
        return self.model.source


def plan_model(arguments: EngineArgs) -> ModelPlan:
    """Reads no weights."""
    model = find_model(arguments)
    spec, needs_eager_ops = choose_implementation(arguments, model.source)
    conversion = plan_conversion(arguments, model)
    wanted_model_length(arguments, spec.context_length)
    # float16 has three more bits than bfloat16, and keys and values do not need the range.
    plain_dtype = torch.float32 if conversion.dtype == torch.float32 else torch.float16
    cache = CacheSpec(_CACHE_DTYPES.get(arguments.kv_cache_dtype, plain_dtype), arguments.block_size)
    ops = select_ops(replace(arguments, enforce_eager=True) if needs_eager_ops else arguments, spec.attention)
    return ModelPlan(arguments, model, spec, conversion, cache, ops)


def start_executor(plan: ModelPlan) -> tuple[EngineConfig, Executor]:
    config, model = load_model(plan)
    runner = Runner(model, prepare_pass(model, plan.ops, config), plan.ops, config.vocabulary_size)
    return config, InProcessExecutor(runner, config.block_count)


def load_model(plan: ModelPlan) -> tuple[EngineConfig, Model]:
    arguments, source, spec, cache, ops = plan.arguments, plan.source, plan.spec, plan.cache, plan.ops
    checkpoint = plan.model.open_checkpoint()
    weight_bytes = plan.conversion.estimate_bytes(checkpoint.stored_bytes)
    block_bytes = sum(ops.cache_block_bytes(layer, cache) for layer in spec.attention)
    block_count, max_model_len = size_cache(
        arguments, spec.context_length, block_bytes, available_memory() - weight_bytes
    )
    config = EngineConfig(
        arguments=arguments,
        source=source,
        vocabulary_size=spec.vocabulary_size,
        max_model_len=max_model_len,
        block_size=arguments.block_size,
        block_count=block_count,
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=arguments.max_num_batched_tokens,
        end_token_ids=generation.end_token_ids(source, spec.vocabulary_size),
        default_sampling=generation.default_sampling(source),
    )
    logger.info("model %s (%s, %s)", source.name, source.config["model_type"], plan.conversion.description)
    logger.info("back end %s", ops.description)
    logger.info(
        "KV cache of %s tokens (up to %.2f GiB, taken as used); sequences of up to %s",
        f"{block_count * cache.block_size:,}",
        block_count * block_bytes / GIB,
        f"{max_model_len:,}",
    )

    builder = LayerBuilder(checkpoint, plan.conversion, ops, cache)
    model = spec.build(builder)
    checkpoint.finish()
    release_free_memory()
    for layer in builder.attention_layers:
        layer.allocate(block_count)
    return config, model
