"""Calls the ranks that Ray holds, and notices when one is gone."""

from __future__ import annotations

import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from octavo.errors import EngineDeadError
from octavo.executor.distributed.cluster import RankAssignment, RankError

_PING_SECONDS = 0.5
# Ray is slow to give up on a node whose network has gone quiet.
_SILENCE_SECONDS = 10
_RELEASE_SECONDS = 3
_SERVING_METHODS = ("run", "ping", "release_scratch")
# The lines of Ray's errors that hold only its own ids.
_ID_LINES = ("class_name:", "actor_id:", "namespace:", "ip:", "pid:")


class _Call(NamedTuple):
    method: str
    reply: Future[bytes]
    result: Future[Any]


@dataclass
class RayRank:
    cluster: RayCluster
    actor: Any
    # Such as "Rank 1 on gpu-2 (10.0.0.2)".
    name: str
    assignment: RankAssignment
    pending: deque[_Call] = field(default_factory=deque)
    progress: int = 0
    collective_count: int = 0

    @property
    def pending_count(self) -> int:
        return len(self.pending)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self.cluster.call(self, method, pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))


class RayCluster:
    folder = None

    def __init__(
        self,
        members: Sequence[tuple[Any, str, RankAssignment]],
        release: Callable[[], None],
        on_death: Callable[[str], None],
    ) -> None:
        self.ranks = [RayRank(self, *member) for member in members]
        self._release, self._on_death = release, on_death
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self._reason = ""
        # Ranks that have a reply. Callers' callbacks may block, so they never run on Ray's thread.
        self._answered: queue.SimpleQueue[RayRank | None] = queue.SimpleQueue()
        self._watcher = threading.Thread(target=self._watch, name="octavo-ray-pings", daemon=True)
        threading.Thread(target=self._deliver, name="octavo-ray-replies", daemon=True).start()
        self._watcher.start()

    def call(self, rank: RayRank, method: str, request: bytes) -> Future[Any]:
        result: Future[Any] = Future()
        with self._lock:
            if self._has_ended.is_set():
                result.set_exception(EngineDeadError(self._reason))
                return result
            reply = _send(rank.actor.call, request)
            rank.pending.append(_Call(method, reply, result))
        reply.add_done_callback(lambda _: self._answered.put(rank))
        return result

    def close(self) -> None:
        self._end("The engine was shut down.", is_death=False)
        if threading.current_thread() is not self._watcher:
            self._watcher.join(_RELEASE_SECONDS)

    def _end(self, reason: str, *, is_death: bool = True) -> None:
        with self._lock:
            if self._has_ended.is_set():
                return
            self._reason = reason
            self._has_ended.set()
            results = [call.result for rank in self.ranks for call in rank.pending]
        self._answered.put(None)
        try:
            if is_death:
                self._on_death(reason)
        finally:
            for result in results:
                with suppress(InvalidStateError):
                    result.set_exception(EngineDeadError(reason))

    def _deliver(self) -> None:
        while (rank := self._answered.get()) is not None:
            # In the order of the calls, though a small reply may overtake a large one.
            while rank.pending and rank.pending[0].reply.done():
                call = rank.pending[0]
                try:
                    value, error = pickle.loads(call.reply.result())
                except Exception as failure:
                    self._end(describe_death(rank.name, failure))
                    return
                if isinstance(error, RankError):
                    # It may be a collective that lost its peer. Ray is slower to say so, and the peer is the cause.
                    self._ping_all()
                if self._has_ended.is_set():
                    return
                with suppress(InvalidStateError):
                    if error is None:
                        call.result.set_result(value)
                    else:
                        call.result.set_exception(error)
                with self._lock:
                    rank.pending.popleft()

    def _watch(self) -> None:
        try:
            while not self._has_ended.wait(_PING_SECONDS):
                self._ping_all()
        finally:
            # On this thread, because it blocks while the cluster's head is out of reach.
            self._release()

    def _ping_all(self) -> None:
        """Returns when every rank has answered, or the cluster has ended."""
        with self._lock:
            if self._has_ended.is_set():
                return
            pings = {_send(rank.actor.ping): rank for rank in self.ranks}
        # Counted in waits and not by the clock, so that a pause of this process is not held against a rank.
        silence = 0.0
        while pings and not self._has_ended.is_set():
            for ping in wait(pings, _PING_SECONDS).done:
                rank = pings.pop(ping)
                if error := ping.exception():
                    self._end(describe_death(rank.name, error))
                else:
                    rank.progress, rank.collective_count = ping.result()
            silence = 0.0 if self._is_starting() else silence + _PING_SECONDS
            if pings and silence >= _SILENCE_SECONDS:
                name = next(iter(pings.values())).name
                self._end(
                    f"{name} died: it has not answered for {_SILENCE_SECONDS} s. Its node or the network is down."
                )

    def _is_starting(self) -> bool:
        """Importing and loading may hold the GIL for long, and no request waits yet."""
        with self._lock:
            return any(call.method not in _SERVING_METHODS for rank in self.ranks for call in rank.pending)


def describe_death(name: str, error: BaseException) -> str:
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return f"{name} died: the connection to it broke. Its node has gone down, or its process was killed."
    lines = (line.strip() for line in str(error).splitlines())
    return f"{name} died: " + " ".join(line for line in lines if line and not line.startswith(_ID_LINES))


def _send(method: Any, *arguments: Any) -> Future[Any]:
    """Any failure is in the future."""
    reply: Future[Any] = Future()
    try:
        # Without a connection, a call would start a cluster of its own.
        if not ray.is_initialized():
            raise ConnectionError("this process has left the Ray cluster.")
        reply = method.remote(*arguments).future()
    except Exception as error:
        reply.set_exception(error)
    return reply
