"""Divides a model's layers into cache groups, and says which layers share memory.

A pool block belongs to one group at a time. So one layer from each group can use the same memory, and the groups draw
on one budget without moving anything. This works best when the groups have equal numbers of layers, so the layers of
one kind are split into several groups. Only layers of one shape can share memory, so windowed layers whose shape is not
that of the others get a pool of their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from octavo.config.cache_layout import CacheGroup, CacheLayout, FullAttention, SlidingWindow
from octavo.ops.interface import AttentionSpec

# A group with fewer layers than the others leaves a part of each block unused. Smaller groups waste less, but each
# group costs time in every step. So groups are as large as they can be while no kind of layer wastes more than this.
_MOST_PADDING = 0.1


@dataclass(frozen=True)
class LayerGroups:
    groups: tuple[CacheGroup, ...]
    # For each layer, the index of its group.
    of_layer: tuple[int, ...]
    # How many of the last groups are in the windows' own pool.
    window_group_count: int = 0

    @classmethod
    def single(cls, layer_count: int) -> LayerGroups:
        return cls((FullAttention(),), (0,) * layer_count)

    def find_pool(self, group: int) -> int:
        return int(group >= len(self.groups) - self.window_group_count)


def group_layers(
    layers: Sequence[AttentionSpec], stages: Sequence[slice], single: CacheLayout, max_model_len: int
) -> LayerGroups:
    """All layers stay in one group if groups would make the longest sequence take more memory on any stage."""
    ungrouped = LayerGroups.single(len(layers))
    kinds = [
        SlidingWindow(layer.window) if layer.window and layer.window < max_model_len else FullAttention()
        for layer in layers
    ]
    if set(kinds) <= {FullAttention()}:
        return ungrouped
    windowed = [index for index, kind in enumerate(kinds) if kind != FullAttention()]
    full_shapes = {_shape(layer) for layer, kind in zip(layers, kinds, strict=True) if kind == FullAttention()}
    if full_shapes and full_shapes != {_shape(layers[index]) for index in windowed}:
        windows = _split_evenly([kinds[index] for index in windowed])
        group_of = dict(zip(windowed, windows.of_layer, strict=True))
        of_layer = tuple(1 + group_of.get(index, -1) for index in range(len(layers)))
        return LayerGroups((FullAttention(), *windows.groups), of_layer, len(windows.groups))
    grouped = _split_evenly(kinds)

    def measure(grouping: LayerGroups, stage: slice) -> int:
        own = layers[stage]
        width = sum(own[i].kv_heads * own[i].head_size for i in set(find_owners(own, grouping.of_layer[stage])))
        return width * len(grouping.groups) * replace(single, groups=grouping.groups).count_blocks(max_model_len)

    return grouped if all(measure(grouped, stage) <= measure(ungrouped, stage) for stage in stages) else ungrouped


def find_owners(
    layers: Sequence[AttentionSpec], group_of_layer: Sequence[int], find_pool: Callable[[int], int] = lambda group: 0
) -> list[int]:
    """For each layer, the index of the first layer that uses the same memory."""
    counts: Counter[tuple[int, ...]] = Counter()
    firsts: dict[tuple[int, ...], int] = {}
    owners = []
    for index, (layer, group) in enumerate(zip(layers, group_of_layer, strict=True)):
        shape = (*_shape(layer), find_pool(group))
        counts[(*shape, group)] += 1
        owners.append(firsts.setdefault((*shape, counts[(*shape, group)]), index))
    return owners


def _shape(layer: AttentionSpec) -> tuple[int, int]:
    return layer.kv_heads, layer.head_size


def _split_evenly(kinds: Sequence[CacheGroup]) -> LayerGroups:
    counts = Counter(kinds)
    size = next(
        size
        for size in range(max(counts.values()), 0, -1)
        if all(-count % size <= _MOST_PADDING * count for count in counts.values())
    )
    groups: list[CacheGroup] = []
    of_layer = [0] * len(kinds)
    # Full attention comes first, because it rules out the most prefix hits.
    for kind in sorted(counts, key=lambda kind: kind != FullAttention()):
        group_count = -(-counts[kind] // size)
        # Layers join the groups in turn, so that each pipeline stage has a part of every group.
        for turn, index in enumerate(index for index, own in enumerate(kinds) if own == kind):
            of_layer[index] = len(groups) + turn % group_count
        groups += [kind] * group_count
    return LayerGroups(tuple(groups), tuple(of_layer))
