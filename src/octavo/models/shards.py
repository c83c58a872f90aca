"""How widths, heads and layers are divided among ranks. Shards may be unequal."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from octavo.config.rank import ParallelRank
from octavo.errors import ConfigurationError
from octavo.ops.interface import AttentionSpec, ConvolutionSpec, StateSpec
from octavo.weights.codes import UNIT

_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


def cut(total: int, count: int, unit: int = 1) -> list[slice]:
    """Runs of whole units, the larger ones first. The unit shrinks if there would be too few."""
    while unit > 1 and -(-total // unit) < count:
        unit //= 2
    each, extra = divmod(-(-total // unit), count)
    borders = [min(total, (each * index + min(index, extra)) * unit) for index in range(count + 1)]
    return [slice(borders[index], borders[index + 1]) for index in range(count)]


def length(part: slice) -> int:
    return int(part.stop - part.start)


@dataclass(frozen=True)
class HeadShard:
    # With the rank's own head counts.
    spec: AttentionSpec
    # Of the outputs of the query projection, and of the key or the value projection.
    queries: slice
    keys: slice

    @property
    def query_heads(self) -> slice:
        return slice(self.queries.start // self.spec.head_size, self.queries.stop // self.spec.head_size)


def shard_heads(spec: AttentionSpec, parallel_rank: ParallelRank) -> HeadShard:
    """A rank takes whole KV heads with their queries. With more ranks than those, each has a copy of one."""
    rank, size, group = parallel_rank.tensor_rank, parallel_rank.tensor_size, spec.query_heads // spec.kv_heads
    if size > spec.query_heads:
        raise ConfigurationError(
            f"The model has layers of {spec.query_heads} attention heads, too few for {size} ranks. "
            "Lower --tensor-parallel-size, and split further with --pipeline-parallel-size."
        )
    if size <= spec.kv_heads:
        keys = cut(spec.kv_heads, size)[rank]
        queries = slice(keys.start * group, keys.stop * group)
    else:
        head, ranks = next(pair for pair in enumerate(cut(size, spec.kv_heads)) if rank < pair[1].stop)
        own = cut(group, length(ranks))[rank - ranks.start]
        keys, queries = slice(head, head + 1), slice(head * group + own.start, head * group + own.stop)
    return HeadShard(
        replace(spec, query_heads=length(queries), kv_heads=length(keys)),
        slice(queries.start * spec.head_size, queries.stop * spec.head_size),
        slice(keys.start * spec.head_size, keys.stop * spec.head_size),
    )


def shard_states(states: tuple[StateSpec, ...], parallel_rank: ParallelRank) -> tuple[StateSpec, ...]:
    """One layer's, at a rank's sizes. A rank takes whole key heads, with their channels of the layer's convolution."""
    rank, size = parallel_rank.tensor_rank, parallel_rank.tensor_size
    rule = next((state for state in states if not isinstance(state, ConvolutionSpec)), None)
    if rule is None:
        convolutions = [state for state in states if isinstance(state, ConvolutionSpec)]
        return tuple(replace(own, channels=length(cut(own.channels, size, UNIT)[rank])) for own in convolutions)
    if size > rule.key_heads:
        raise ConfigurationError(
            f"The model has linear-attention layers of {rule.key_heads} key heads, too few for {size} ranks. "
            "Lower --tensor-parallel-size, and split further with --pipeline-parallel-size."
        )
    heads = length(cut(rule.key_heads, size)[rank])
    rule = replace(rule, key_heads=heads, value_heads=heads * rule.value_heads // rule.key_heads)
    return tuple(replace(own, channels=rule.qkv_width) if isinstance(own, ConvolutionSpec) else rule for own in states)


def shard_layers(layer_count: int, parallel_rank: ParallelRank) -> slice:
    if parallel_rank.stage_count > layer_count:
        raise ConfigurationError(
            f"The model has {layer_count} layers, too few for {parallel_rank.stage_count} stages. "
            "Lower --pipeline-parallel-size."
        )
    text = os.environ.get(_PARTITION_VARIABLE, "").strip()
    if not text or parallel_rank.stage_count == 1:
        return cut(layer_count, parallel_rank.stage_count)[parallel_rank.stage]
    counts = [int(word) if word.strip().isdecimal() else 0 for word in text.split(",")]
    if len(counts) != parallel_rank.stage_count or sum(counts) != layer_count or 0 in counts:
        raise ConfigurationError(
            f"{_PARTITION_VARIABLE} must be {parallel_rank.stage_count} positive numbers that add up to the model's "
            f"{layer_count} layers, with commas between, but is {text!r}."
        )
    return slice(sum(counts[: parallel_rank.stage]), sum(counts[: parallel_rank.stage + 1]))
