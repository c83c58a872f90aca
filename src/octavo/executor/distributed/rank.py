"""What lives in a rank's process. The driver calls these methods, at first in this order."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.machine import release_free_memory
from octavo.config.rank import ParallelRank
from octavo.config.shortages import explaining_shortages
from octavo.executor.distributed import groups
from octavo.executor.distributed.cluster import RankAssignment
from octavo.executor.loading.memory import HostBudget
from octavo.executor.loading.plan import ModelPlan, plan_model
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.worker import Worker, WorkerReport
from octavo.ops.hardware import Gpu
from octavo.ops.notes import Note
from octavo.ops.selection import device_of


class Rank:
    _worker: Worker
    _links = groups.Links(None, None)

    @property
    def progress(self) -> int:
        """Another thread reads it while a call runs."""
        return self._worker.progress if hasattr(self, "_worker") else 0

    @property
    def collective_count(self) -> int:
        """How many it has begun. Another thread reads this too."""
        return 0 if self._links.tensor is None else self._links.tensor.collective_count

    def open_rendezvous(self, folder: str | None) -> groups.Rendezvous:
        return groups.open_rendezvous(folder)

    def plan(self, arguments: EngineArgs, parallel_rank: ParallelRank, assignment: RankAssignment) -> Gpu | None:
        """Separate from `load`, so that no rank measures the memory while another is taking some."""
        with explaining_shortages():
            self._plan = _plan_rank(arguments, parallel_rank, assignment)
        self._host = HostBudget.measure(assignment.local_rank_count)
        choice = self._plan.choice
        return choice.gpus[assignment.gpu or 0] if choice.gpus and not choice.is_interpreted else None

    def choose(self, own: Gpu | None, oldest: Gpu | None) -> tuple[Note, ...]:
        if own is not None and oldest is not None:
            self._plan = self._plan.on_gpu(own.index, oldest)
        return self._plan.choice.notes

    def connect(self, rendezvous: groups.Rendezvous) -> None:
        with explaining_shortages():
            device = device_of(self._plan.choice)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._links = groups.join(rendezvous, self._plan.parallel_rank, device)

    def load(self) -> None:
        with explaining_shortages():
            self._worker = Worker(self._plan, self._links.tensor, self._links.stages, self._host)

    def measure(self) -> WorkerReport:
        with explaining_shortages():
            return self._worker.measure()

    def allocate(self, block_count: int) -> None:
        with explaining_shortages():
            self._worker.allocate(block_count)

    def run(self, model_input: ModelInput) -> ModelOutput:
        model_output = self._worker.run(model_input)
        # Copies, because a view would take all the logits along.
        model_output.raw_logits = {row: logits.to("cpu", copy=True) for row, logits in model_output.raw_logits.items()}
        return model_output

    def ping(self) -> None:
        """The reply shows that this rank takes calls."""

    def release_scratch(self) -> None:
        self._worker.release_scratch()
        release_free_memory()


def _plan_rank(arguments: EngineArgs, parallel_rank: ParallelRank, assignment: RankAssignment) -> ModelPlan:
    # The driver has already logged the messages of planning.
    logger.setLevel(logging.ERROR)
    plan = plan_model(replace(arguments, num_threads=None), parallel_rank)
    logger.setLevel(logging.INFO if arguments.profile_ops else logging.WARNING)
    torch.set_num_threads(assignment.thread_count)
    return replace(plan, arguments=replace(plan.arguments, num_threads=assignment.thread_count))
