"""Divides the cache's memory among its pools.

A GPU cannot move memory from one pool to another, and which one fills first depends on the requests. So each gets about
as much as the main pool, which is never worse than half of the best division. The figures are the whole model's, in a
16-bit cache, because every rank must come to the same ones.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import FEWEST_STATES, CacheLayout, StatePool, WindowPool
from octavo.executor.loading.layer_groups import LayerGroups
from octavo.ops.interface import AttentionSpec

# Where states are small, one for every so many tokens is plenty.
_FEWEST_TOKENS_PER_SLOT = 128
# Whatever the block count: two for each of eight sequences. With more at once, drafts seldom pay.
DRAFT_STATES = StatePool(1, most_slots=16)
# What room for drafts may add to a slot, unless the user asks for more.
_DRAFT_SHARE = 1 / 6


def count_draft_room(layers: Sequence[AttentionSpec], measure_state: Callable[[int], int]) -> int:
    """How many draft tokens cost the cache little. `measure_state` gives a slot's bytes with room for so many."""
    plain_bytes = measure_state(0)
    if not plain_bytes:
        return sys.maxsize
    # A small state is measured against the keys and values that go with its slot.
    slot_bytes = max(plain_bytes, _FEWEST_TOKENS_PER_SLOT * sum(map(_measure_token, layers)))
    return int(_DRAFT_SHARE * slot_bytes / (measure_state(1) - plain_bytes))


def add_pools(
    layout: CacheLayout,
    arguments: EngineArgs,
    length: int,
    layers: Sequence[AttentionSpec],
    grouping: LayerGroups,
    state_bytes: int,
) -> CacheLayout:
    """`length` is the longest sequence. A low one moves memory out of the main pool."""
    if not grouping.window_group_count and not state_bytes:
        return layout
    token_bytes = [0, 0]
    for layer, group in zip(layers, grouping.of_layer, strict=True):
        token_bytes[grouping.find_pool(group)] += _measure_token(layer)
    if grouping.window_group_count:
        window = max(layer.window for layer in layers if layer.window and layer.window < length)
        share = min(1.0, max(token_bytes[0] / token_bytes[1], window / length))
        layout = replace(layout, windows=WindowPool(grouping.window_group_count, share))
    if state_bytes:
        as_large = max(state_bytes // max(1, token_bytes[0]), _FEWEST_TOKENS_PER_SLOT)
        tokens = max(layout.block_size, min(as_large, length // FEWEST_STATES))
        layout = replace(
            layout, states=StatePool(tokens, None if arguments.enable_prefix_caching else arguments.max_num_seqs)
        )
    # A length that was asked for must fit if it can. The model's own is not worth all the other sequences.
    return replace(layout, reserved_blocks=layout.count_blocks(length)) if arguments.max_model_len else layout


def _measure_token(layer: AttentionSpec) -> int:
    return 4 * layer.kv_heads * layer.head_size
