"""The interface between the driver and its ranks' processes, under `mp` and under Ray."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from octavo.errors import OctavoError


class RankError(OctavoError, RuntimeError):
    """A rank raised something unforeseen. The message holds its type, its own message and its traceback."""


@dataclass(frozen=True)
class RankAssignment:
    """What one rank may use of its machine."""

    # A position in `choice.gpus`. None is for whatever the process sees.
    gpu: int | None
    # The logical processors that the rank is bound to, if it is.
    cores: tuple[int, ...] | None
    thread_count: int
    # The number of ranks on this machine, which share its memory.
    local_rank_count: int


class RankHandle(Protocol):
    @property
    def assignment(self) -> RankAssignment: ...

    @property
    def name(self) -> str:
        """Its number and its place, for a message."""

    @property
    def progress(self) -> int:
        """Rises within a second of the `Rank`'s own count."""

    @property
    def collective_count(self) -> int:
        """The `Rank`'s own, as it was within a second of its last sign of life in a call."""

    @property
    def pending_count(self) -> int:
        """The calls that it has yet to answer."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the `Rank`, after those called before, and does not wait for it.

        A failure comes back as `portable_error` leaves it. Once any rank has died, every pending or later future fails
        with `EngineDeadError`.
        """


class Cluster(Protocol):
    @property
    def ranks(self) -> Sequence[RankHandle]: ...

    @property
    def folder(self) -> str | None:
        """Private to these ranks, if they are all on this machine."""

    def close(self) -> None:
        """Kills what does not stop. Any thread may call this, any number of times."""


def portable_error(error: BaseException, number: int) -> OctavoError:
    """What the driver is sent for an error in rank `number`. A foreign error might not survive pickling."""
    for kind in type(error).__mro__:
        if kind.__module__ == OctavoError.__module__:
            return error if type(error) is kind else kind(str(error))  # type: ignore[return-value]
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RankError(f"{type(error).__name__}: {error}\n\nIn rank {number}:\n{trace}")
