"""From arguments to a running executor. All that can be refused is refused before the weights load."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.repository import Repository, open_repository
from octavo.checkpoints.source import read_source
from octavo.checkpoints.tensor_files import TensorFiles, weight_file_names
from octavo.config import generation
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import GIB, size_cache, wanted_model_length
from octavo.config.machine import available_memory
from octavo.config.settings import EngineConfig, ModelSource
from octavo.engine.step import Executor
from octavo.errors import CheckpointError
from octavo.executor.in_process import InProcessExecutor
from octavo.executor.runner import Runner
from octavo.logs import logger
from octavo.models.builder import LayerBuilder
from octavo.models.decoder import Decoder
from octavo.models.registry import describe_model
from octavo.models.spec import DecoderSpec
from octavo.ops.interface import CacheSpec, Ops
from octavo.ops.selection import select_ops

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class ModelPlan:
    arguments: EngineArgs
    source: ModelSource
    spec: DecoderSpec
    repository: Repository
    weight_files: list[str]
    ops: Ops


def plan_model(arguments: EngineArgs) -> ModelPlan:
    """Reads the small files only."""
    repository = open_repository(arguments.model, arguments, arguments.revision)
    source = read_source(arguments, repository)
    spec = describe_model(source.config)
    if source.config.get("quantization_config"):
        raise CheckpointError(f"{source.name} is quantised. Give a checkpoint of 16- or 32-bit floats.")
    wanted_model_length(arguments, spec.context_length)
    weight_files = weight_file_names(source, repository)
    return ModelPlan(arguments, source, spec, repository, weight_files, select_ops(arguments, spec.attention))


def start_executor(plan: ModelPlan) -> tuple[EngineConfig, Executor]:
    config, model = load_model(plan)
    runner = Runner(model, plan.ops, config.vocabulary_size, config.block_size)
    return config, InProcessExecutor(runner, config.block_count)


def load_model(plan: ModelPlan) -> tuple[EngineConfig, Decoder]:
    arguments, source, spec, ops = plan.arguments, plan.source, plan.spec, plan.ops
    folder = plan.repository.fetch(plan.weight_files)
    files = TensorFiles([folder / name for name in plan.weight_files])

    stored_dtype = _DTYPES.get(str(source.config.get("dtype") or source.config.get("torch_dtype")), torch.float32)
    dtype = _DTYPES.get(arguments.dtype, stored_dtype)
    weight_bytes = files.stored_bytes * dtype.itemsize // stored_dtype.itemsize
    # float16 has three more bits than bfloat16, and keys and values do not need the range.
    cache = CacheSpec(torch.float32 if dtype == torch.float32 else torch.float16, arguments.block_size)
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
    logger.info(
        "model %s (%s, %s, %.2f GiB)",
        source.name,
        source.config["model_type"],
        str(dtype).removeprefix("torch."),
        weight_bytes / GIB,
    )
    logger.info("back end %s", ops.description)
    logger.info(
        "KV cache of %s tokens (up to %.2f GiB, taken as used); sequences of up to %s",
        f"{block_count * cache.block_size:,}",
        block_count * block_bytes / GIB,
        f"{max_model_len:,}",
    )

    checkpoint = Checkpoint(files, _DTYPES.get(arguments.dtype))
    builder = LayerBuilder(checkpoint, ops, cache)
    model = Decoder(builder, spec)
    checkpoint.finish()
    for layer in builder.attention_layers:
        layer.allocate(block_count)
    return config, model
