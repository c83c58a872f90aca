"""Keeps web pages from a server that has no key.

A page may send requests to any address that its visitor can reach. If its own name is then made to resolve to that
address (DNS rebinding), the browser takes the server for the page's own and lets it read the replies.
"""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from octavo.server.listen_options import ListenOptions

_SITE = re.compile(r"(?:([a-z][a-z0-9+.-]*)://)?(\[[0-9a-f:.]+\]|[a-z0-9_.-]+?)\.?(?::([0-9]{1,5}))?")
_PORTS = {"http": "80", "https": "443"}
_LOCAL_NAMES = {"localhost", "127.0.0.1", "::1"}


class _Site(NamedTuple):
    scheme: str = ""
    name: str = ""
    port: str = ""

    @classmethod
    def read(cls, text: str) -> _Site:
        """From an origin, or from a host with no scheme. Anything else has no name."""
        match = _SITE.fullmatch(text.lower())
        return cls(match[1] or "", match[2].strip("[]"), match[3] or "") if match else cls()

    @property
    def cannot_be_rebound(self) -> bool:
        return self.name == "localhost" or _address(self.name) is not None


class SiteRules:
    def __init__(self, options: ListenOptions, bound_address: str | None) -> None:
        """`bound_address` is None for a Unix socket, which no browser can reach but through a proxy."""
        self._origins = set(options.allowed_origins or ())
        self._names = {_Site.read(site).name for site in (options.host, *self._origins)} - {""}
        address = _address(bound_address or "")
        self._checks_host = address is not None and address.is_loopback

    def refusal_reason(self, host: str | None, origin: str | None) -> str | None:
        """Why a request with these headers is refused, with the remedy."""
        server, page = _Site.read(host or ""), _Site.read(origin or "")
        if self._checks_host and host and not (server.cannot_be_rebound or server.name in self._names):
            return (
                f"This server is on loopback and has no key, so it does not answer to the host {host[:100]!r}. "
                f"To admit a proxy or a client that uses this name, {_remedy(f'http://{host}')}"
            )
        if origin is not None and origin not in self._origins and not _is_own(page, server):
            return (
                f"This server has no key, so it does not answer web pages from {origin[:100]!r}. "
                f"To admit a web app, or pages that a proxy serves, {_remedy(origin)}"
            )
        return None


def _remedy(origin: str) -> str:
    # Any page can give itself the origin `null`, so that one is never suggested.
    value = origin[:100] if _Site.read(origin).scheme else "ORIGIN"
    return f"start the server with --allowed-origins {value}, or give it a key with --api-key."


def _is_own(page: _Site, server: _Site) -> bool:
    """The port is that of `Host`, since a container's or a tunnel's is not the one that the server has bound."""
    if page.scheme not in _PORTS or not page.cannot_be_rebound:
        return False
    usual = _PORTS[page.scheme]
    is_same_machine = page.name == server.name or {page.name, server.name} <= _LOCAL_NAMES
    return is_same_machine and (page.port or usual) == (server.port or usual)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
