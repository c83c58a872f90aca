"""Limits the sequences and the memory of all unfinished requests, and picks a thread pool for their work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from octavo.config.machine import available_memory
from octavo.engine.input_processor import Request
from octavo.engine.thread_pools import PoolName, ThreadPools, pool_for_images
from octavo.multimodal.sources import ImageSource
from octavo.sampling_params import SamplingParams
from octavo.server.admission.limits import Limits
from octavo.server.errors import ClientLeftError, OverloadedError, TooLargeError

T = TypeVar("T")

# A body up to this size is read on the event loop, which spares it the trips to a thread.
SMALL_BODY_BYTES = 32 * 2**10
_HUGE_BODY_BYTES = 4 * 2**20
# Likewise for a reply, by its count of JSON values.
SMALL_REPLY_VALUES = 4096
_HUGE_REPLY_VALUES = 2**20
# As Python objects.
VALUE_BYTES = 80
TOKEN_BYTES = 40
_REQUEST_BYTES = 2**10
# An output token with its text, and one of its logprobs.
_OUTPUT_TOKEN_BYTES, _LOGPROB_BYTES = 100, 200
# When the memory is spent, a running request goes on if its unsent output is under this fraction of it.
_EXEMPT_FRACTION = 1 / 64


class AdmissionController:
    """A server has one, which covers all its models."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pools = ThreadPools()
        self.max_sequences = limits.max_num_queued_reqs
        self.max_bytes = limits.max_queued_bytes or max(available_memory() // 4, 2**30)
        # Guards the next three, and each reservation's part of them.
        self.lock = threading.Lock()
        self.sequences = 0
        self.bytes = 0
        self.rejections = {"max_num_queued_reqs": 0, "max_queued_bytes": 0}

    def reject(self, limit: Literal["max_num_queued_reqs", "max_queued_bytes"], value: int) -> OverloadedError:
        self.rejections[limit] += 1
        return OverloadedError(
            f"The server's queue is full (--{limit.replace('_', '-')} is {value}). Try again in a moment."
        )


class Reservation:
    """What one request holds. Closing it releases all of that, and any later attempt to hold more ends the request."""

    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission
        self.limits = admission.limits
        self.pools = admission.pools
        self._sequences = 0
        self._bytes = 0
        self._output_bytes = 0
        self._is_closed = False
        self.body_bytes = 0

    def close(self) -> None:
        admission = self._admission
        with admission.lock:
            admission.sequences -= self._sequences
            admission.bytes -= self._bytes
            self._sequences, self._bytes, self._is_closed = 0, 0, True

    def hold_sequences(self, count: int) -> None:
        """Sets the request's number of sequences to `count`."""
        admission = self._admission
        with admission.lock:
            self._check_sequences(count)
            admission.sequences += count - self._sequences
            self._sequences = count

    def hold_bytes(self, count: int) -> None:
        """Adds `count` to the request's bytes."""
        with self._admission.lock:
            self._check_bytes(count)
            self._admission.bytes += count
            self._bytes += count

    def hold_request(self, request: Request) -> None:
        pixel_bytes = sum(image.patches.nbytes for image in request.images)
        self.hold_bytes(_REQUEST_BYTES + TOKEN_BYTES * len(request.prompt_token_ids) + pixel_bytes)

    def hold_grammar(self, request: Request) -> None:
        """Once for a call, whose prompts share it."""
        if request.rules.grammar is not None:
            self.hold_bytes(request.rules.grammar.byte_count)

    def hold_output(self, params: SamplingParams, token_count: int) -> None:
        """For tokens that have been made. The count is negative for those that a stream has sent."""
        logprob_count = 0 if params.logprobs is None else 1 + params.logprobs
        count = token_count * (_OUTPUT_TOKEN_BYTES + _LOGPROB_BYTES * logprob_count)
        admission = self._admission
        with admission.lock:
            if self._is_closed:
                return
            if count > 0 and self._output_bytes > admission.max_bytes * _EXEMPT_FRACTION:
                self._check_bytes(count)
            admission.bytes += count
            self._bytes += count
            self._output_bytes += count

    def hold_reply(self, byte_count: int) -> None:
        """A reply that has been made is never refused. It counts against later requests until it is sent."""
        with self._admission.lock:
            if not self._is_closed:
                self._admission.bytes += byte_count
                self._bytes += byte_count

    def check_capacity(self, sequences: int, byte_count: int) -> None:
        """Raises if `hold_sequences` or `hold_bytes` would, but holds nothing."""
        with self._admission.lock:
            if sequences:
                self._check_sequences(sequences)
            self._check_bytes(byte_count)

    async def read(self, work: Callable[[], T]) -> T:
        """Runs work whose time grows with the body's size."""
        pool = self._pool_for_body("json")
        return work() if pool is None else await self.pools.run(pool, work)

    async def prepare(self, work: Callable[[], T], images: Sequence[ImageSource] = (), *, is_slow: bool = False) -> T:
        """Runs work that can take long however small the body is. `is_slow` says that it probably will."""
        pool = self._pool_for_body("large")
        if is_slow and pool != "huge":
            pool = "slow"
        return await self.pools.run(pool_for_images(images) or pool, work)

    async def write(self, work: Callable[[], T], value_count: int) -> T:
        """Runs work whose time grows with the reply's size."""
        if value_count <= SMALL_REPLY_VALUES:
            return work()
        return await self.pools.run("huge" if value_count > _HUGE_REPLY_VALUES else "json", work)

    def _pool_for_body(self, if_large: PoolName) -> PoolName | None:
        if self.body_bytes <= SMALL_BODY_BYTES:
            return None
        return "huge" if self.body_bytes > _HUGE_BODY_BYTES else if_large

    def _check_sequences(self, count: int) -> None:
        admission = self._admission
        if self._is_closed:
            raise ClientLeftError
        others = admission.sequences - self._sequences
        if others and others + count > admission.max_sequences:
            raise admission.reject("max_num_queued_reqs", admission.max_sequences)

    def _check_bytes(self, count: int) -> None:
        admission = self._admission
        if self._is_closed:
            raise ClientLeftError
        if self._bytes + count > admission.max_bytes:
            raise TooLargeError(
                f"This request and its reply need more than the {admission.max_bytes} bytes that the server has for "
                "all requests together. Send less at once, or raise --max-queued-bytes."
            )
        if admission.bytes + count > admission.max_bytes:
            raise admission.reject("max_queued_bytes", admission.max_bytes)
