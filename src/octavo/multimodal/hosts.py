"""Decides which hosts an image may be fetched from."""

from __future__ import annotations

import ipaddress
import reprlib
import socket
from collections.abc import Iterable, Sequence

from octavo.errors import ConfigurationError
from octavo.multimodal.errors import ImageError

_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class AllowedHosts:
    """The named hosts, or with no names, every host whose addresses are all public."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(map(_read_allowed_host, names))

    def resolve(self, host: str) -> Sequence[tuple[socket.AddressFamily, str]]:
        """The addresses of a name, or of an IP address in any notation. Raises `ImageError` if it is not allowed."""
        host = _normalise(host)
        if self._names and host not in self._names:
            raise ImageError(f"is on the host {host!r}, which --allowed-media-domains does not name. Send a data URL.")
        addresses = [(entry[0], str(entry[4][0])) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        if not self._names and not all(is_public(address) for _, address in addresses):
            raise ImageError(
                f"is on the host {host!r}, whose address is not public. Send a data URL, or name the host in "
                "--allowed-media-domains."
            )
        return addresses


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        carried = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            carried = ipaddress.IPv4Address(address.packed[-4:])
        # `is_global` alone passes site-local and IPv4-compatible addresses.
        return is_public(str(carried)) if carried else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def _normalise(host: str) -> str:
    return host.encode("idna").decode().lower().removesuffix(".")


def _read_allowed_host(entry: object) -> str:
    if isinstance(entry, str):
        try:
            return str(ipaddress.ip_address(entry.strip("[]")))
        except ValueError:
            if entry and not set(entry) & set("/:*, ") and all(0 < len(part) < 64 for part in entry.split(".")[:-1]):
                return _normalise(entry)
    raise ConfigurationError(
        f"allowed_media_domains holds {reprlib.repr(entry)}. Give each host by its whole name, such as "
        "images.example.com, with no scheme, port or wildcard."
    )
