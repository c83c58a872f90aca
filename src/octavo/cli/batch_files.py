"""The input and output files of a batch, in OpenAI's format."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from octavo.common.logs import logger
from octavo.config.text_files import DAMAGE, read_lines
from octavo.errors import ConfigurationError
from octavo.server.http.json_shape import Shape, measure

_MAX_DEPTH = 400
_ID_PREFIX = "octavo-"
_RESULT_START = f'{{"id": "{_ID_PREFIX}'
# The version of the output's lines. Lines of version 1 state no version, and have no fingerprint.
_VERSION = 2

# Takes a request, and gives a digest of each other thing that its result depends on.
Fingerprint = Callable[["Entry"], dict[str, str]]


@dataclass(frozen=True)
class Entry:
    """A line of the input."""

    # A digest of the request, so that a rerun knows it wherever it stands and however it is spaced.
    id: str
    number: int
    custom_id: str | int | None
    text: str
    # Why the line cannot be sent.
    fault: str | None

    def request(self) -> tuple[str, dict[str, Any]]:
        """Its URL and its body."""
        line = {} if self.fault else json.loads(self.text)
        return line.get("url", ""), line.get("body", {})


def read_entries(name: str) -> list[Entry]:
    entries = []
    digests: Counter[str] = Counter()
    with _file_errors("read", name):
        for number, line in enumerate(read_lines(name), 1):
            if not (text := line.strip()):
                continue
            request, fault = _parse_request(text)
            content = text if fault else [request["custom_id"], request["url"], request["body"]]
            digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
            digests[digest] += 1
            entries.append(Entry(f"{_ID_PREFIX}{digest}-{digests[digest]}", number, _custom_id(request), text, fault))
    if not entries:
        raise ConfigurationError(f"{name} is empty. Write one JSON request on each line.")
    if re.match(r"\[\s*(\{|$)", entries[0].text) and entries[-1].text.endswith("]"):
        raise ConfigurationError(f"{name} is one JSON array. Put each request on a line: jq -c '.[]' does that.")
    uses = Counter(entry.custom_id for entry in entries if entry.fault is None)
    if repeated := [custom_id for custom_id, count in uses.items() if count > 1]:
        logger.warning("%s repeats the custom_id %r. Each of those lines gets its own result.", name, repeated[0])
    return entries


def _parse_request(text: str) -> tuple[dict[str, Any], str | None]:
    # Well within Python's own limit, which depends on who calls the parser.
    if measure(text.encode(errors="replace"), Shape(_MAX_DEPTH, len(text))).depth > _MAX_DEPTH:
        return {}, f"is nested too deeply: the limit is {_MAX_DEPTH} levels."
    try:
        request = json.loads(text.replace(DAMAGE, "\ufffd"))
    except json.JSONDecodeError as error:
        return {}, f"is not JSON, at column {error.colno}: {error.msg}. Write each request on one line."
    except ValueError:
        return {}, "has a number that is too long."
    if not isinstance(request, dict):
        return {}, "must be one JSON object, with `custom_id`, `url` and `body`."
    if DAMAGE in text:
        return request, "is not UTF-8 or UTF-16 text. Save the file as UTF-8."
    if _custom_id(request) is None:
        return request, "needs a `custom_id`, a string that names the request."
    if str(request.get("method", "POST")).upper() != "POST":
        return request, "has a `method` other than POST."
    if not isinstance(request.get("url"), str):
        return request, "needs a `url`, such as /v1/chat/completions."
    if not isinstance(request.get("body"), dict):
        return request, "needs a `body`, the request as a JSON object."
    return request, None


def _custom_id(record: dict[str, Any]) -> str | int | None:
    custom_id = record.get("custom_id")
    return custom_id if type(custom_id) in (str, int) else None


@dataclass(frozen=True)
class _Result:
    id: str
    custom_id: str | int | None
    succeeded: bool
    model: object
    version: object
    fingerprint: dict[str, str]
    text: str


class ResultFile:
    """It grows by whole lines or is replaced in one step, so a kill can only cut its last line."""

    def __init__(self, name: str, input_name: str, entries: Sequence[Entry]) -> None:
        """Changes nothing in the file, but refuses one that a run could not write or would corrupt."""
        self._name = name
        self._entries = entries
        self._path = Path(name).expanduser()
        with _file_errors("write", name):
            # A pipe or a terminal can be neither read back nor replaced.
            self._is_stream = self._path.is_fifo() or self._path.is_char_device()
            if self._is_stream:
                return
            self._path = self._path.resolve()
            if self._path.exists():
                if self._path.samefile(os.path.expanduser(input_name)):
                    raise ConfigurationError(f"{name} is the input file too. Choose another --output-file.")
                self._path.open("ab").close()
            tempfile.TemporaryFile(dir=self._path.parent).close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a second run. The system frees the lock when the process ends, however it ends."""
        if self._is_stream:
            yield
            return
        # The lock is a separate file, since the output is replaced. Deleting it could let two runs start.
        lock = filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"))
        with _file_errors("lock", self._name):
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise ConfigurationError(
                    f"Another run is writing {self._name}. Wait for it to end, or choose another --output-file."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def pending(self, model_names: Sequence[str], fingerprint: Fingerprint) -> list[Entry]:
        """The entries with no successful result yet."""
        entries = {entry.id: entry for entry in self._entries}
        custom_ids = {entry.custom_id for entry in self._entries if entry.fault is None}
        done, unchecked = set(), 0
        for result in self._read():
            if result.version not in range(1, _VERSION + 1):
                raise ConfigurationError(
                    f"{self._name} is of version {result.version!r}, and this Octavo reads up to {_VERSION}. "
                    "Upgrade Octavo, or choose another --output-file."
                )
            if not result.succeeded or result.custom_id not in custom_ids:
                continue
            if result.id not in entries or result.model not in (None, *model_names):
                raise ConfigurationError(
                    f"{self._name} already holds a result for the custom_id {result.custom_id!r}, from another "
                    "request or model. Delete that line or the file, or choose another --output-file."
                )
            if result.fingerprint:
                self._require_same(result, fingerprint(entries[result.id]))
            unchecked += not result.fingerprint
            done.add(result.id)
        if unchecked:
            logger.info("%d results in %s have no fingerprint, and are kept by the model's name", unchecked, self._name)
        return [entry for entry in self._entries if entry.id not in done]

    @contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        """Drops the old failures, which are tried again. A run that ends well leaves the input's order."""
        with _file_errors("write", self._name):
            self._replace([result for result in self._read() if result.succeeded])
            with self._path.open("ab") as file:
                yield file
            numbers = {entry.id: entry.number for entry in self._entries}
            self._replace(sorted(self._read(), key=lambda result: numbers.get(result.id, 0)))

    def _require_same(self, result: _Result, present: dict[str, str]) -> None:
        parts = sorted(
            part for part in {*result.fingerprint, *present} if result.fingerprint.get(part) != present.get(part)
        )
        if parts:
            raise ConfigurationError(
                f"{self._name} already holds a result for the custom_id {result.custom_id!r}, from another model or "
                f"other settings: the {' and the '.join(parts)} changed. Run the model and the flags that wrote it, "
                "delete the file, or choose another --output-file."
            )

    def _read(self) -> Iterator[_Result]:
        if self._is_stream or not self._path.exists():
            return
        with _file_errors("read", self._name):
            for number, line in enumerate(read_lines(self._path), 1):
                # A power cut can leave zeros.
                if not (text := line.rstrip("\0").strip()):
                    continue
                if (result := _parse_result(text)) is not None:
                    yield result
                elif not _RESULT_START.startswith(text[: len(_RESULT_START)]) or (text == "{" and "\n" in line):
                    raise ConfigurationError(
                        f"Line {number} of {self._name} is not a batch result, so the file is left alone. "
                        "Delete it, or choose another --output-file."
                    )

    def _replace(self, results: Sequence[_Result]) -> None:
        if self._is_stream or not self._path.exists():
            return
        descriptor, draft = tempfile.mkstemp(".tmp", self._path.name[:64], self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(f"{result.text}\n".encode() for result in results)
                file.flush()
                os.fsync(descriptor)
            shutil.copymode(self._path, draft)
            os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)


def write_result(file: BinaryIO, entry: Entry, status: int, body: dict[str, Any], fingerprint: dict[str, str]) -> None:
    result = {
        "id": entry.id,
        "custom_id": entry.custom_id,
        "response": {"status_code": status, "request_id": body.get("id", entry.id), "body": body},
        "error": None if status == 200 else body["error"],
        "version": _VERSION,
        "fingerprint": fingerprint,
    }
    # Some readers split lines at these characters. A lone surrogate becomes its JSON escape too.
    text = re.sub("[\x85\u2028\u2029]", lambda end: f"\\u{ord(end[0]):04x}", json.dumps(result, ensure_ascii=False))
    file.write(f"{text}\n".encode(errors="backslashreplace"))
    file.flush()


def _parse_result(text: str) -> _Result | None:
    if DAMAGE in text:
        return None
    try:
        record = json.loads(text)
        response = record["response"] or {}
        model = (response.get("body") or {}).get("model")
        version = record.get("version", 1)
        fingerprint = dict(record["fingerprint"]) if version == _VERSION else {}
        return _Result(
            str(record["id"]), _custom_id(record), record["error"] is None, model, version, fingerprint, text
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


@contextmanager
def _file_errors(action: str, name: str) -> Iterator[None]:
    if name.startswith(("http://", "https://")):
        raise ConfigurationError(f"Cannot {action} a URL. Give a local file, and move it with a tool such as curl.")
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigurationError(f"Cannot {action} {name}: {error.strerror or error}.") from error
