"""Wraps a connection's transport to drop a client that stops reading, and to close without losing the reply."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from octavo.common.logs import logger
from octavo.server.http import sockets

# A client's progress is checked this many times within the time-out.
_CHECKS = 4


class ClientTransport:
    """uvicorn gets this as the connection's transport."""

    def __init__(self, transport: asyncio.Transport, timeout: float) -> None:
        # The transport's own method, so that a token pays nothing for this class.
        self.write = transport.write
        self.get_extra_info = transport.get_extra_info
        self.is_encrypted = transport.get_extra_info("sslcontext") is not None
        # Whether the client is in the middle of sending something.
        self.expects_input = False
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._is_closed = self._is_lost = False
        self._lingering: asyncio.TimerHandle | None = None
        self._next_check: asyncio.TimerHandle | None = None
        self._last_seen: tuple[int, int] | None = None
        self._checks_without_progress = 0

    def is_closing(self) -> bool:
        return self._is_closed or self._lingering is not None or self._transport.is_closing()

    def pause_reading(self) -> None:
        if not self.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if not (self._is_closed or self._transport.is_closing()):
            self._transport.resume_reading()

    def count_unread_bytes(self) -> int:
        return (
            0 if self._is_lost else self._transport.get_write_buffer_size() + sockets.count_unread_bytes(self._socket)
        )

    def close(self) -> None:
        """Lets the client finish sending first: input on a closed socket causes a reset, which loses the reply."""
        if self.is_closing():
            return
        if not self.expects_input:
            self.close_now()
            return
        self._lingering = self._loop.call_later(self._timeout, self.close_now)
        self.resume_reading()
        if self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()

    def close_now(self) -> None:
        """What has been written is still sent, for as long as the client reads."""
        if not self._is_closed:
            self._is_closed = True
            if not self._transport.is_closing():
                self._transport.close()
            self.watch_reader()

    def drop(self) -> None:
        if not self._is_lost:
            if self.count_unread_bytes():
                sockets.reset_on_close(self._socket)
            self.forget()
            self._transport.abort()

    def forget(self) -> None:
        """The connection has ended."""
        self._is_closed = self._is_lost = True
        for timer in (self._lingering, self._next_check):
            if timer is not None:
                timer.cancel()
        self._lingering = self._next_check = None

    def watch_reader(self) -> None:
        """Until the client has taken all that is written, drop it if it takes nothing for the time-out."""
        if self._next_check is None and not self._is_lost:
            self.note_progress()
            self._next_check = self._loop.call_later(self._timeout / _CHECKS, self._check_progress)

    def note_progress(self) -> None:
        self._last_seen = None

    def _check_progress(self) -> None:
        self._next_check = None
        # The kernel's buffer counts too. It holds megabytes, and takes more only when a third has been sent.
        seen = self.count_unread_bytes(), sockets.count_acknowledged_bytes(self._socket)
        if not (seen[0] or self._is_closed):
            return
        self._checks_without_progress = self._checks_without_progress + 1 if seen == self._last_seen else 0
        self._last_seen = seen
        if self._checks_without_progress < _CHECKS:
            self._next_check = self._loop.call_later(self._timeout / _CHECKS, self._check_progress)
            return
        if seen[0]:
            logger.info("dropped a client that read nothing for %g s (--client-timeout)", self._timeout)
        self.drop()
