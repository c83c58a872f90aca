"""Records CUDA graphs, and leaves PyTorch as it was if that fails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

Results: TypeAlias = Tensor | tuple[Tensor, ...]


class Recorder(Protocol):
    def record(self, run: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """A function that does again all that `run` does on the GPU, and the tensors that it fills."""


class CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Graphs run one at a time, so they share their working memory.
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch's default one belongs to whichever GPU recorded first in the process.
        self._stream = torch.cuda.Stream(device)

    def record(self, run: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        try:
            return self._capture(run)
        except Exception:
            self._recover()
            raise

    def _capture(self, run: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """After a failure, `torch.cuda.graph` would leave the thread on the stream of the capture."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            # The user's other threads may be using the GPU.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = run()
            except BaseException:
                # Its error says only that there was an earlier one.
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay, result

    def _recover(self) -> None:
        # Up to PyTorch 2.12, a capture that ends in an error leaves the allocator waiting for its end.
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self._device.index, self._pool)
        self._pool = torch.cuda.graph_pool_handle()
        # The default generator gives no random numbers until some capture has ended well. The first launch may
        # report the failed capture's error once more.
        with suppress(RuntimeError):
            torch.zeros(1, device=self._device).add_(1)
        with suppress(RuntimeError):
            self._capture(lambda: torch.zeros(1, device=self._device))
        self._pool = torch.cuda.graph_pool_handle()
