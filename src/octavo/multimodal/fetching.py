"""Fetches an image over HTTP, from a public address, within limits on size, time and redirects."""

from __future__ import annotations

import http.client
import io
import ipaddress
import reprlib
import socket
import ssl
import string
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from octavo.common.version import __version__
from octavo.errors import ConfigurationError
from octavo.multimodal.errors import ImageError

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"octavo/{__version__}", "Accept": "image/png, image/jpeg, image/webp, */*;q=0.1"}
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclass
class FetchTime:
    """What is left of the time that one prompt's fetches share."""

    seconds: float


def too_many_bytes(limit: int) -> ImageError:
    return ImageError(f"is larger than {limit:,} bytes. Send a smaller file, or raise --max-image-bytes.")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        carried = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            carried = ipaddress.IPv4Address(address.packed[-4:])
        # `is_global` alone passes site-local and IPv4-compatible addresses.
        return is_public(str(carried)) if carried else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def resolve(host: str, port: int) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def connect(address: str, port: int, timeout: float) -> socket.socket:
    return socket.create_connection((address, port), timeout)


class Fetcher:
    """Safe to share between threads. It uses no proxy, which would look the host up again."""

    def __init__(self, allowed_hosts: Iterable[str], max_bytes: int, max_redirects: int) -> None:
        self._allowed_hosts = frozenset(map(_read_allowed_host, allowed_hosts))
        self._max_bytes = max_bytes
        self._max_redirects = max_redirects

    def fetch(self, url: str, time_left: FetchTime) -> bytes:
        deadline = time.monotonic() + time_left.seconds
        try:
            for _ in range(self._max_redirects + 1):
                answer = self._get(url, deadline)
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
        except (TimeoutError, FutureTimeoutError):
            raise ImageError("was not fetched in time. Send a data URL, or raise --image-fetch-timeout.") from None
        except http.client.HTTPException as error:
            # Its text may quote what the other side sent.
            raise ImageError(f"could not be fetched: the reply is not valid HTTP ({type(error).__name__}).") from None
        except OSError as error:
            raise ImageError(f"could not be fetched: {error}. Check its URL.") from None
        except ValueError as error:
            raise ImageError(f"has a URL that is not valid: {error!s:.200}.") from None
        finally:
            time_left.seconds = deadline - time.monotonic()
        raise ImageError(
            f"is behind more than {self._max_redirects} redirects. Send its final URL, or raise --max-image-redirects."
        )

    def _get(self, url: str, deadline: float) -> bytes | str:
        """The body, or the place to which the server redirects."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ImageError(f"leads to {reprlib.repr(url)}, which is no http or https URL with a host.")
        if parts.username is not None:
            raise ImageError("has a user name in its URL. Send a data URL, or one that needs no login.")
        host, port = _plain_host(parts.hostname), parts.port or _PORTS[parts.scheme]
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=string.punctuation)
        with ExitStack() as stack:
            stream = stack.enter_context(_connect_to_any(self._addresses(host, port, deadline), port, deadline))
            if parts.scheme == "https":
                stream.settimeout(_seconds_until(deadline))
                stream = stack.enter_context(_tls_context().wrap_socket(stream, server_hostname=host))
            connection = http.client.HTTPConnection(host, port)
            connection.default_port = _PORTS[parts.scheme]
            connection.sock = _TimedSocket(stream, deadline)
            connection.request("GET", target, headers=_HEADERS)
            return self._read(stack.enter_context(closing(connection.getresponse())))

    def _addresses(self, host: str, port: int, deadline: float) -> list[str]:
        if self._allowed_hosts and host not in self._allowed_hosts:
            raise ImageError(f"is on the host {host!r}, which --allowed-media-domains does not name. Send a data URL.")
        addresses = _resolve_in_time(host, port, deadline)
        if not self._allowed_hosts and not all(map(is_public, addresses)):
            raise ImageError(
                f"is on the host {host!r}, whose address is not public. Send a data URL, or name the host in "
                "--allowed-media-domains."
            )
        return addresses

    def _read(self, response: http.client.HTTPResponse) -> bytes | str:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            # Headers are read as Latin-1, and this gives their bytes back.
            return quote(location, safe=string.punctuation, encoding="latin-1")
        if response.status != 200:
            raise ImageError(f"could not be fetched: its server answered with the status {response.status}.")
        if (response.length or 0) > self._max_bytes:
            raise too_many_bytes(self._max_bytes)
        body = bytearray()
        while chunk := response.read1(2**16):
            body += chunk
            if len(body) > self._max_bytes:
                raise too_many_bytes(self._max_bytes)
        if response.length:
            raise ImageError("could not be fetched: its server closed the connection early.")
        return bytes(body)


class _TimedSocket:
    """What `http.client` needs of a socket. A socket's own timeout starts anew with each byte that drips in."""

    def __init__(self, stream: socket.socket, deadline: float) -> None:
        self._stream = stream
        self._deadline = deadline

    def timed(self) -> socket.socket:
        self._stream.settimeout(_seconds_until(self._deadline))
        return self._stream

    def sendall(self, data: bytes) -> None:
        self.timed().sendall(data)

    def makefile(self, mode: str) -> io.BufferedReader[_TimedReader]:
        return io.BufferedReader(_TimedReader(self))

    def close(self) -> None:
        """`http.client` calls this before the body is read. The stream's owner closes it."""


class _TimedReader(io.RawIOBase):
    def __init__(self, source: _TimedSocket) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._source.timed().recv_into(buffer)


def _seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    # A socket takes no infinite timeout.
    return min(seconds, 86400)


def _resolve_in_time(host: str, port: int, deadline: float) -> list[str]:
    """The system's resolver has no timeout, so it runs on a thread that can be left behind."""
    seconds = _seconds_until(deadline)
    addresses: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            addresses.set_result(resolve(host, port))
        except Exception as error:
            addresses.set_exception(error)

    threading.Thread(target=look_up, name="octavo-resolve", daemon=True).start()
    return addresses.result(seconds)


def _connect_to_any(addresses: list[str], port: int, deadline: float) -> socket.socket:
    failure = OSError("its host has no address")
    for index, address in enumerate(addresses):
        # One that never answers must leave time for the next.
        seconds = _seconds_until(deadline) / (1 if index == len(addresses) - 1 else 4)
        try:
            return connect(address, port, seconds)
        except OSError as error:
            failure = error
    raise failure


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _plain_host(host: str) -> str:
    return host.encode("idna").decode().lower().removesuffix(".")


def _read_allowed_host(entry: object) -> str:
    if isinstance(entry, str):
        try:
            return str(ipaddress.ip_address(entry.strip("[]")))
        except ValueError:
            if entry and not set(entry) & set("/:*, ") and all(0 < len(part) < 64 for part in entry.split(".")[:-1]):
                return _plain_host(entry)
    raise ConfigurationError(
        f"allowed_media_domains holds {reprlib.repr(entry)}. Give each host by its whole name, such as "
        "images.example.com, with no scheme, port or wildcard."
    )
