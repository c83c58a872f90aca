"""uvicorn's HTTP protocol, with limits on what a client can make it buffer or wait for.

uvicorn has no public hook for such limits, so this is the one module that uses its internals. pyproject.toml caps
its version for that reason: run this package's tests before raising the cap.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections import deque
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvicorn
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from octavo.common.logs import logger
from octavo.server.errors import describe_error
from octavo.server.http.transport import ClientTransport

# What may wait behind a running request. A client that pipelines more must send the rest on a new connection.
_PIPELINED_REQUESTS = 32
_PIPELINED_BODY_BYTES = 1 << 16


class Connections(ServerState):
    """What a server's connections share."""

    def __init__(self, max_connections: int, max_header_bytes: int, timeout: float) -> None:
        super().__init__()
        self.max_connections = max_connections
        self.max_header_bytes = max_header_bytes
        self.timeout = timeout
        self.is_stopping = False
        # Those with no request to answer, the longest idle first.
        self.idle: dict[Connection, None] = {}
        self._dated_second = 0

    def every(self) -> list[Connection]:
        return cast(list[Connection], list(self.connections))

    def update_date(self) -> None:
        """uvicorn does this on a timer, which would wake an idle server."""
        if (second := int(time.time())) != self._dated_second:
            self._dated_second = second
            self.default_headers = [(b"date", formatdate(second, usegmt=True).encode())]

    def drop_an_idle_one(self) -> bool:
        for connection in self.idle:
            if not connection.is_busy():
                del self.idle[connection]
                connection.client_transport.drop()
                return True
        return False


class Connection(HttpToolsProtocol):
    """It never stops reading for a pipelined request, as uvicorn does, since that would hide a disconnect."""

    def __init__(self, config: uvicorn.Config, shared: Connections) -> None:
        super().__init__(config, shared, {})
        self._shared = shared
        # The first is running, and the others are pipelined behind it.
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._is_in_body = False
        self._ignores_input = False
        # The bytes that the parser has buffered since it last finished the headers or a piece of a body.
        self._held_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._plain_head: bytes | None = None

    def is_busy(self) -> bool:
        return bool(
            (self._unanswered and not self.client_transport.is_closing()) or self.client_transport.count_unread_bytes()
        )

    async def answer_with(self, app: ASGIApp) -> None:
        """Takes over from the running request, if its reply has not begun."""
        if self._unanswered and not self._unanswered[0].response_started and not self.flow.write_paused:
            cycle: Any = self._unanswered[0]
            cycle.keep_alive = False
            await app(cycle.scope, cycle.receive, cycle.send)
            cycle.disconnected = True

    # The transport calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        shared = self._shared
        self.client_transport = ClientTransport(transport, shared.timeout)
        super().connection_made(cast(asyncio.Transport, self.client_transport))
        if shared.is_stopping:
            self._refuse(503, "The server is shutting down.")
        elif len(shared.connections) > shared.max_connections and not shared.drop_an_idle_one():
            self._refuse(503, f"The server has {shared.max_connections} busy connections, all that `ulimit -n` allows.")
        else:
            self._start_deadline()
        shared.idle[self] = None

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task is not None:
            self.timeout_keep_alive_task.cancel()
            self.timeout_keep_alive_task = None
        limit = self._shared.max_header_bytes
        start = 0
        while start < len(data):
            if self._ignores_input or self.client_transport.is_closing():
                return
            piece = data[start : start + limit - self._held_bytes]
            self._held_bytes += len(piece)
            start += self._parse(piece)
            if self._held_bytes >= limit:
                self._refuse(431, f"The request's line and headers take more than {limit} bytes (--max-header-bytes).")
        if not self._unanswered:
            self._start_deadline()

    def eof_received(self) -> None:
        # The transport reports the loss only once its buffer is empty.
        self._abort_requests()
        self.client_transport.watch_reader()

    def connection_lost(self, exc: Exception | None) -> None:
        self.client_transport.forget()
        self._abort_requests()
        self._end_deadline()
        self._shared.idle.pop(self, None)
        # With an error, uvicorn would leave its timer running.
        super().connection_lost(None)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.client_transport.watch_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.client_transport.note_progress()

    # The parser calls these.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.client_transport.expects_input = True

    def on_headers_complete(self) -> None:
        self._held_bytes = 0
        if len(self._unanswered) > _PIPELINED_REQUESTS:
            self._take_no_more()
        if self._ignores_input:
            return
        if self.parser.should_upgrade():
            self._plain_head = self._head_without_upgrade()
            return
        self._shared.update_date()
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._is_in_body = True
        self._end_deadline()
        self._shared.idle.pop(self, None)
        self.flow.resume_reading()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        if len(self._unanswered) > 1 and len(self.cycle.body) + len(body) > _PIPELINED_BODY_BYTES:
            self._take_no_more()
        if not self._ignores_input:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._held_bytes = 0
        if self._is_in_body and not self._ignores_input:
            super().on_message_complete()
            self._is_in_body = self.client_transport.expects_input = False
            self._end_deadline()
            self.flow.resume_reading()

    # A request calls this.

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft()
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]
        if self.client_transport.is_closing():
            self._abort_requests()
        if not self._unanswered:
            self._shared.idle[self] = None
            if self.client_transport.expects_input:
                self._start_deadline()
        if self.client_transport.is_encrypted:
            # TLS hands a reply on whole, and does not tell when the socket is full.
            self.client_transport.watch_reader()

    def _parse(self, piece: bytes) -> int:
        """Returns how many bytes it took."""
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserError:
            self._refuse(400, "The request is not valid HTTP.")
        except httptools.HttpParserUpgrade as upgrade:
            head, self._plain_head = self._plain_head, None
            if head is None:
                self._refuse(400, "The server is not a proxy.")
            else:
                self.parser = httptools.HttpRequestParser(self)
                self._parse(head)
                return int(upgrade.args[0])
        return len(piece)

    def _head_without_upgrade(self) -> bytes | None:
        """The parser skips the body of a request that asks to upgrade, as Java's client does with HTTP/2."""
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            return None
        version = self.parser.get_http_version().encode()
        return b"%s %s HTTP/%s\r\n%s\r\n" % (self.parser.get_method(), self.url, version, b"".join(lines))

    def _start_deadline(self) -> None:
        """Limits the wait for headers, or for the rest of a refused body. More bytes do not extend the deadline."""
        if self._deadline is None and not self.client_transport.is_closing():
            self._deadline = self.loop.call_later(self._shared.timeout, self._time_out)

    def _end_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self.client_transport.expects_input:
            self._refuse(408, f"The request's headers took more than {self._shared.timeout:g} s (--client-timeout).")
        self.client_transport.close_now()

    def _take_no_more(self) -> None:
        """Forgets the request that is arriving, and closes once those before it have their replies."""
        if self._is_in_body and len(self._unanswered) > 1:
            self._unanswered.pop()
            self.pipeline.popleft()
        self._is_in_body = False
        self._ignores_input = self.client_transport.expects_input = True
        self.cycle = self._unanswered[-1]
        self.cycle.keep_alive = False
        self.flow.resume_reading()

    def _refuse(self, status: int, message: str) -> None:
        """Ends the connection over the request that is arriving."""
        if self._ignores_input or self.client_transport.is_closing():
            return
        if len(self._unanswered) > self._is_in_body:
            self._take_no_more()
            return
        if not (self._is_in_body and self.cycle.response_started):
            logger.debug("refused a connection: %s", message)
            self.client_transport.write(_refusal(status, message))
        self._abort_requests()
        self._ignores_input = self.client_transport.expects_input = True
        self.client_transport.close()

    def _abort_requests(self) -> None:
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        self.pipeline.clear()
        self.flow.resume_writing()


def _refusal(status: int, message: str) -> bytes:
    body = json.dumps(describe_error(HTTPException(status, message))[1])
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n"
    retry = "retry-after: 1\r\n" if status == 503 else ""
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}{retry}\r\n{body}".encode()
