"""What lives in a rank's process. The driver calls these methods, at first in this order."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.machine import release_free_memory
from octavo.config.rank import Place
from octavo.config.shortages import explaining_shortages
from octavo.executor.distributed import groups
from octavo.executor.distributed.launch import Seat
from octavo.executor.loading.memory import HostBudget
from octavo.executor.loading.plan import ModelPlan, plan_model
from octavo.executor.model_io import Outcome, Work
from octavo.executor.worker import Worker, WorkerReport
from octavo.ops.selection import device_of


class Rank:
    _worker: Worker

    @property
    def progress(self) -> int:
        """Another thread reads it while a call runs."""
        return self._worker.progress if hasattr(self, "_worker") else 0

    def open_meeting(self, folder: str | None) -> groups.Meeting:
        return groups.open_meeting(folder)

    def plan(self, arguments: EngineArgs, place: Place, seat: Seat) -> None:
        """Apart from `load`, so that no rank measures the memory while another is taking some."""
        with explaining_shortages():
            self._plan = _plan_rank(arguments, place, seat)
        self._host = HostBudget.measure(seat.sharers)

    def load(self, meeting: groups.Meeting) -> WorkerReport:
        with explaining_shortages():
            device = device_of(self._plan.choice)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            links = groups.join(meeting, self._plan.place, device)
            self._worker = Worker(self._plan, links.tensor, links.stages, self._host)
        return self._worker.report

    def allocate(self, block_count: int) -> None:
        with explaining_shortages():
            self._worker.allocate(block_count)

    def run(self, work: Work) -> Outcome:
        outcome = self._worker.run(work)
        # Copies, because a view would take all the logits along.
        outcome.raw_logits = {row: logits.to("cpu", copy=True) for row, logits in outcome.raw_logits.items()}
        return outcome

    def ping(self) -> None:
        """The reply shows that this rank takes calls."""

    def release_scratch(self) -> None:
        self._worker.release_scratch()
        release_free_memory()


def _plan_rank(arguments: EngineArgs, place: Place, seat: Seat) -> ModelPlan:
    # The driver has said all that planning has to say.
    logger.setLevel(logging.ERROR)
    plan = plan_model(replace(arguments, num_threads=None), place)
    logger.setLevel(logging.INFO if arguments.profile_ops else logging.WARNING)
    if seat.card is not None and plan.choice.cards and not plan.choice.is_interpreted:
        plan = plan.on_card(plan.choice.cards[seat.card].index)
    torch.set_num_threads(seat.thread_count)
    return replace(plan, arguments=replace(plan.arguments, num_threads=seat.thread_count))
