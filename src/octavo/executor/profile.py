"""Logs each op's share of a step."""

from __future__ import annotations

import time

from octavo.common.logs import logger
from octavo.executor.model_io import ModelInput
from octavo.ops.interface import Ops

_REPORT_SECONDS = 10


class OpProfile:
    """Reports when the engine runs out of work, and every ten seconds until then."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._step_count = self._token_count = 0
        self._start_time = 0.0
        self._before: dict[str, float] = {}

    def step_starts(self, model_input: ModelInput) -> None:
        now = time.perf_counter()
        if self._step_count and (not model_input.chunks or now - self._start_time > _REPORT_SECONDS):
            self._report(now - self._start_time)
            self._step_count = self._token_count = 0
        if model_input.chunks:
            if not self._step_count:
                self._start_time, self._before = time.perf_counter(), self._ops.seconds_by_op()
            self._step_count += 1
            self._token_count += len(model_input.batch.token_ids)

    def _report(self, seconds: float) -> None:
        spent = {name: total - self._before.get(name, 0) for name, total in self._ops.seconds_by_op().items()}
        rows = [*sorted(spent.items(), key=lambda row: -row[1]), ("outside the ops", seconds - sum(spent.values()))]
        logger.info(
            "%d steps of %.1f tokens took %.2f ms each\n%s",
            self._step_count,
            self._token_count / self._step_count,
            1000 * seconds / self._step_count,
            "\n".join(
                f"  {name:16} {1000 * own / self._step_count:9.3f} ms {own / seconds:6.1%}" for name, own in rows
            ),
        )
