"""Runs the installed FlashInfer without a GPU.

Its own Python runs: the signatures, the checks, the defaults and the buffers of its graph mode. Only the compiled
kernels are replaced, by PyTorch that works from nothing but the arguments that would reach them.
"""

import ast
import inspect
import os
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from octavo.ops.hardware import read_environment
from octavo.ops.kernel_choice import GpuKernels, flashinfer_obstacle
from tests.support.cuda import HAS_GPU


@contextmanager
def fake_flashinfer(capability=80):
    """Within it, engines may choose FlashInfer. With a GPU, its real kernels run.

    Gives the count of calls to "prefill", "decode", "graph" (decode in graph mode) and "sample".
    """
    if find_spec("flashinfer") is None:
        pytest.skip("needs FlashInfer, which `make test` installs on Linux from Python 3.11")
    if HAS_GPU:
        environment = read_environment()
        if obstacle := flashinfer_obstacle(environment, environment.gpus[0]):
            pytest.skip(obstacle)
    flashinfer, calls = _import_flashinfer(), Counter()
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            _replace_kernels(patch, flashinfer, capability)
            patch.setattr(GpuKernels, "_flashinfer_obstacle", None)
        _watch_calls(patch, flashinfer, calls)
        yield calls


@cache
def _import_flashinfer():
    # Its import starts a log in the home folder, where a GPU's compiled kernels are worth keeping too.
    with tempfile.TemporaryDirectory() as folder:
        with nullcontext() if HAS_GPU else mock.patch.dict(os.environ, FLASHINFER_WORKSPACE_BASE=folder):
            import flashinfer
        return flashinfer


def _watch_calls(patch, flashinfer, calls):
    def watch(owner, name, label=None, signature_of=None):
        function, signature = getattr(owner, name), inspect.signature(getattr(owner, signature_of or name))

        def call(*arguments, **options):
            bound = signature.bind(*arguments, **options).arguments
            loose = [key for key in bound if signature.parameters[key].kind.name.startswith("VAR_")]
            assert not loose, f"{name} has no name for {[bound[key] for key in loose]}"
            if label:
                calls["graph" if getattr(arguments[0], "is_cuda_graph_enabled", False) else label] += 1
            return function(*arguments, **options)

        patch.setattr(owner, name, call)

    prefill, decode = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper
    watch(prefill, "plan")
    watch(prefill, "run", "prefill")
    # This `plan` takes any keyword.
    watch(decode, "plan", signature_of="_plan_impl")
    watch(decode, "run", "decode")
    watch(flashinfer.sampling, "top_p_sampling_from_probs", "sample")


def _replace_kernels(patch, flashinfer, capability):
    names = _kernel_parameters(flashinfer.prefill.get_batch_prefill_module)
    for module in (flashinfer.prefill, flashinfer.decode):
        patch.setattr(module, "torch", _TorchWithoutGpu())
        patch.setattr(module, "get_batch_prefill_module", lambda *build: _AttentionKernel(names, capability, *build))
        patch.setattr(module, "get_compute_capability", lambda device: divmod(capability, 10))
        patch.setattr(module, "device_support_pdl", lambda device: False)
    patch.setattr(flashinfer.sampling, "get_sampling_module", _SamplingKernels)
    patch.setattr(flashinfer.sampling, "_get_row_states_buffer", lambda *arguments: None, raising=False)
    patch.setattr(_AttentionKernel, "graphs", {})


@cache
def _kernel_parameters(builder):
    tree = ast.parse(inspect.getsource(builder))
    [function] = [node for node in ast.walk(tree) if getattr(node, "name", None) == "paged_run"]
    return [parameter.arg for parameter in function.args.args]


class _TorchWithoutGpu:
    """There is no pinned memory, and nothing to wait for."""

    cuda = SimpleNamespace(
        device=lambda device: nullcontext(),
        current_stream=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        Event=lambda **options: SimpleNamespace(query=lambda: True, record=lambda stream: None),
    )

    def empty(self, *shape, pin_memory=False, **options):
        return torch.empty(*shape, **options)

    def __getattr__(self, name):
        return getattr(torch, name)


class _AttentionKernel:
    """One build of the FA2 kernel, which serves prefill and decode on tensor cores."""

    # For each schedule buffer in graph mode, the addresses that a graph would have recorded.
    graphs = None

    def __init__(self, names, capability, backend, query, cache, output, index, head_size, _, rope, window, cap, *rest):
        assert (backend, index, rope) == ("fa2", torch.int32, 0)
        assert query == output and query in (torch.float16, torch.bfloat16)[: 2 if capability >= 80 else 1]
        assert cache in (query, torch.float8_e4m3fn, torch.float8_e5m2)
        assert head_size in (64, 128, 256, 512)
        self._names, self._head_size, self._has_window, self._has_cap = names, head_size, window, cap

    def plan(self, workspace, schedule, pinned, query_starts, page_starts, lengths, rows, count, *settings):
        query_heads, kv_heads, page_size, is_graph = settings[:4]
        assert all(part.dtype == torch.int32 for part in (query_starts, page_starts, lengths))
        assert count > 0 and workspace.dtype == torch.uint8
        if is_graph:
            # As scheduler.cuh lays it out, on a GPU with 256 multiprocessors.
            tiles = max(2 * 256 // kv_heads, count * -(-query_heads // kv_heads // 16))
            assert min(schedule.nbytes, pinned.nbytes) >= 13 * tiles + 8 * (count + 1) + 128
        return SimpleNamespace(
            query_starts=query_starts.tolist(),
            page_starts=page_starts.tolist(),
            lengths=lengths.tolist(),
            query_heads=query_heads,
            page_shape=(page_size, kv_heads, self._head_size),
            is_graph=is_graph,
        )

    def paged_run(self, *arguments):
        run = SimpleNamespace(**dict(zip(self._names, arguments, strict=False)))
        plan, keys, values = run.plan_info_vec, run.paged_k_cache, run.paged_v_cache
        tables = (run.qo_indptr, run.paged_kv_indptr, run.paged_kv_indices, run.paged_kv_last_page_len)
        assert all(table.dtype == torch.int32 and table.is_contiguous() for table in tables)
        if plan.is_graph:
            addresses = [table.data_ptr() for table in (*tables, run.float_workspace_buffer)]
            assert self.graphs.setdefault(run.int_workspace_buffer, addresses) == addresses
        query_starts, page_starts, page_ids, last_lengths = (table.tolist() for table in tables)
        assert (query_starts, page_starts) == (plan.query_starts, plan.page_starts)
        assert run.layout == 0 and keys.shape[1:] == values.shape[1:] == plan.page_shape
        assert run.q.shape == run.o.shape == (query_starts[-1], plan.query_heads, self._head_size)
        assert keys.stride() == values.stride() and keys.stride(3) == run.q.stride(2) == 1 and run.o.is_contiguous()

        page_size = plan.page_shape[0]
        for index, (start, end) in enumerate(pairwise(query_starts)):
            pages = page_ids[page_starts[index] : page_starts[index + 1]]
            if not pages:
                run.o[start:end] = 0
                continue
            length = (len(pages) - 1) * page_size + last_lengths[index]
            assert 1 <= last_lengths[index] <= page_size and length == plan.lengths[index] and min(pages) >= 0
            own = [torch.cat([part[page].float() for page in pages])[:length] for part in (keys, values)]
            run.o[start:end] = self._attend(run, run.q[start:end].float(), *own)

    def _attend(self, run, queries, keys, values):
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * run.sm_scale
        if self._has_cap:
            scores = run.logits_soft_cap * torch.tanh(scores / run.logits_soft_cap)
        # The last query lines up with the last key.
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        if run.mask_mode == 1:
            scores = scores.masked_fill(behind < 0, -torch.inf)
        if self._has_window:
            scores = scores.masked_fill(behind > run.window_left, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), values)


class _SamplingKernels:
    def top_k_renorm_probs(self, probabilities, top_k, *rest, **options):
        self._check(probabilities, top_k, torch.int32)
        least = probabilities.sort(descending=True).values.gather(1, top_k[:, None].long() - 1)
        kept = probabilities * (probabilities >= least)
        return kept / kept.sum(1, keepdim=True)

    def top_p_sampling_from_probs(self, probabilities, rows, top_p, _, deterministic, generator, seed, offset, *rest):
        self._check(probabilities, top_p, torch.float32)
        assert rows is None and offset is not None and 0 <= seed < 2**63
        # A token is accepted if those that are likelier have less than top_p between them.
        ranked = probabilities.sort(descending=True).values
        count = (ranked.cumsum(1) - ranked < top_p[:, None]).sum(1, keepdim=True)
        kept = probabilities * (probabilities >= ranked.gather(1, count - 1))
        return kept.multinomial(1, generator=torch.Generator().manual_seed(seed % (2**32 - 1)))[:, 0].int()

    def _check(self, probabilities, setting, dtype):
        assert probabilities.dtype == torch.float32 and probabilities.is_contiguous()
        torch.testing.assert_close(probabilities.sum(1), torch.ones(len(probabilities)), atol=1e-4, rtol=0)
        assert setting.dtype == dtype and setting.shape == probabilities.shape[:1] and setting.is_contiguous()
        assert (setting > 0).all()
