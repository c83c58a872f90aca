"""One model's entries in the folder. A file has a tag of its key, a count, the bytes, and a CRC-32 of all that."""

from __future__ import annotations

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from octavo.common.logs import logger
from octavo.scheduler.disk.folder import CacheFolder

_HEADER, _CHECKSUM = struct.Struct("<32sI"), struct.Struct("<I")
# Pieces are joined up to this size, since each call for one must wait for the GIL again.
_BUFFER_BYTES = 2**20


class _OverwrittenError(Exception):
    """The memory was given to something else while it was being saved."""


class EntryFiles:
    def __init__(self, folder: CacheFolder, identity: bytes) -> None:
        """`identity` covers all that an entry's bytes depend on, beside its key."""
        self.folder = folder
        self._key = hashlib.blake2b(identity, key=folder.secret).digest()
        self._prefix = hashlib.blake2b(self._key, digest_size=8).hexdigest()
        self._has_warned = False

    def has(self, key: bytes) -> bool:
        return os.path.isfile(os.path.join(self.folder.path, self._locate(key)[0]))

    def touch(self, key: bytes, time_ns: int) -> bool:
        """Give an entry the time by which it is evicted. False if there is none."""
        try:
            os.utime(os.path.join(self.folder.path, self._locate(key)[0]), ns=(time_ns, time_ns))
        except OSError:
            return False
        return True

    def write(
        self,
        key: bytes,
        pieces: Sequence[memoryview],
        count: int,
        time_ns: int,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> None:
        """`is_intact` is asked once the pieces have been read. Raises `OSError`."""
        name, tag = self._locate(key)
        size = _HEADER.size + sum(map(len, pieces)) + _CHECKSUM.size
        if not self.folder.fits(size):
            raise OSError(f"An entry of {size:,} bytes is over the limit. Raise --prefix-cache-dir-gb.")
        with suppress(_OverwrittenError), self.folder.create(name, size, time_ns) as file:
            buffer, checksum = bytearray(_HEADER.pack(tag, count)), 0
            for piece in pieces:
                if len(buffer) >= _BUFFER_BYTES:
                    checksum = zlib.crc32(buffer, checksum)
                    file.write(buffer)
                    buffer.clear()
                buffer += piece
            if not is_intact():
                raise _OverwrittenError
            buffer += _CHECKSUM.pack(zlib.crc32(buffer, checksum))
            file.write(buffer)

    def read(self, key: bytes, pieces: Sequence[memoryview]) -> int | None:
        """Fill the pieces, and return the entry's count. With None, they may hold anything."""
        name, tag = self._locate(key)
        try:
            with (self.folder.path / name).open("rb") as file:
                header = file.read(_HEADER.size)
                checksum = zlib.crc32(header)
                for piece in pieces:
                    file.readinto(piece)
                    checksum = zlib.crc32(piece, checksum)
                # A file that is cut short has nothing left here, and one that is too long has more.
                if header.startswith(tag) and file.read(_CHECKSUM.size + 1) == _CHECKSUM.pack(checksum):
                    return int(_HEADER.unpack(header)[1])
            self.folder.remove(name)
            fault = "It is damaged, and has been removed."
        except FileNotFoundError:
            return None
        except OSError as error:
            fault = f"{error.strerror}."
        if not self._has_warned:
            self._has_warned = True
            logger.warning("cannot read %s, so its tokens are computed again. %s", self.folder.path / name, fault)
        return None

    def remove_all(self) -> None:
        self.folder.remove_all(self._prefix)

    def _locate(self, key: bytes) -> tuple[str, bytes]:
        """The file's name, and the tag that shows that the file was written under it."""
        digest = hashlib.blake2b(key, key=self._key, digest_size=48).digest()
        return f"{self._prefix}-{digest[:16].hex()}.kv", digest[16:]
