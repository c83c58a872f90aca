"""Paged attention by FlashInfer, for prefill and decode. The host plans each step before the layers run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from octavo.ops.choice import Kernel
from octavo.ops.cuda.flashinfer_calls import Decode, LayerKind, PageTable, Prefill, Wrapper, workspace_bytes
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.torch_cache import CudaAttention
from octavo.ops.cuda.upload import upload
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm, PagedAttention

# The workspace is made before any graph, so it allows for the most sequences that one can have.
_LARGEST_GRAPH = 512


class FlashInferSteps:
    """One for each engine."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._workspace = torch.zeros(0, dtype=torch.uint8, device=target.device)
        self._plans: dict[LayerKind, _Plans] = {}

    def attention(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = (), *, rope: Kernel
    ) -> PagedAttention:
        """`rope` is the kernel that rotates the heads and writes the cache."""
        kind = LayerKind(spec, self._target.dtype, cache.dtype, cache.block_size, cache.group)
        if kind not in self._plans:
            size = workspace_bytes(spec, self._target.multiprocessor_count, _LARGEST_GRAPH)
            if size > len(self._workspace):
                self._workspace = self._workspace.new_zeros(size)
            self._plans[kind] = _Plans(self._workspace, kind)
        return _FlashInferAttention(self._target, spec, cache, head_norms, self._plans[kind], rope)

    def plan(self, host: Batch, graph_size: int | None = None) -> None:
        """Comes before each forward pass, outside any graph. `host` holds arrays.

        With `graph_size`, it is a decode batch padded to that many sequences. The first pass of each size must run
        outside a graph too, over the buffers that the graph will read.
        """
        for plans in self._plans.values():
            plans.plan(host, graph_size)


class _Plans:
    """The wrappers that the layers of one kind share."""

    def __init__(self, workspace: Tensor, kind: LayerKind) -> None:
        self._workspace, self._kind = workspace, kind
        self._graphs: dict[int, Decode] = {}
        # Graphs run one at a time, so they can read their page ids from one place.
        self._graph_page_ids = workspace.new_empty(0, dtype=torch.int32)
        self._first_of_its_size: PageTable | None = None
        self._token_count = 0
        self._parts: list[tuple[Wrapper, slice]] = []

    @cached_property
    def _prefill(self) -> Prefill:
        return Prefill(self._workspace, self._kind)

    @cached_property
    def _decode(self) -> Decode:
        return Decode(self._workspace, self._kind)

    def plan(self, host: Batch, graph_size: int | None) -> None:
        self._parts, self._first_of_its_size, self._token_count = [], None, 0
        count, token_count = len(host.sequence_lengths), int(host.query_starts[-1])
        if graph_size is None:
            # The prefill kernel takes any mix, but sizes its tiles by the mean count of queries.
            decoding = int(np.append(np.diff(host.query_starts) == 1, False).argmin())
            if decoding:
                self._add_part(self._decode, self._table(host, 0, decoding), 0)
            if decoding < token_count:
                self._add_part(self._prefill, self._table(host, decoding, count), decoding)
        elif not count == token_count == graph_size:
            raise ValueError(f"A graph for {graph_size} sequences cannot take {count}, with {token_count} tokens.")
        elif graph_size in self._graphs:
            self._add_part(self._graphs[graph_size], self._table(host, 0, count), 0)
        else:
            self._first_of_its_size = self._table(host, 0, count)
        self._token_count = token_count

    def parts(self, batch: Batch, size: int) -> list[tuple[Wrapper, slice]]:
        """The planned wrappers, each with its part of the batch's `size` tokens."""
        if size != self._token_count:
            raise RuntimeError(f"A step of {size} tokens ran on a plan for {self._token_count}. Call `plan` first.")
        if self._first_of_its_size is not None:
            # Only the graph's own buffer tells how many pages a later batch may have.
            group_count = (len(batch.block_starts) - 1) // size
            if len(self._graph_page_ids) < (page_count := len(batch.block_ids) // group_count):
                self._graph_page_ids = batch.block_ids.new_zeros(page_count)
            self._graphs[size] = Decode(self._workspace, self._kind, (size, self._graph_page_ids))
            self._add_part(self._graphs[size], self._first_of_its_size, 0)
            self._first_of_its_size = None
        return self._parts

    def _add_part(self, wrapper: Prefill | Decode, table: PageTable, first_row: int) -> None:
        wrapper.plan(table)
        self._parts.append((wrapper, slice(first_row, first_row + int(table.query_starts[-1]))))

    def _table(self, host: Batch, start: int, end: int) -> PageTable:
        """For those sequences, without the blocks that they hold in advance or that their window has left behind.

        FlashInfer masks keys before the window but may read their values, and a NaN there would reach the result.
        """
        size, window, lengths = self._kind.block_size, self._kind.spec.window, host.sequence_lengths[start:end]
        first_blocks = host.group_block_starts(self._kind.cache_group)[start:end]
        if window:
            first_queries = lengths - np.diff(host.query_starts[start : end + 1])
            skipped = np.maximum(first_queries + 1 - window, 0) // size
            first_blocks, lengths = first_blocks + skipped, lengths - skipped * size
        counts = -(-lengths // size)
        page_starts = np.append(0, counts.cumsum())
        indices = np.arange(page_starts[-1]) + np.repeat(first_blocks - page_starts[:-1], counts)
        return PageTable(
            torch.tensor(host.query_starts[start : end + 1] - host.query_starts[start], dtype=torch.int32),
            torch.tensor(page_starts, dtype=torch.int32),
            upload(host.block_ids[indices], np.int32, self._workspace.device),
            torch.tensor(lengths - np.maximum(counts - 1, 0) * size, dtype=torch.int32),
        )


class _FlashInferAttention(CudaAttention):
    def __init__(
        self,
        target: Target,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm],
        plans: _Plans,
        rope: Kernel,
    ) -> None:
        super().__init__(target, spec, cache, head_norms)
        self._plans = plans
        self._rope: Callable[..., Tensor] | None = None
        if rope == "triton":
            from octavo.ops.cuda.triton_rope import TritonRope

            self._rope = partial(TritonRope(target, spec, head_norms).rotate_into_cache, cache=cache)
        elif rope == "nvrtc":
            from octavo.ops.cuda.nvrtc_attention import NvrtcRope

            self._rope = NvrtcRope(target, spec, cache, head_norms)

    def write(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        slots = batch.group_slots(self._cache_spec.group, len(qkv))
        if self._rope is None:
            return self._cache.write(qkv, angles, slots).contiguous()
        return self._rope(qkv, angles, slots, *self._cache.pages)

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        parts, pages = self._plans.parts(batch, len(queries)), self._cache.pages
        output = torch.empty_like(queries)
        for wrapper, rows in parts:
            wrapper.run(queries[rows], pages, self._cache_spec, output[rows])
        return output.flatten(1)
