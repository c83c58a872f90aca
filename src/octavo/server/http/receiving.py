"""Takes in a request's body, within limits on its size and its time."""

from __future__ import annotations

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from octavo.server.admission.controller import SMALL_BODY_BYTES, Reservation
from octavo.server.errors import ClientLeftError, TooLargeError

_SLOWEST_BYTES_A_SECOND = 4096
# A connection, its tasks and its headers.
_REQUEST_BYTES = 16 * 2**10


class BodyReceiver:
    def __init__(self, request: Request, max_bytes: int, timeout: float) -> None:
        self._request = request
        self._max_bytes = max_bytes
        self._timeout = timeout
        # Whether the client is still sending, as far as we know.
        self.expects_more = True

    async def receive(self, reservation: Reservation, places: int) -> bytearray:
        """Memory is claimed as bytes arrive, so that a promise of them cannot take it from others."""
        declared = self._request.headers.get("content-length", "").strip()
        length = int(declared) if declared.isdecimal() else None
        self._check_length(length or 0)
        # A small body is read even if it will be refused, so that its connection can be used again.
        if length is None or length > SMALL_BODY_BYTES:
            reservation.check_room(places, length or 0)
        content, timeout = bytearray(), self._timeout
        deadline = time.monotonic() + timeout
        while self.expects_more:
            piece = await self._next_piece(deadline)
            self._check_length(len(content) + len(piece))
            reservation.hold_bytes(len(piece) + (0 if self.expects_more else _REQUEST_BYTES))
            content += piece
            deadline = min(deadline + len(piece) / _SLOWEST_BYTES_A_SECOND, time.monotonic() + timeout)
        reservation.body_bytes = len(content)
        return content

    async def _next_piece(self, deadline: float) -> bytes:
        try:
            message: Message = await asyncio.wait_for(self._request.receive(), max(deadline - time.monotonic(), 0.001))
        except asyncio.TimeoutError:
            raise HTTPException(
                408,
                f"The body stopped, or fell behind {_SLOWEST_BYTES_A_SECOND} bytes a second, for "
                f"{self._timeout:g} seconds. Send it again, or raise --client-timeout.",
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        self.expects_more = message.get("more_body", False)
        piece: bytes = message.get("body", b"")
        return piece

    def _check_length(self, length: int) -> None:
        if length > self._max_bytes:
            raise TooLargeError(
                f"The body is larger than {self._max_bytes} bytes. Send less, or raise --max-body-bytes."
            )
