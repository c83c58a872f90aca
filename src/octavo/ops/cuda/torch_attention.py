"""Attention by PyTorch's own kernels, for any GPU and any shape. It reads lengths back, so no graph holds it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.torch_cache import CudaAttention
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm
from octavo.ops.reference.attention import split_and_rotate
from octavo.ops.reference.norm import normalizer

# Bound a table of scores or a mask, and the keys that are gathered for several sequences, in elements.
_SCORES_AT_ONCE = 1 << 25
_KEYS_AT_ONCE = 1 << 25
# A run of queries meets all the keys that any of them sees.
_WINDOWED_QUERIES_AT_ONCE = 512
# Not cuDNN, which builds a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_T = TypeVar("_T")


@dataclass
class _Step:
    """What the layers of one forward pass share."""

    lists: list[list[int]]
    layers: set[int] = field(default_factory=set)
    plans: dict[Hashable, Any] = field(default_factory=dict)

    def plan(self, kind: Hashable, make: Callable[[], _T]) -> _T:
        if kind not in self.plans:
            self.plans[kind] = make()
        return cast(_T, self.plans[kind])


# An entry lives as long as the tensor that it was read from.
_steps = WeakIdKeyDictionary()


def _read_step(layer: object, *lists: Tensor) -> _Step:
    """Copies `lists` to the host once a pass. A layer that comes again begins a new one: buffers may be refilled."""
    step: _Step | None = _steps.get(lists[0])
    if step is None or id(layer) in step.layers:
        parts = torch.cat(lists).cpu().split([len(part) for part in lists])
        step = _steps[lists[0]] = _Step([part.tolist() for part in parts])
    step.layers.add(id(layer))
    return step


class _Span(NamedTuple):
    """One sequence. Its keys are those from `first_key` to `length`."""

    first_row: int
    query_count: int
    first_block: int
    first_key: int
    length: int

    @property
    def key_count(self) -> int:
        return self.length - self.first_key


class _Group(NamedTuple):
    """Sequences with as many queries each, which are attended together."""

    rows: Tensor  # [sequences, queries]
    # [sequences, keys]. A shorter sequence repeats its last key, so that nothing stale is read.
    slots: Tensor
    # [sequences, queries]: which of those keys is the query's own.
    own_keys: Tensor
    # [sequences, 1]: the position of the first key.
    first_keys: Tensor


class TorchAttention(CudaAttention):
    def __init__(
        self,
        target: Target,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm] = (),
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__(target, spec, cache, head_norms)
        self._sinks = None if sinks is None else sinks.to(target.device, torch.float32, copy=True)

    def write(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        return self._cache.write(qkv, angles, batch.group_slots(self._cache_spec.group, len(qkv)))

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        return self._attend_spans(queries, batch, 1).flatten(1)

    def _attend_spans(self, queries: Tensor, batch: Batch, fewest: int) -> Tensor:
        """The sequences with fewer queries than `fewest` get zeros."""
        spec, cache = self._spec, self._cache_spec
        step = _read_step(self, batch.sequence_lengths, batch.query_starts, batch.block_starts)
        lengths, query_starts, block_starts = step.lists
        spans = _group(spec, lengths, query_starts, block_starts[cache.group * len(lengths) :])
        groups = step.plan(
            (spec, cache.block_size, cache.group, fewest),
            lambda: [
                _locate(each, batch.block_ids, cache.block_size) for each in spans if each[0].query_count >= fewest
            ],
        )
        output = torch.zeros_like(queries)
        visible_ends = batch.visible_ends if spec.sees_whole_images and len(batch.visible_ends) else None
        with sdpa_kernel(_KERNELS):
            for group in groups:
                self._attend_group(group, queries, visible_ends, output)
        return output if cache.value_scale == 1 else output.mul_(cache.value_scale)

    def _attend_group(self, group: _Group, queries: Tensor, visible_ends: Tensor | None, output: Tensor) -> None:
        spec = self._spec
        keys, values = self._cache.read(group.slots)
        (sequence_count, query_count), key_count = group.rows.shape, keys.shape[1]
        # A fused kernel makes no scores, but its mask has a row for each head of a group.
        tables = spec.query_heads // spec.kv_heads if _is_fused(spec) else spec.query_heads
        stride = max(1, _SCORES_AT_ONCE // (tables * sequence_count * key_count))
        for first in range(0, query_count, stride):
            last = min(query_count, first + stride)
            start, end = 0, key_count - (query_count - last if visible_ends is None else 0)
            if spec.window and sequence_count == 1:
                start = max(0, key_count - query_count + first + 1 - spec.window)
            columns, own_keys = torch.arange(start, end, device=keys.device), group.own_keys[:, first:last, None]
            rows, scale = group.rows[:, first:last], spec.scale * self._cache_spec.key_scale
            ends = own_keys + 1 if visible_ends is None else (visible_ends[rows] - group.first_keys)[..., None]
            visible = columns < ends
            if spec.window:
                visible &= columns > own_keys - spec.window
            tiles = queries[rows], keys[:, start:end], values[:, start:end]
            output[rows] = _attend(spec, scale, *tiles, visible, self._sinks)


def _group(
    spec: AttentionSpec, lengths: list[int], query_starts: list[int], block_starts: list[int]
) -> Iterator[list[_Span]]:
    """Each prompt alone, and the decoding sequences together with others of about their length."""
    decoding = []
    for length, (start, end), first_block in zip(lengths, pairwise(query_starts), block_starts, strict=False):
        if length == 0 or start == end:
            continue
        first_key = max(0, length - (end - start) + 1 - (spec.window or length))
        span = _Span(start, end - start, first_block, first_key, length)
        if span.query_count == 1:
            decoding.append(span)
        else:
            yield [span]
    decoding.sort(key=lambda span: -span.key_count)
    while decoding:
        group_size = max(1, _KEYS_AT_ONCE // (decoding[0].key_count * spec.kv_heads * spec.head_size))
        yield decoding[:group_size]
        del decoding[:group_size]


def _locate(spans: list[_Span], block_ids: Tensor, block_size: int) -> _Group:
    """The first of `spans` has the most keys."""
    device = block_ids.device
    first_rows, _, first_blocks, first_keys, lengths = torch.tensor(spans).to(device, non_blocking=True).T[:, :, None]
    queries = torch.arange(spans[0].query_count, device=device)
    positions = torch.minimum(first_keys + torch.arange(spans[0].key_count, device=device), lengths - 1)
    slots = block_ids[first_blocks + positions // block_size].long() * block_size + positions % block_size
    return _Group(first_rows + queries, slots, lengths - first_keys - len(queries) + queries, first_keys)


def torch_packed_attention(
    target: Target, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    normalizers = [normalizer(norm, target.device) for norm in head_norms]

    def attend_packed(qkv: Tensor, angles: Tensor, starts: Tensor) -> Tensor:
        [borders] = _read_step(attend_packed, starts).lists
        heads = [part.to(target.dtype) for part in split_and_rotate(spec, qkv, angles, normalizers)]
        output = torch.zeros_like(heads[0], memory_format=torch.contiguous_format)
        with sdpa_kernel(_KERNELS):
            for start, count, length in _equal_segments(spec, borders):
                queries, keys, values, results = (
                    part[start : start + count * length].unflatten(0, (count, length)) for part in (*heads, output)
                )
                stride = length if _is_fused(spec) else max(1, _SCORES_AT_ONCE // (spec.query_heads * count * length))
                stride = min(stride, _WINDOWED_QUERIES_AT_ONCE) if spec.window else stride
                for first in range(0, length, stride):
                    rows = slice(first, min(length, first + stride))
                    seen, visible = _window(spec, rows, length, qkv.device)
                    results[:, rows] = _attend(
                        spec, spec.scale, queries[:, rows], keys[:, seen], values[:, seen], visible
                    )
        return output.flatten(1)

    return attend_packed


def _window(spec: AttentionSpec, rows: slice, length: int, device: torch.device) -> tuple[slice, Tensor | None]:
    """The keys that some of those rows of a segment see, and which row sees which."""
    if not spec.window:
        return slice(None), None
    seen = slice(max(0, rows.start + 1 - spec.window), min(length, rows.stop - 1 + spec.window))
    queries, keys = (torch.arange(part.start, part.stop, device=device) for part in (rows, seen))
    return seen, (queries[None, :, None] - keys).abs() < spec.window


def _equal_segments(spec: AttentionSpec, borders: list[int]) -> Iterator[tuple[int, int, int]]:
    """The first row, the count and the length of each run of equal segments, such as an image's windows."""
    for length, run in groupby(pairwise(borders), lambda segment: segment[1] - segment[0]):
        if length:
            starts = [start for start, _ in run]
            group_size = max(1, _KEYS_AT_ONCE // (length * spec.kv_heads * spec.head_size))
            for index in range(0, len(starts), group_size):
                yield starts[index], min(group_size, len(starts) - index), length


def _is_fused(spec: AttentionSpec) -> bool:
    """Whether PyTorch has a kernel that never holds all the scores."""
    return not spec.soft_cap and not spec.has_sinks and spec.head_size % 8 == 0


def _attend(
    spec: AttentionSpec,
    scale: float,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Over [sequences, tokens, heads, head size]. `visible` is [sequences, queries, keys]."""
    group = spec.query_heads // spec.kv_heads
    # A group's heads become more queries, since the kernel that takes a mask cannot share keys between heads.
    queries = queries.unflatten(2, (spec.kv_heads, group)).transpose(1, 2).flatten(2, 3)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if visible is not None:
        visible = visible[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
    if spec.soft_cap or sinks is not None:
        scores = (queries.float() @ keys.float().mT).mul_(scale / (spec.soft_cap or 1))
        if spec.soft_cap:
            scores.tanh_().mul_(spec.soft_cap)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        output = scores.softmax(3).to(values.dtype) @ values
        if sinks is not None:
            # The share of the softmax that the sink leaves to the keys.
            row_sinks = sinks.view(spec.kv_heads, group).repeat(1, queries.shape[2] // group)
            output *= (scores.logsumexp(3) - row_sinks).sigmoid()[..., None]
    else:
        output = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    return torch.unflatten(output, 2, (-1, group)).transpose(1, 2).flatten(2, 3)
