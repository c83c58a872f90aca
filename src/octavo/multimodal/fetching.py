"""Fetches an image over HTTP, from an allowed address, within limits on size, time and redirects."""

from __future__ import annotations

import asyncio
import reprlib
import socket
import ssl
import string
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from octavo.common.version import __version__
from octavo.multimodal.errors import ImageError, too_many_bytes
from octavo.multimodal.hosts import AllowedHosts

T = TypeVar("T")

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": f"octavo/{__version__}",
    "Accept": "image/png, image/jpeg, image/webp, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_TLS = ssl.create_default_context()


def fetch(url: str, hosts: AllowedHosts, seconds: float, max_bytes: int, max_redirects: int) -> bytes:
    """Blocks, and uses no proxy, which would look the host up again. Raises `ImageError`."""

    async def follow_redirects(url: str) -> bytes:
        # aiohttp could follow them, but it does not ask the resolver about a host that is an IP address.
        for _ in range(max_redirects + 1):
            answer = await _get(url, hosts, max_bytes)
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
        raise ImageError(
            f"is behind more than {max_redirects} redirects. Send its final URL, or raise --max-image-redirects."
        )

    try:
        # The calling thread may have an event loop of its own, as in a notebook.
        return _in_daemon_thread(lambda: asyncio.run(asyncio.wait_for(follow_redirects(url), seconds))).result()
    except asyncio.TimeoutError:
        raise ImageError("was not fetched in time. Send a data URL, or raise --image-fetch-timeout.") from None
    except OSError as error:
        # aiohttp's own text would show the address of the TLS context in memory.
        raise ImageError(f"could not be fetched: {error.__cause__ or error}. Check its URL.") from None
    except ValueError as error:
        raise ImageError(f"has a URL that is not valid: {error!s:.200}.") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        # The error's text may quote what the other side sent.
        raise ImageError("could not be fetched: the reply is not valid HTTP, or it ended early.") from None


async def _get(url: str, hosts: AllowedHosts, max_bytes: int) -> bytes | str:
    """The body, or the URL to which the server redirects."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ImageError(f"leads to {reprlib.repr(url)}, which is no http or https URL with a host.")
    if parts.username is not None:
        raise ImageError("has a user name in its URL. Send a data URL, or one that needs no login.")
    # Escapes stay as they are, since a signed URL must not change.
    path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=string.punctuation)
    target = URL(f"{URL(url).origin()}{path}", encoded=True)
    # The system's resolver has no timeout, so its thread may have to be left behind.
    addresses = await asyncio.wrap_future(_in_daemon_thread(lambda: hosts.resolve(target.raw_host or "")))
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_CheckedAddresses(addresses), ssl=_TLS, use_dns_cache=False),
            headers=_HEADERS,
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            max_field_size=2**16,
        ) as session,
        session.get(target, allow_redirects=False) as response,
    ):
        if response.status in _REDIRECTS and (location := response.headers.get("Location")):
            return quote(location, safe=string.punctuation, errors="surrogateescape")
        if response.status != 200:
            raise ImageError(f"could not be fetched: its server answered with the status {response.status}.")
        if (response.content_length or 0) > max_bytes:
            raise too_many_bytes(max_bytes)
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > max_bytes:
                raise too_many_bytes(max_bytes)
        return bytes(body)


@dataclass
class _CheckedAddresses(AbstractResolver):
    """Makes aiohttp connect to the addresses that were checked, since a second look-up could give others."""

    addresses: Sequence[tuple[socket.AddressFamily, str]]

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address, port=port, family=family, proto=0, flags=socket.AI_NUMERICHOST)
            for family, address in self.addresses
        ]

    async def close(self) -> None:
        pass


def _in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike a pool's thread, it does not hold up the end of an event loop or of the process."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="octavo-fetch", daemon=True).start()
    return future
