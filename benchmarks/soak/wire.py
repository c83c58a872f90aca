"""HTTP on a bare socket, so that a client can read slowly or disconnect at any point."""

from __future__ import annotations

import asyncio
import json
import socket
import struct
import sys
from typing import Any
from urllib.parse import urlsplit

import httptools

_SLOW_BUFFER_BYTES = 2048


def http_request(
    path: str, body: Any = b"", *, method: str = "POST", content_type: str = "application/json", chunked: bool = False
) -> bytes:
    """A body that is not bytes is sent as JSON."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(content)}"
    if chunked:
        pieces = [content[start : start + 500] for start in range(0, len(content), 500)]
        content = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n"
    return head.encode() + content


class Reply:
    """Fills as it is fed. The parser calls the methods that start with `on_`."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.is_complete = self.keeps_alive = False
        self._parser = httptools.HttpResponseParser(self)
        self.feed = self._parser.feed_data

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keeps_alive = self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.is_complete = True

    def __str__(self) -> str:
        return f"{self.status} {bytes(self.body[:300])!r}"


class Connection:
    """Opens when it is first used, and again after it has been closed."""

    def __init__(self, url: str, *, is_slow: bool = False) -> None:
        parts = urlsplit(url)
        self._address = (parts.hostname, parts.port)
        self._is_slow = is_slow
        self._socket: socket.socket | None = None

    async def send(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        if self._socket is None:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._is_slow:
                # Or else the system would take in the whole reply ahead of its reader.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BUFFER_BYTES)
            await loop.sock_connect(self._socket, self._address)
        await loop.sock_sendall(self._socket, data)

    async def read_more(self, reply: Reply) -> None:
        data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
        if not data:
            raise ConnectionError(f"The server closed the connection after {reply}")
        reply.feed(data)

    async def exchange(self, request: bytes, pauses: tuple[float, ...] = ()) -> Reply:
        """Sleeps for the next of the `pauses` after each read, until they run out."""
        await self.send(request)
        reply, rests = Reply(), list(pauses)
        while not reply.is_complete:
            await self.read_more(reply)
            if rests:
                await asyncio.sleep(rests.pop())
        if not reply.keeps_alive:
            self.close()
        return reply

    def close(self, *, resets: bool = False) -> None:
        if self._socket is not None:
            if resets:
                linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self._socket.close()
            self._socket = None
