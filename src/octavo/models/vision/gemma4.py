"""Gemma 4's towers: one with attention, whose patches are averaged, and the unified models' single projection."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.errors import GenerationError
from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.feed_forward import GatedMlp
from octavo.models.shards import shard_heads
from octavo.models.vision.encoder import Block, Encoder, EncoderSpec, Slices, average_rows, axial_angles
from octavo.models.vision.model import Tower
from octavo.ops.interface import Integers, Layer, Norm, Value

# The largest budget that the processor allows.
MOST_TOKENS = 1120
_EMBEDDER_PREFIXES = ("model.embed_vision.", "embed_vision.")


@dataclass(frozen=True)
class Gemma4TowerSpec:
    encoder: EncoderSpec
    patch_size: int
    # A square of patches with this side is averaged into one token.
    merge_size: int
    # The learnt positions on each axis.
    position_count: int
    rope_theta: float
    output_width: int
    # Whether each projection has bounds for its inputs and outputs.
    is_clipped: bool
    # Whether the averages are shifted and scaled.
    standardizes: bool
    prefixes: tuple[str, ...] = ("model.vision_tower.", "vision_tower.", *_EMBEDDER_PREFIXES)

    def build(self, builder: LayerBuilder) -> Gemma4Tower:
        return Gemma4Tower(builder, self)


class Gemma4Tower(Tower):
    def __init__(self, builder: LayerBuilder, spec: Gemma4TowerSpec) -> None:
        self._spec, self._ops, encoder, width = spec, builder.ops, spec.encoder, spec.encoder.width
        name = next((own for own in spec.prefixes if builder.has(f"{own}patch_embedder.input_proj")), spec.prefixes[0])
        self._embed = builder.linear(f"{name}patch_embedder.input_proj", width, 3 * spec.patch_size**2, bias=False)
        read = builder.checkpoint.tensor
        self._positions = read(f"{name}patch_embedder.position_embedding_table", 2, spec.position_count, width).clone()
        blocks = [_build_block(builder, spec, f"{name}encoder.layers.{index}") for index in range(encoder.depth)]
        angles = axial_angles(builder.ops, encoder.attention.head_size, spec.rope_theta)
        self._encoder = Encoder(builder, encoder, blocks, angles)
        self._shift, self._scale = torch.zeros(width), torch.ones(width)
        if spec.standardizes:
            self._shift, self._scale = (read(f"{name}std_{part}", width).float().clone() for part in ("bias", "scale"))
        self._project = _build_embedder(builder, width, spec.output_width, encoder.norm.epsilon)

    def blank_image(self, token_count: int) -> ImageInput:
        return _blank_image(token_count, self._spec.merge_size, self._spec.patch_size, self._spec.position_count)

    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        ops, merged = self._ops, self._spec.merge_size**2
        positions = _place_patches(image, self._spec.merge_size, self._spec.position_count)

        def embed(own: slice) -> Value:
            x = self._embed(ops.from_tensor(torch.from_numpy(2 * (image.patches[own] - 0.5))))
            return ops.add(x, ops.from_tensor(_look_up(self._positions, positions[own])))

        def pool(x: Value, own: slice) -> torch.Tensor:
            # In float32, since the scaled averages may be too large for float16.
            averages = average_rows(ops.to_tensor(x), merged) * self._spec.encoder.width**0.5
            standard = (averages - self._shift.to(ops.device)) * self._scale.to(ops.device)
            return ops.to_tensor(self._project(ops.from_tensor(standard)))

        borders = np.arange(0, len(positions) + 1, merged, dtype=np.int32)
        return self._encoder.run(embed, positions, borders, [(self._spec.encoder.depth - 1, pool)], slice_work)


def _build_block(builder: LayerBuilder, spec: Gemma4TowerSpec, name: str) -> Block:
    ops, encoder = builder.ops, spec.encoder
    heads, width, size = encoder.attention, encoder.width, encoder.attention.head_size
    # The checkpoint turns each half of a head by itself. Attention pairs a dimension with the one half a head later.
    order = np.arange(size, dtype=np.int32).reshape(2, 2, -1).swapaxes(0, 1).ravel()
    shard = shard_heads(heads, builder.parallel_rank)
    modules = [f"{name}.self_attn.{part}_proj" for part in "qkv"]
    parts = []
    for module, count, own in zip(
        modules,
        (heads.query_heads, heads.kv_heads, heads.kv_heads),
        (shard.queries, shard.keys, shard.keys),
        strict=True,
    ):
        rows = np.arange(count * size, dtype=np.int32).reshape(count, size)
        rows = rows if module == modules[-1] else rows[:, order]
        parts.append(builder.projections.rows(f"{module}.linear", count * size, width, False, rows.ravel()[own]))
    output = builder.attention_output(f"{name}.self_attn.o_proj.linear", heads, width, bias=False)
    if spec.is_clipped:
        qkv = _side_by_side(builder, [_clip(builder, m, ops.linear([p])) for m, p in zip(modules, parts, strict=True)])
        output = _clip(builder, f"{name}.self_attn.o_proj", output)
        mlp = _build_clipped_mlp(builder, encoder, f"{name}.mlp")
    else:
        qkv, mlp = ops.linear(parts), encoder.mlp.build(builder, f"{name}.mlp", width)
    before, after, after_mlp = (
        builder.norm(f"{name}.{part}_layernorm", width, encoder.norm)
        for part in ("input", "post_attention", "post_feedforward")
    )
    before_mlp = builder.add_norm(f"{name}.pre_feedforward_layernorm", width, encoder.norm)
    norms = [builder.read_norm(f"{name}.self_attn.{part}_norm", size, encoder.norm) for part in "qk"]
    norms = [replace(norm, weight=norm.weight[torch.from_numpy(order).long()]) for norm in norms]

    def finish(attended: Value, residual: Value) -> Value:
        x, residual = before_mlp(after(output(attended)), residual)
        return ops.add(after_mlp(mlp(x)), residual)

    return Block(lambda x: qkv(before(x)), finish, [*norms, Norm(torch.ones(size), encoder.norm.epsilon)])


def _build_clipped_mlp(builder: LayerBuilder, encoder: EncoderSpec, name: str) -> Layer:
    assert isinstance(encoder.mlp, GatedMlp)
    ops, sizes = builder.ops, (encoder.width, encoder.mlp.width, encoder.width)
    *inner, outer = (f"{name}.{module}" for module in encoder.mlp.names)
    shard = builder.projections.shard_width(outer, *sizes[1:])
    *first, last = builder.projections.mlp(inner, outer, sizes, False, shard)
    layers = [*(ops.linear([part]) for part in first), builder.summed(ops.linear([last]))]
    gate, up, down = (
        _clip(builder, module.removesuffix(".linear"), layer)
        for module, layer in zip((*inner, outer), layers, strict=True)
    )
    multiply = ops.multiply(encoder.mlp.activation)
    return lambda x: down(multiply(gate(x), up(x)))


def _clip(builder: LayerBuilder, module: str, layer: Layer) -> Layer:
    before, after = (
        builder.ops.clamp(*(float(builder.checkpoint.tensor(f"{module}.{side}_{end}")) for end in ("min", "max")))
        for side in ("input", "output")
    )
    return lambda x: after(layer(before(x)))


def _side_by_side(builder: LayerBuilder, layers: Sequence[Layer]) -> Layer:
    ops = builder.ops
    return lambda x: ops.from_tensor(torch.cat([ops.to_tensor(layer(x)) for layer in layers], dim=1))


@dataclass(frozen=True)
class UnifiedTowerSpec:
    width: int
    # The side of a token's square of pixels.
    patch_size: int
    position_count: int
    epsilon: float
    output_width: int
    encoder: None = None
    prefixes: tuple[str, ...] = ("model.vision_embedder.", "vision_embedder.", *_EMBEDDER_PREFIXES)

    def build(self, builder: LayerBuilder) -> UnifiedTower:
        return UnifiedTower(builder, self)


class UnifiedTower(Tower):
    def __init__(self, builder: LayerBuilder, spec: UnifiedTowerSpec) -> None:
        self._spec, self._ops, width, inputs = spec, builder.ops, spec.width, 3 * spec.patch_size**2
        name = next((own for own in spec.prefixes if builder.has(f"{own}patch_dense")), spec.prefixes[0])
        norm = NormSpec(1e-5, centers=True, bias=True)
        self._before = builder.norm(f"{name}patch_ln1", inputs, norm)
        self._embed = builder.linear(f"{name}patch_dense", width, inputs, bias=True)
        self._after = builder.norm(f"{name}patch_ln2", width, norm)
        table = builder.checkpoint.tensor(f"{name}pos_embedding", spec.position_count, 2, width)
        self._positions = table.transpose(0, 1).clone()
        self._add_positions = builder.add_norm(f"{name}pos_norm", width, norm)
        self._project = _build_embedder(builder, width, spec.output_width, spec.epsilon)

    def blank_image(self, token_count: int) -> ImageInput:
        return _blank_image(token_count, 1, self._spec.patch_size, self._spec.position_count)

    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        ops, spec, parts = self._ops, self._spec, []
        positions = _place_patches(image, 1, spec.position_count)
        row_work = spec.width * (3 * spec.patch_size**2 + spec.output_width)
        count = max(1, int(min(len(positions), slice_work / row_work)))
        for own in (slice(start, start + count) for start in range(0, len(positions), count)):
            x = self._after(self._embed(self._before(ops.from_tensor(torch.from_numpy(image.patches[own])))))
            x, _ = self._add_positions(x, ops.from_tensor(_look_up(self._positions, positions[own])))
            parts.append(ops.to_tensor(self._project(x)).cpu())
            yield len(parts[-1]) * row_work
        return torch.cat(parts)


def _build_embedder(builder: LayerBuilder, width: int, output_width: int, epsilon: float) -> Layer:
    names = [
        f"{own}{inner}embedding_projection" for own in _EMBEDDER_PREFIXES for inner in ("", "multimodal_embedder.")
    ]
    project = builder.linear(next(filter(builder.has, names), names[0]), output_width, width, bias=False)
    norm = builder.ops.norm(Norm(torch.ones(width), epsilon))
    return lambda x: project(norm(x))


def _place_patches(image: ImageInput, merge: int, position_count: int) -> Integers:
    """[patches, 2]: the column and the row of each. A token's patches are adjacent."""
    _, rows, columns = image.grid
    if max(rows, columns) > position_count:
        raise GenerationError(f"a side of it has {max(rows, columns)} patches, and the tower knows {position_count}.")
    indices = np.arange(rows * columns, dtype=np.int32).reshape(-1, merge, columns // merge, merge).swapaxes(1, 2)
    return np.stack(np.divmod(indices.ravel(), columns)[::-1], axis=1)


def _look_up(tables: torch.Tensor, positions: Integers) -> torch.Tensor:
    columns, rows = torch.from_numpy(positions).long().T
    return tables[0, columns].float() + tables[1, rows].float()


def _blank_image(token_count: int, merge: int, patch_size: int, position_count: int) -> ImageInput:
    tokens = min(math.isqrt(min(token_count, MOST_TOKENS)) + 1, position_count // merge)
    side = tokens * merge
    return ImageInput(b"", 0, tokens**2, np.zeros((side**2, 3 * patch_size**2), np.float32), (1, side, side))
