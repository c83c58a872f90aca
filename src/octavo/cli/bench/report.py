"""Shows results as a table, and saves them as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.errors import ConfigurationError

_LABEL_WIDTH, _CELL_WIDTH = 40, 11


def print_row(label: str, cells: Iterable[float | str | None]) -> None:
    shown = ("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(label.ljust(_LABEL_WIDTH) + "".join(f" {cell:>{_CELL_WIDTH - 1}}" for cell in shown))


def print_rows(labels: Mapping[str, str], result: Mapping[str, Any]) -> None:
    for key, label in labels.items():
        print_row(label, [result[key]])


class JsonFile:
    def __init__(self, name: str | Path | None, append: bool = False) -> None:
        """Finds out before a long run whether the file can be written, and changes nothing in it."""
        self._path = None if name is None else Path(name).expanduser()
        self._mode = "a" if append else "w"
        # Opening and closing a pipe would give its reader an end of file.
        if self._path is not None and not self._path.is_fifo():
            with self._write_errors():
                existed = os.path.lexists(self._path)
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.open("ab").close()
                if not existed:
                    self._path.unlink()

    def save(self, result: Mapping[str, Any]) -> None:
        """As one line, so that appended results are JSON lines."""
        if self._path is not None:
            with self._write_errors(), self._path.open(self._mode, encoding="utf-8") as file:
                print(json.dumps(result), file=file)

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigurationError(f"Cannot write {self._path}: {error.strerror}. Choose another file.") from None
