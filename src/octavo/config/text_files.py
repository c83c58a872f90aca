"""Reads the text files that users write, the same from any editor, shell and platform."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterator

from octavo.errors import ConfigurationError

# Stands for bytes that are not text. No valid file decodes to a lone surrogate.
DAMAGE = "\udcff"
_MARK_DAMAGE = "octavo.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (DAMAGE, getattr(error, "end", 0)))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Lines that end in "\\n", but for an unfinished last one. They may hold DAMAGE. Raises OSError."""
    with open(os.path.expanduser(path), "rb") as binary:
        for line in io.TextIOWrapper(binary, _encoding(binary.peek(4)), _MARK_DAMAGE):
            # Files that were joined have a byte-order mark at each joint.
            yield line.lstrip("\ufeff")


def read_text(path: str | os.PathLike[str]) -> str:
    """Raises OSError, or ConfigurationError for a file that is not text."""
    lines = list(read_lines(path))
    for number, line in enumerate(lines, 1):
        if DAMAGE in line:
            raise ConfigurationError(f"Line {number} of {path} is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return "".join(lines)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows in the zero byte of an ASCII first character.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start[:2].find(0), "utf-8")
