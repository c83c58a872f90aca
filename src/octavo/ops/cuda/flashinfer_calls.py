"""Every call into FlashInfer, for the versions in `FLASHINFER_RANGE`. Its import is slow, and waits for first use."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.interface import AttentionSpec, CacheSpec

# FlashInfer's own kernels, which run on every GPU from sm_75. "auto" may turn to cuDNN, or compile others mid-run.
_BACKEND = "fa2"
# Pages are [tokens, heads, head size].
_LAYOUT = "NHD"
_ADVISED_WORKSPACE_BYTES = 128 << 20


@dataclass(frozen=True)
class LayerKind:
    """All that a plan depends on, beside the batch."""

    spec: AttentionSpec
    query_dtype: torch.dtype
    cache_dtype: torch.dtype
    block_size: int
    cache_group: int


class PageTable(NamedTuple):
    """In int32. What the planner reads is on the host, so that planning never waits for the GPU."""

    query_starts: Tensor
    page_starts: Tensor
    # On the GPU. Only pages that hold tokens, since FlashInfer takes a sequence's length from their count.
    page_ids: Tensor
    # From 1 to the block size, or 0 for a sequence with no pages.
    last_page_lengths: Tensor


def workspace_bytes(spec: AttentionSpec, multiprocessor_count: int, largest_graph: int) -> int:
    """For the partial results of split keys. Release 0.7.0 sets aside a whole tile of them for every query head."""
    group = spec.query_heads // spec.kv_heads
    # Prefill splits into two tiles of 128 rows for each multiprocessor. A graph has a tile for each sequence.
    prefill_rows = 2 * multiprocessor_count // spec.kv_heads * 128
    graph_rows = largest_graph * (16 if group <= 16 else -(-group // 128) * 128)
    needed = spec.query_heads * max(prefill_rows, graph_rows) * (spec.head_size + 1) * 4
    return max(needed + 1024, _ADVISED_WORKSPACE_BYTES)


class Wrapper:
    """Planned once a step, and then run by every layer of its kind."""

    def __init__(self, wrapper: Any, kind: LayerKind) -> None:
        self._wrapper = wrapper
        spec = kind.spec
        self._options = {
            "num_qo_heads": spec.query_heads,
            "num_kv_heads": spec.kv_heads,
            "page_size": kind.block_size,
            "sm_scale": spec.scale,
            # It does not count the token itself.
            "window_left": spec.window - 1 if spec.window else -1,
            "logits_soft_cap": spec.soft_cap,
            "q_data_type": kind.query_dtype,
            "kv_data_type": kind.cache_dtype,
        }
        self._head_size = spec.head_size

    def run(self, queries: Tensor, pages: tuple[Tensor, Tensor], cache: CacheSpec, output: Tensor) -> None:
        self._wrapper.run(queries, pages, k_scale=float(cache.key_scale), v_scale=float(cache.value_scale), out=output)


class Prefill(Wrapper):
    def __init__(self, workspace: Tensor, kind: LayerKind) -> None:
        make = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
        super().__init__(make(workspace, kv_layout=_LAYOUT, backend=_BACKEND), kind)

    def plan(self, table: PageTable) -> None:
        self._wrapper.plan(
            qo_indptr=table.query_starts,
            paged_kv_indptr=table.page_starts,
            paged_kv_indices=table.page_ids,
            paged_kv_last_page_len=table.last_page_lengths,
            head_dim_qk=self._head_size,
            causal=True,
            **self._options,
        )


class Decode(Wrapper):
    def __init__(self, workspace: Tensor, kind: LayerKind, graph: tuple[int, Tensor] | None = None) -> None:
        """`graph` is the count of sequences in a CUDA graph, and the buffer from which it reads page ids."""
        device, buffers = workspace.device, {}
        if graph is not None:
            buffers = {
                "paged_kv_indptr_buffer": torch.zeros(graph[0] + 1, dtype=torch.int32, device=device),
                "paged_kv_indices_buffer": graph[1],
                "paged_kv_last_page_len_buffer": torch.zeros(graph[0], dtype=torch.int32, device=device),
            }
        wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
            workspace,
            kv_layout=_LAYOUT,
            use_cuda_graph=graph is not None,
            # The other kernel takes only some ratios of query heads to KV heads, and not Qwen2.5-7B's 7.
            use_tensor_cores=True,
            backend=_BACKEND,
            **buffers,
        )
        if graph is not None:
            # The default is 8 MiB for each graph, on the GPU and pinned. A schedule takes 13 bytes for each tile, of
            # which there are two a multiprocessor or a few a sequence, and 8 bytes for each sequence.
            schedule = torch.zeros((64 << 10) + 256 * graph[0], dtype=torch.uint8, device=device)
            wrapper.reset_workspace_buffer(workspace, schedule)
        super().__init__(wrapper, kind)
        self._device = device
        self._last_upload: torch.cuda.Event | None = None

    def plan(self, table: PageTable) -> None:
        # Unlike prefill, it stages each schedule in one pinned buffer, and does not wait for the last to be read.
        if self._last_upload is not None:
            self._last_upload.synchronize()
        self._wrapper.plan(
            indptr=table.page_starts,
            indices=table.page_ids,
            last_page_len=table.last_page_lengths,
            head_dim=self._head_size,
            **self._options,
        )
        if self._device.type == "cuda":
            self._last_upload = torch.cuda.current_stream(self._device).record_event()


def sample(probabilities: Tensor, top_k: Tensor | None, top_p: Tensor, seed: int) -> Tensor:
    """A token for each row, after top_k (int32) and then top_p (float32), without sorting."""
    sampling = import_module("flashinfer.sampling")
    if top_k is not None:
        probabilities = sampling.top_k_renorm_probs(probabilities, top_k)
    tokens: Tensor = sampling.top_p_sampling_from_probs(probabilities, top_p, seed=seed, offset=0)
    return tokens
