"""The attributes that vLLM's outputs used to have."""

from __future__ import annotations

from typing import Any


class OldRequestMetrics:
    """Derived from `RequestStateStats`. Times are on `time.time`'s clock, and None until they are known."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float

    @property
    def first_scheduled_time(self) -> float | None:
        return self._wall_time(self.scheduled_ts)

    @property
    def first_token_time(self) -> float | None:
        return self._wall_time(self.first_token_ts)

    @property
    def last_token_time(self) -> float | None:
        return self._wall_time(self.last_token_ts)

    @property
    def time_in_queue(self) -> float | None:
        return self.scheduled_ts - self.queued_ts if self.scheduled_ts else None

    def _wall_time(self, moment: float) -> float | None:
        return self.arrival_time + self.first_token_latency + (moment - self.first_token_ts) if moment else None


class OldPoolingOutput:
    data: Any

    @property
    def embedding(self) -> list[float]:
        """The name under which vLLM 0.5 and 0.6 gave the vector."""
        return list(self.data.tolist())
