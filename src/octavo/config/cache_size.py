"""How many blocks the KV cache holds, and so how long a sequence can be."""

from __future__ import annotations

import math
import os

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheLayout
from octavo.config.machine import address_space_limit
from octavo.errors import ConfigurationError

GIB = 1 << 30
# Slots are numbered in 32 bits.
_MOST_TOKENS = 2**31 - 1


def count_blocks(
    arguments: EngineArgs,
    context_length: int,
    block_bytes: int,
    spare_memory: int,
    *,
    is_on_gpu: bool = False,
    layout: CacheLayout | None = None,
) -> int:
    """A block here is `block_size` tokens in every layer. Without a `layout`, every layer keeps every token.

    `spare_memory` is what will be left beside the weights. On a GPU, that is within `gpu_memory_utilization`.
    """
    wanted_length = wanted_model_length(arguments, context_length)
    layout = layout or CacheLayout(arguments.block_size, wanted_length)
    # Blocks that a window has left behind still serve the prefix cache, so the default size counts them.
    most_blocks = arguments.max_num_seqs * math.ceil(wanted_length / arguments.block_size)
    needed = layout.count_blocks(wanted_length)
    limit = arguments.kv_cache_memory_bytes if is_on_gpu else _memory_limit(arguments)
    if block_bytes == 0:
        # An encoder has no cache. The scheduler still counts blocks, and must never run out.
        blocks = most_blocks
    elif arguments.num_gpu_blocks_override is not None:
        blocks = arguments.num_gpu_blocks_override
    elif limit is not None:
        blocks = limit // block_bytes
    elif is_on_gpu:
        blocks = max(0, spare_memory) // block_bytes
    else:
        blocks = min(most_blocks, max(0, spare_memory) // 2 // block_bytes)
    blocks = min(blocks, _MOST_TOKENS // arguments.block_size // len(layout.groups))

    if blocks == 0 or (blocks < needed and arguments.max_model_len is not None):
        is_given = limit is not None or arguments.num_gpu_blocks_override is not None
        within = " within `ulimit -v`" if address_space_limit() and not is_on_gpu else ""
        cause = "" if is_given else f"Little memory is left beside the weights{within}. "
        raise ConfigurationError(
            f"{cause}The KV cache holds {blocks * arguments.block_size:,} tokens, too few for one sequence of "
            f"{wanted_length:,}. Lower --max-model-len, {'raise --gpu-memory-utilization, ' * is_on_gpu}"
            f"or allow the cache {needed:,} blocks (--num-gpu-blocks-override) "
            f"or {needed * block_bytes:,} bytes (--kv-cache-memory-bytes)."
        )
    return blocks


def size_cache(
    arguments: EngineArgs,
    context_length: int,
    block_bytes: int,
    spare_memory: int,
    *,
    is_on_gpu: bool = False,
    layout: CacheLayout | None = None,
) -> tuple[int, int]:
    """The block count and the longest sequence, with a word in the log where they may surprise."""
    if arguments.gpu_memory_utilization is not None and not is_on_gpu:
        logger.info("gpu_memory_utilization does not apply on a CPU; kv_cache_memory_bytes limits the cache")
    blocks = count_blocks(arguments, context_length, block_bytes, spare_memory, is_on_gpu=is_on_gpu, layout=layout)
    wanted_length = wanted_model_length(arguments, context_length)
    capacity = (layout or CacheLayout(arguments.block_size, wanted_length)).longest_sequence(blocks, wanted_length)
    if capacity < wanted_length:
        logger.warning(
            "sequences are limited to the %d tokens that the KV cache holds; the model could take %d",
            capacity,
            wanted_length,
        )
    return blocks, capacity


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
