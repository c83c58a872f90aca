"""Limits how long ranks wait for each other, and finds the one that they wait for.

A back end's own limit would miss the waits in a CUDA graph or in shared memory, and blame the rank that waits.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence

from octavo.executor.distributed.cluster import RankHandle

# A stall is counted in polls and not by the clock, so that a pause of the whole process counts only once.
_POLLS = 20


class StallLimit:
    def __init__(
        self, replicas: Sequence[Sequence[RankHandle]], tensor_size: int, seconds: int, on_stall: Callable[[str], None]
    ) -> None:
        """`on_stall` is called once, when a replica has had work and none of its ranks has advanced for `seconds`."""
        # Ranks that plan or read weights wait for nobody, and may take any time.
        self.is_suspended = True
        self._replicas, self._tensor_size, self._seconds, self._on_stall = replicas, tensor_size, seconds, on_stall
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch, name="octavo-rank-stalls", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        polls: Counter[tuple[int, int]] = Counter()
        while not self._is_closed.wait(self._seconds / _POLLS):
            counts = [
                (number, sum(rank.progress for rank in ranks))
                for number, ranks in enumerate(self._replicas)
                if not self.is_suspended and any(rank.pending_count for rank in ranks)
            ]
            polls = Counter({seen: polls[seen] + 1 for seen in counts})
            for (number, _), times in polls.items():
                if times > _POLLS:
                    self._on_stall(self._describe(self._replicas[number]))
                    return

    def _describe(self, ranks: Sequence[RankHandle]) -> str:
        """A rank waits for the stages before it, and for the peers that have yet to reach its collective."""
        places = [
            (-rank.pending_count, index // self._tensor_size, rank.collective_count) for index, rank in enumerate(ranks)
        ]
        last = [rank.name for rank, place in zip(ranks, places, strict=True) if place == min(places)]
        remedy = "Raise --distributed-timeout-seconds if that is only slow."
        if len(last) == 1:
            return f"{last[0]} has made no progress for {self._seconds} s, and is the furthest behind. {remedy}"
        return (
            f"{' and '.join(last)} have stood at the same collective for {self._seconds} s. Check the link between "
            f"them: on GPUs, NCCL_DEBUG=INFO shows it, and NCCL_P2P_DISABLE=1 avoids a broken one. {remedy}"
        )
