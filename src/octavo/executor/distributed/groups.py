"""A rank's links: to the ranks that share its layers, and to the stages before and after it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo.common.logs import logger
from octavo.config.rank import ParallelRank
from octavo.errors import ConfigurationError
from octavo.executor.distributed import shared_memory
from octavo.executor.distributed.rendezvous import Connector, Rendezvous, open_rendezvous
from octavo.executor.stage_link import HIDDEN_TAG, RECEIVER, SENDER, StageLink, StagePair

__all__ = ["Links", "Rendezvous", "join", "open_rendezvous"]

_SHARING_VARIABLE = "OCTAVO_SHARED_MEMORY"
# Larger tables go through in pieces of half of this, which stay in the processor's cache.
_SHARED_BYTES_PER_RANK = 512 << 10
# That memory starts with a header for each rank, whose first word counts its rounds. See csrc/runtime/exchange.h.
_HEADER_WORDS = 8


class Group(ABC):
    shared_memory: NDArray[np.uint8] | None = None

    def __init__(self, backend: Any, rank: int, size: int) -> None:
        self._backend = backend
        self.rank = rank
        self.size = size
        self._call_count = 0

    @property
    def collective_count(self) -> int:
        """How many this rank has begun, with those that the native kernels count in the shared memory."""
        memory = self.shared_memory
        return self._call_count + (0 if memory is None else int(memory.view(np.uint64)[_HEADER_WORDS * self.rank]))

    @abstractmethod
    def sum(self, table: Tensor) -> Tensor: ...

    def join_columns(self, table: Tensor, widths: Sequence[int]) -> Tensor:
        if len(widths) != self.size or table.shape[1] != widths[self.rank]:
            raise ValueError(
                f"Rank {self.rank} of {self.size} has {table.shape[1]} columns, but the widths are {widths}."
            )
        parts = self._gather(functional.pad(table, (0, max(widths) - table.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _gather(self, table: Tensor) -> Tensor:
        """[ranks, rows, width]"""
        parts = table.new_empty((self.size, *table.shape))
        self._call_count += 1
        if table.numel():
            self._backend._allgather_base(parts.view(-1), table.contiguous().view(-1)).wait()
        return parts


class GpuGroup(Group):
    """Uses NCCL, where `wait` blocks the GPU's stream and not the host. So a CUDA graph can record these."""

    def sum(self, table: Tensor) -> Tensor:
        table = table.contiguous()
        self._call_count += 1
        if table.numel():
            self._backend.allreduce([table]).wait()
        return table


class HostGroup(Group):
    """Uses gloo. It sums in rank order, because gloo's all-reduce adds in an order that depends on position."""

    def sum(self, table: Tensor) -> Tensor:
        first, *others = self._gather(table)
        total: Tensor = first.float()
        for part in others:
            total += part
        return total.to(table.dtype)


@dataclass(frozen=True)
class Links:
    tensor: Group | None
    stages: StageLink | None


def join(rendezvous: Rendezvous, parallel_rank: ParallelRank, device: torch.device) -> Links:
    """Returns once this rank's neighbours have joined too. A GPU must be the thread's current device."""
    if parallel_rank.is_alone:
        return Links(None, None)
    connector = Connector(rendezvous)
    return Links(
        _join_tensor_group(connector, parallel_rank, device) if parallel_rank.tensor_size > 1 else None,
        _join_stages(connector, parallel_rank, device) if parallel_rank.stage_count > 1 else None,
    )


def _join_tensor_group(connector: Connector, parallel_rank: ParallelRank, device: torch.device) -> Group:
    name, rank, size = f"stage-{parallel_rank.stage}", parallel_rank.tensor_rank, parallel_rank.tensor_size
    if device.type == "cuda":
        gpus = GpuGroup(connector.nccl(name, rank, size), rank, size)
        # NCCL connects at first use. That must not fall into a graph's recording, nor take memory meant for the cache.
        gpus.join_columns(gpus.sum(torch.zeros((1, 1), device=device)), [1] * size)
        return gpus
    may_share = _may_share_memory()
    group = HostGroup(connector.gloo(name, rank, size), rank, size)
    group.shared_memory = _share_memory(group, connector.store(name), may_share)
    if group.shared_memory is None and may_share and connector.is_local and rank == 0:
        logger.warning("the ranks cannot share memory, so they add up their results over loopback, which is slower")
    return group


def _may_share_memory() -> bool:
    text = os.environ.get(_SHARING_VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise ConfigurationError(f"{_SHARING_VARIABLE} must be 0 or 1, but is {text!r}.")
    return text != "0"


def _share_memory(group: Group, store: Any, may_share: bool) -> NDArray[np.uint8] | None:
    """The ranks share a machine if they can all attach to the first one's memory. Host names prove nothing."""
    size = group.size * _SHARED_BYTES_PER_RANK
    with ExitStack() as stack:
        if group.rank == 0:
            address = ""
            with suppress(OSError):
                address = stack.enter_context(shared_memory.create(size))
            store.set("memory", address)
        address = store.get("memory").decode()
        memory = shared_memory.attach(address, size) if address and may_share else None
        absent = group.sum(torch.full((1, 1), float(memory is None)))
    return None if absent else memory


def _join_stages(connector: Connector, parallel_rank: ParallelRank, device: torch.device) -> StageLink:
    def pair(receiving_stage: int, role: int) -> StagePair:
        name = f"into-stage-{receiving_stage}/rank-{parallel_rank.tensor_rank}"
        host = connector.gloo(name, role, 2)
        if device.type != "cuda":
            return StagePair(host, host)
        gpus = connector.nccl(name, role, 2)
        # NCCL connects at first use, and would make the first send wait for the next stage.
        (gpus.send if role == SENDER else gpus.recv)([torch.zeros(1, device=device)], 1 - role, HIDDEN_TAG).wait()
        return StagePair(gpus, host)

    before = None if parallel_rank.is_first_stage else pair(parallel_rank.stage, RECEIVER)
    after = None if parallel_rank.is_last_stage else pair(parallel_rank.stage + 1, SENDER)
    return StageLink(before, after, device, parallel_rank.stage_count)
