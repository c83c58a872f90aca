"""The stack of attention blocks that the towers share. It runs in slices, between which other work can be done."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.feed_forward import GatedMlp, PlainMlp
from octavo.models.shards import shard_heads
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Integers, Layer, Norm, Ops, PagedAttention, Value

# Does one slice each time it is advanced, and yields that slice's multiply-adds. It returns the encoding.
Slices: TypeAlias = Generator[int, None, torch.Tensor]
# The residual stream of some rows, and which rows they are -> columns of their tokens' encoding.
Reader: TypeAlias = Callable[[Value, slice], torch.Tensor]

# With fewer rows, a product waits for its weights.
_FEWEST_ROWS = 96
_PAGES = CacheSpec(torch.float32, 16)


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
    attention: AttentionSpec
    norm: NormSpec
    mlp: GatedMlp | PlainMlp
    # The blocks that attend within windows, and not over the whole image.
    windowed_blocks: frozenset[int] = frozenset()

    def count_work(self, key_count: int) -> int:
        """The multiply-adds of one row in one block."""
        heads = self.attention
        products = 2 * (heads.query_heads + heads.kv_heads) * heads.head_size + len(self.mlp.names) * self.mlp.width
        return products * self.width + 2 * heads.query_heads * heads.head_size * key_count


def read_heads(config: ConfigReader, key: str, default: int, width: int) -> AttentionSpec:
    heads = config.size(key, default)
    if width % heads:
        raise config.fault(key, f"a divisor of the vision tower's width, {width}")
    return AttentionSpec(heads, heads, width // heads, (width // heads) ** -0.5)


def read_axial_theta(config: ConfigReader, default: float) -> float:
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    rope.choice("type" if "rope_type" not in rope else "rope_type", "axial", {"axial": None, "default": None})
    return rope.positive("rope_theta", config.positive("rope_theta", default))


def axial_angles(ops: Ops, head_size: int, theta: float) -> Layer:
    """Half of a head's pairs turn with a patch's first coordinate, and half with its second."""
    half = head_size // 2
    frequencies = 1 / theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
    return ops.rotary_angles(frequencies.repeat(2), 1.0, [0] * len(frequencies) + [1] * len(frequencies))


def average_rows(table: torch.Tensor, count: int) -> torch.Tensor:
    """Of each `count` rows. They are added one by one, since the order of PyTorch's sums may depend on the shape."""
    return reduce(torch.add, torch.unflatten(table, 0, (-1, count)).unbind(1)) / count


class Block(NamedTuple):
    """What comes before and after attention. Both treat each row by itself."""

    # residual -> qkv
    project: Layer
    # attention's output, residual -> residual
    finish: Callable[[Value, Value], Value]
    head_norms: Sequence[Norm] = ()


def build_block(builder: LayerBuilder, spec: EncoderSpec, name: str, names: BlockNames) -> Block:
    ops, width = builder.ops, spec.width
    norm = builder.norm(f"{name}.{names.attention_norm}", width, spec.norm)
    qkv = builder.qkv([f"{name}.{module}" for module in names.qkv], spec.attention, width, bias=True)
    output = builder.attention_output(f"{name}.{names.output}", spec.attention, width, bias=True)
    mlp_norm = builder.add_norm(f"{name}.{names.mlp_norm}", width, spec.norm)
    mlp = spec.mlp.build(builder, f"{name}.mlp", width)

    def finish(attended: Value, residual: Value) -> Value:
        x, residual = mlp_norm(output(attended), residual)
        return ops.add(mlp(x), residual)

    return Block(lambda residual: qkv(norm(residual)), finish)


@dataclass(slots=True)
class _Band:
    """The rows of one slice."""

    rows: slice
    # From its first row.
    borders: Integers
    residual: Value
    angles: Value

    def __len__(self) -> int:
        return int(self.borders[-1])


class Encoder:
    """On `cpu`, the result is bitwise the same however the rows are sliced."""

    def __init__(self, builder: LayerBuilder, spec: EncoderSpec, blocks: Sequence[Block], angles: Layer) -> None:
        self._ops, self._spec, self._blocks, self._angles = builder.ops, spec, blocks, angles
        self._heads = shard_heads(spec.attention, builder.parallel_rank).spec
        self._attention = [builder.ops.packed_attention(self._heads, block.head_norms) for block in blocks]

    def run(
        self,
        embed: Callable[[slice], Value],
        positions: Integers,
        borders: Integers,
        readers: Sequence[tuple[int, Reader]],
        slice_work: float,
    ) -> Slices:
        """`borders` are the rows at which a slice may start or end. A window lies between each two of them.

        Each reader follows the block that it names, and their columns are put side by side.
        """
        ops, spec, count = self._ops, self._spec, len(positions)
        bands = []
        for own in _divide(borders, max(_FEWEST_ROWS, slice_work / spec.count_work(count))):
            rows = slice(int(own[0]), int(own[-1]))
            angles = self._angles(ops.from_indices(positions[rows].astype(np.int32).ravel()))
            bands.append(_Band(rows, (own - own[0]).astype(np.int32), embed(rows), angles))
            # An estimate, as for the readers. A patch has about as many values as the tower is wide.
            yield len(bands[-1]) * spec.width**2
        # [tokens, readers, columns]
        encoding = None
        pages: PagedAttention | None = None
        for index in range(spec.depth):
            if len(bands) == 1 or index in spec.windowed_blocks:
                yield from self._attend_within(index, bands)
            else:
                pages = self._make_pages(index, count, pages)
                yield from self._attend_across(index, bands, pages)
            for number, (after, read) in enumerate(readers):
                for band in bands if after == index else ():
                    part = read(band.residual, band.rows)
                    merged = len(band) // len(part)
                    if encoding is None:
                        # On the host, since the KV cache has taken a GPU's free memory.
                        encoding = torch.empty(count // merged, len(readers), part.shape[1], device="cpu")
                    encoding[band.rows.start // merged : band.rows.stop // merged, number] = part
                    yield len(band) * 4 * spec.width**2
        assert encoding is not None
        return encoding.flatten(1)

    def _attend_within(self, index: int, bands: Sequence[_Band]) -> Generator[int, None, None]:
        block, is_windowed = self._blocks[index], index in self._spec.windowed_blocks
        for band in bands:
            starts = band.borders if is_windowed else band.borders[[0, -1]]
            attended = self._attention[index](block.project(band.residual), band.angles, self._ops.from_indices(starts))
            band.residual = block.finish(attended, band.residual)
            yield len(band) * self._spec.count_work(int(starts[1]))

    def _make_pages(self, index: int, count: int, earlier: PagedAttention | None) -> PagedAttention:
        """A cache for one block's keys and values. One image's blocks take turns with its memory."""
        heads = replace(self._heads, sees_whole_images=True)
        pages = self._ops.paged_attention(heads, _PAGES, self._blocks[index].head_norms)
        if earlier is None:
            pages.allocate(-(-count // _PAGES.block_size))
        else:
            pages.share_memory(earlier)
        return pages

    def _attend_across(self, index: int, bands: Sequence[_Band], pages: PagedAttention) -> Generator[int, None, None]:
        """Every band writes its keys and values, and then each attends over them all."""
        ops, block, count = self._ops, self._blocks[index], bands[-1].rows.stop
        # The projections of the queries, keys and values are about a quarter of the products.
        writing_work = self._spec.count_work(0) // 4
        queries = []
        for band in bands:
            queries.append(pages.write(block.project(band.residual), band.angles, _as_chunk(ops, band.rows, count)))
            yield len(band) * writing_work
        for band in bands:
            attended = pages.attend(queries.pop(0), _as_chunk(ops, band.rows, count))
            band.residual = block.finish(attended, band.residual)
            yield len(band) * (self._spec.count_work(count) - writing_work)


def _divide(borders: Integers, most_rows: float) -> list[Integers]:
    """The borders of each band. Bands are about equal, and are larger than asked only where borders are far apart."""
    count = max(1, int(np.ceil(borders[-1] / most_rows)))
    cuts = np.unique(np.searchsorted(borders, np.arange(count + 1) * int(borders[-1]) // count))
    return [borders[first : last + 1] for first, last in pairwise(cuts.tolist())]


def _as_chunk(ops: Ops, rows: slice, count: int) -> Batch:
    """The rows as the last tokens of a sequence, which see all of it. Their angles say where they really lie."""
    slots, blocks = np.arange(rows.start, rows.stop), np.arange(-(-count // _PAGES.block_size))
    lists: tuple[ArrayLike, ...] = (slots, slots, slots, [0, len(slots)], [count], [0, len(blocks)], blocks, [])
    batch = Batch(*[ops.from_indices(np.asarray(values, np.int32)) for values in lists])
    return batch._replace(visible_ends=ops.from_indices(np.full(len(slots), count, np.int32)))
