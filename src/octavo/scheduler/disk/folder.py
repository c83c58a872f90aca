"""The folder that engines share, in one process or in several: its permissions, its lock and its size limit."""

from __future__ import annotations

import errno
import os
import re
import secrets
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from octavo.common.logs import logger
from octavo.errors import ConfigurationError

# Nothing outside this subfolder is touched, and nothing in it but the entries and the four files below.
SUBFOLDER = "octavo-prefix-cache"
ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.kv")
_LOCK, _SECRET, _USAGE, _UNFINISHED = "lock", "secret", "usage", "unfinished"
_SECRET_BYTES = 32
_LOCK_SECONDS, _POLL_SECONDS = 5.0, 0.002
# Eviction lists the whole folder, so it makes room for many entries at once.
_KEPT_SHARE = 0.9
_DISK_BLOCK = 4096


class CacheFolder:
    """One writer at a time holds the lock. Readers need none, since an entry gets its name only when it is whole."""

    def __init__(self, parent: Path, limit: int) -> None:
        self.path = parent / SUBFOLDER
        self._limit = limit
        self._lock = filelock.FileLock(self.path / _LOCK, mode=0o600)
        self._has_counted = False
        with self._locked():
            # It keys the entries' names, so that a name cannot confirm a guess of a prompt or a salt.
            self.secret = self._read_small(_SECRET)
            if len(self.secret) != _SECRET_BYTES:
                self.secret = secrets.token_bytes(_SECRET_BYTES)
                self._write_small(_SECRET, self.secret)

    def fits(self, size: int) -> bool:
        return _round_up(size) <= self._limit

    @contextmanager
    def create(self, name: str, size: int, time_ns: int) -> Iterator[BinaryIO]:
        """Make room for an entry, and open it. It appears, with that time, only if the body does not raise."""
        unfinished = self.path / _UNFINISHED
        with self._locked():
            if not (self.path / _SECRET).exists():
                # The folder was deleted. With a new secret, the next start would find none of these entries.
                self._write_small(_SECRET, self.secret)
            # A writer that was killed leaves this behind.
            unfinished.unlink(missing_ok=True)
            self._reserve(_round_up(size))
            try:
                with open(unfinished, "xb", opener=_open_private) as file:
                    yield file
                os.utime(unfinished, ns=(time_ns, time_ns))
                os.replace(unfinished, self.path / name)
            except BaseException:
                unfinished.unlink(missing_ok=True)
                raise

    def remove_all(self, prefix: str) -> None:
        for _, name, _ in self._list_entries():
            if name.startswith(prefix):
                self.remove(name)

    def remove(self, name: str) -> bool:
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError:
            # Windows keeps a file that is being read.
            return False
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The user may delete the folder at any time.
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        if sys.platform != "win32":
            status = self.path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, f"{SUBFOLDER} in it is a link, or belongs to another user")
            if status.st_mode & 0o077:
                self.path.chmod(0o700)
        with self._lock.acquire(_LOCK_SECONDS, _POLL_SECONDS):
            yield

    def _reserve(self, size: int) -> None:
        """The shared count is raised before a write, and is lowered only by counting again. So it errs high."""
        stored = self._read_small(_USAGE)
        used = int.from_bytes(stored[:8], "little")
        if not self._has_counted or stored != _pack_usage(used) or used + size > self._limit:
            used, self._has_counted = self._evict(size), True
        self._write_small(_USAGE, _pack_usage(used + size))

    def _evict(self, size: int) -> int:
        """Returns the bytes that stay."""
        entries = sorted(self._list_entries())
        used = sum(own for *_, own in entries)
        if used + size > self._limit:
            for _, name, own in entries:
                if used + size <= _KEPT_SHARE * self._limit:
                    break
                used -= own * self.remove(name)
        return used

    def _list_entries(self) -> list[tuple[int, str, int]]:
        """The time, the name and the size of each."""
        entries = []
        with os.scandir(self.path) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    if ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        status = file.stat()
                        entries.append((status.st_mtime_ns, file.name, _round_up(status.st_size)))
        return entries

    def _read_small(self, name: str) -> bytes:
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            return file.read(2 * _SECRET_BYTES)
        return b""

    def _write_small(self, name: str, content: bytes) -> None:
        with open(self.path / name, "wb", opener=_open_in_place) as file:
            file.write(content)
            file.truncate()


def open_folder(parent: str, limit: int) -> CacheFolder | None:
    """None if the disk is full or the lock is held for long. Those pass, and must not keep a server from starting."""
    try:
        return CacheFolder(Path(parent).expanduser().absolute(), limit)
    except (OSError, NotImplementedError) as error:
        if isinstance(error, filelock.Timeout) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            logger.warning("going on without the prefix cache in %s: %s", parent, error)
            return None
        raise ConfigurationError(
            f"Cannot keep a prefix cache in {parent}: {getattr(error, 'strerror', None) or error}. "
            "Give --prefix-cache-dir a folder of your own that you can write to."
        ) from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _open_in_place(path: str, flags: int) -> int:
    # Some file systems write a file out at once when it has been emptied and filled again.
    return _open_private(path, flags & ~os.O_TRUNC)


def _pack_usage(used: int) -> bytes:
    count = used.to_bytes(8, "little")
    return count + zlib.crc32(count).to_bytes(4, "little")


def _round_up(size: int) -> int:
    return size + -size % _DISK_BLOCK
