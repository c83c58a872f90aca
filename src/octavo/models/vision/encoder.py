"""The stack of attention blocks that the towers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.feed_forward import FeedForward
from octavo.ops.interface import AttentionSpec, Value


@dataclass(frozen=True)
class BlockNames:
    attention_norm: str
    # One module for the queries, the keys and the values together, or one for each.
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str


@dataclass(frozen=True)
class EncoderSpec:
    width: int
    depth: int
    heads: int
    norm: NormSpec
    mlp: FeedForward
    names: BlockNames

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def attention(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.heads, self.head_size, self.head_size**-0.5)


def read_head_count(config: ConfigReader, key: str, default: int, width: int) -> int:
    heads = config.size(key, default)
    if width % heads:
        raise config.fault(key, f"a divisor of the vision tower's width, {width}")
    return heads


class _Block:
    def __init__(self, builder: LayerBuilder, spec: EncoderSpec, name: str) -> None:
        width, names = spec.width, spec.names
        self._qkv = builder.qkv([f"{name}.{module}" for module in names.qkv], spec.attention, width, bias=True)
        self._attention = builder.packed_attention(spec.attention)
        self._output = builder.attention_output(f"{name}.{names.output}", spec.attention, width, bias=True)
        self._mlp_norm = builder.add_norm(f"{name}.{names.mlp_norm}", width, spec.norm)
        self._mlp = spec.mlp.build(builder, f"{name}.mlp", width)

    def __call__(self, x: Value, residual: Value, angles: Value, starts: Value) -> tuple[Value, Value]:
        x, residual = self._mlp_norm(self._output(self._attention(self._qkv(x), angles, starts)), residual)
        return self._mlp(x), residual


class Encoder:
    def __init__(self, builder: LayerBuilder, spec: EncoderSpec, blocks: str, final_norm: str) -> None:
        names = [f"{blocks}.{index}" for index in range(spec.depth)]
        self._blocks = [_Block(builder, spec, name) for name in names]
        # Each norm but the first also adds the block before it to the residual.
        first, *later = [*(f"{name}.{spec.names.attention_norm}" for name in names), final_norm]
        self._first_norm = builder.norm(first, spec.width, spec.norm)
        self._norms_after = [builder.add_norm(name, spec.width, spec.norm) for name in later]

    def __call__(self, embedded: Value, angles: Value, segment_starts: Sequence[Value]) -> Value:
        """In block i, patches attend within the segments that `segment_starts[i]` marks off."""
        x, residual = self._first_norm(embedded), embedded
        for block, norm_after, starts in zip(self._blocks, self._norms_after, segment_starts, strict=True):
            x, residual = norm_after(*block(x, residual, angles, starts))
        return x  # [patches, width]
