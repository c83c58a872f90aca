"""How many blocks the KV cache holds, and so how long a sequence can be."""

from __future__ import annotations

import math
import os
from dataclasses import replace

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheCost
from octavo.config.machine import address_space_limit, describe_size
from octavo.errors import ConfigurationError

GIB = 1 << 30
# Slots are numbered in 32 bits.
_MOST_TOKENS = 2**31 - 1


def count_blocks(
    arguments: EngineArgs, context_length: int, cost: CacheCost, spare_memory: int, *, is_on_gpu: bool = False
) -> int:
    """`spare_memory` is what will be left beside the weights. On a GPU, that is within `gpu_memory_utilization`."""
    wanted_length, layout = wanted_model_length(arguments, context_length), cost.layout
    # Blocks that a window has left behind still serve the prefix cache, so the default size counts them.
    most_blocks = arguments.max_num_seqs * math.ceil(wanted_length / arguments.block_size) + layout.reserved_blocks
    numbered = _MOST_TOKENS // arguments.block_size // len(layout.groups)
    needed = layout.count_blocks(wanted_length)
    limit = arguments.kv_cache_memory_bytes if is_on_gpu else _memory_limit(arguments)
    if not cost.measure(1):
        # An encoder has no cache. The scheduler still counts blocks, and must never run out.
        blocks = most_blocks
    elif arguments.num_gpu_blocks_override is not None:
        blocks = arguments.num_gpu_blocks_override
    elif limit is not None:
        blocks = cost.count_fitting(limit, numbered)
    elif is_on_gpu:
        blocks = cost.count_fitting(spare_memory, numbered)
    else:
        # Half of what is spare beside the states that the model needs in any case.
        blocks = cost.count_fitting((spare_memory + cost.measure(0)) // 2, min(most_blocks, numbered))
    blocks = min(blocks, numbered)

    if blocks == 0 or (blocks < needed and arguments.max_model_len is not None):
        is_given = limit is not None or arguments.num_gpu_blocks_override is not None
        within = " within `ulimit -v`" if address_space_limit() and not is_on_gpu else ""
        cause = "" if is_given else f"Little memory is left beside the weights{within}. "
        if state_bytes := cost.measure_pools(0)[-1]:
            cause += f"The model's recurrent states need {describe_size(state_bytes)} of the cache at any length. "
        raise ConfigurationError(
            f"{cause}The KV cache holds {blocks * arguments.block_size:,} tokens, too few for one sequence of "
            f"{wanted_length:,}. Lower --max-model-len, {'raise --gpu-memory-utilization, ' * is_on_gpu}"
            f"or allow the cache {needed:,} blocks (--num-gpu-blocks-override) "
            f"or {cost.measure(needed):,} bytes (--kv-cache-memory-bytes)."
        )
    return blocks


def size_cache(
    arguments: EngineArgs, context_length: int, cost: CacheCost, spare_memory: int, *, is_on_gpu: bool = False
) -> tuple[int, int]:
    """The block count and the longest sequence, with a word in the log where they may surprise."""
    if arguments.gpu_memory_utilization is not None and not is_on_gpu:
        logger.info("gpu_memory_utilization does not apply on a CPU; kv_cache_memory_bytes limits the cache")
    blocks = count_blocks(arguments, context_length, cost, spare_memory, is_on_gpu=is_on_gpu)
    wanted_length = wanted_model_length(arguments, context_length)
    capacity = cost.layout.longest_sequence(blocks, wanted_length)
    if capacity < wanted_length:
        longest = _find_longest_length(cost, blocks, wanted_length)
        logger.warning(
            "sequences are limited to the %d tokens that the KV cache holds; the model could take %d%s",
            capacity,
            wanted_length,
            f". With fewer sequences at once, --max-model-len can be about {longest}" * (longest > 1.1 * capacity),
        )
    return blocks, capacity


def _find_longest_length(cost: CacheCost, block_count: int, limit: int) -> int:
    """What the same memory would hold if the states and windows had no more than one sequence needs."""
    layout = replace(cost.layout, reserved_blocks=cost.layout.count_blocks(limit))
    blocks = replace(cost, layout=layout).count_fitting(cost.measure(block_count), layout.reserved_blocks)
    return layout.longest_sequence(blocks, limit)


def describe_pools(cost: CacheCost, block_count: int) -> dict[str, str]:
    """The parts of the cache beside its main pool, by name."""
    layout, sizes, parts = cost.layout, cost.measure_pools(block_count), {}
    if layout.windows is not None:
        tokens = layout.size_pools(block_count)[1] // layout.windows.group_count * layout.block_size
        parts["windows"] = f"{tokens:,} tokens in {describe_size(sizes[1])}"
    if layout.states is not None:
        parts["states"] = (
            f"{layout.count_slots(block_count):,} in {describe_size(sizes[-1])}, "
            f"for up to {layout.count_running_states(block_count):,} sequences at once"
        )
    return parts


def is_size_given(arguments: EngineArgs) -> bool:
    """On a CPU."""
    return arguments.num_gpu_blocks_override is not None or _memory_limit(arguments) is not None


def wanted_model_length(arguments: EngineArgs, context_length: int) -> int:
    length = arguments.max_model_len or context_length
    if length > context_length and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        raise ConfigurationError(
            f"max_model_len is {length:,}, but the model was made for {context_length:,} tokens. "
            "Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to accept poor output past that length."
        )
    return length


def _memory_limit(arguments: EngineArgs) -> int | None:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if arguments.kv_cache_memory_bytes is not None or not text:
        return arguments.kv_cache_memory_bytes
    try:
        limit = int(float(text) * GIB)
    except (ValueError, OverflowError):
        limit = -1
    if limit < 0:
        raise ConfigurationError(f"VLLM_CPU_KVCACHE_SPACE must be a number of GiB, such as 4, but is {text!r}.")
    # As in vLLM, 0 asks for the default.
    return limit or None
