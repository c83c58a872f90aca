"""A repository on the Hugging Face Hub, with the cache as a fallback when the Hub fails."""

from __future__ import annotations

import errno
import io
import os
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from octavo.checkpoints.damage import HubError, MissingFileError
from octavo.checkpoints.folder import Folder
from octavo.checkpoints.hub_errors import explain
from octavo.checkpoints.hub_retries import Retries, raising_when_busy
from octavo.common.logs import logger
from octavo.errors import CheckpointError

# After this long without an answer, a cached model starts without the Hub.
_CACHED_TIMEOUT_SECONDS = 3.0
# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_WAIT_SECONDS = 0.2
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")

# A commit and its files.
_Listing = tuple[str, list[str]]
# By endpoint, the last request that timed out. While it is still pending, no cached repository waits for another.
_overdue: dict[str, Future[_Listing]] = {}


class HubRepository:
    def __init__(
        self, name: str, revision: str | None, cache: str | None, token: str | bool | None, is_offline: bool = False
    ) -> None:
        _switch_off_telemetry()
        self._name, self._revision, self._token, self._is_offline = name, revision, token, is_offline
        try:
            validate_repo_id(name)
        except errors.HFValidationError as error:
            raise CheckpointError(f"{name!r} is neither a folder nor a Hugging Face name: {error}") from None
        # The Hub's guide to its cache documents this layout.
        self._root = Path(cache or constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
        self._cached = self._cached_snapshot()
        self._retries = Retries(name)
        self._listing: Future[_Listing] | None = None
        self._is_from_cache = False
        self.files: Sequence[str]
        if is_offline:
            if self._cached is None:
                raise CheckpointError(f"{name} has not been downloaded. Get it with `octavo pull {name}`.")
            self._commit, self.files = self._cached.name, Folder(self._cached).files
            return
        try:
            self._use_hub(self._timeout(), may_wait=self._cached is None)
            if self._has_cached_weights() and not os.access(self._root, os.W_OK):
                if self._cached != self.folder:
                    raise self._explain(PermissionError(errno.EACCES, "Permission denied", str(self._root)))
                # No mmproj file could be added, and the model can do without it.
                self.files = [name for name in self.files if self._has(name) or not name.lower().endswith(".gguf")]
                self._is_from_cache = True
        except HubError as error:
            if self._cached is None:
                raise
            self._use_cache(self._cached, error)

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self._commit

    def label(self, file: str) -> str:
        return str(self.folder / file) if self._has(file) else f"{self._name}/{file}"

    def open(self, file: str, start: int, size: int) -> AbstractContextManager[io.BufferedIOBase]:
        if self._has(file):
            return Folder(self.folder).open(file, start, size)
        self._require_listed(file)
        download = partial(self._download_range, file, start, size)
        try:
            return nullcontext(io.BytesIO(self._retries.run(download, may_wait=not self._has_older_model())))
        except Exception as error:
            raise self._explain(error) from error

    def fetch(self, files: Sequence[str]) -> Path:
        # Not `snapshot_download`, which asks the Hub again and sets no time limit. On this thread, Ctrl-C is prompt.
        for file in files:
            if not self._has(file):
                self._require_listed(file)
                # Once the weights are being fetched, it is too late to turn to an older commit.
                may_wait = _has_weights(files) or not self._has_older_model()
                try:
                    self._retries.run(partial(self._download, file), may_wait=may_wait)
                except Exception as error:
                    raise self._explain(error) from error
        # Until a new commit's weights are here, the old one is the one that can start without a network.
        if self._cached != self.folder and (_has_weights(files) or not self._has_cached_weights()):
            self._record_commit()
        return Folder(self.folder).fetch(files)

    def recover(self, error: MissingFileError | HubError) -> bool:
        """Switches from the cache to the Hub, or the other way, if that may get past the error."""
        if self._is_from_cache:
            self._use_hub(constants.HF_HUB_ETAG_TIMEOUT, may_wait=True)
            return True
        if isinstance(error, HubError) and self._cached and self._has_older_model():
            self._use_cache(self._cached, error)
            return True
        return False

    def _request_listing(self) -> Future[_Listing]:
        """On a thread, because a client's time limit covers neither name look-ups nor the sum of its attempts."""
        listing: Future[_Listing] = Future()

        def request() -> None:
            try:
                with raising_when_busy():
                    info = HfApi().model_info(
                        self._name, revision=self._revision, token=self._token, timeout=constants.HF_HUB_ETAG_TIMEOUT
                    )
                if not (info.sha and info.sha.isalnum()):
                    raise ValueError("the reply names no commit")
                listing.set_result((info.sha, [sibling.rfilename for sibling in info.siblings or ()]))
            except Exception as error:
                listing.set_exception(error)

        threading.Thread(target=request, name="octavo-hub", daemon=True).start()
        return listing

    def _timeout(self) -> float:
        if self._cached is None:
            return constants.HF_HUB_ETAG_TIMEOUT
        earlier = _overdue.get(constants.ENDPOINT)
        return _CACHED_TIMEOUT_SECONDS if earlier is None or earlier.done() else 0.0

    def _use_hub(self, seconds: float, *, may_wait: bool) -> None:
        # The first attempt takes the answer to an earlier call's request, which may have come since.
        earlier = [self._listing] if self._listing else []

        def attempt() -> _Listing:
            self._listing = earlier.pop() if earlier else self._request_listing()
            return _wait_for(self._listing, seconds)

        try:
            self._commit, self.files = self._retries.run(attempt, may_wait=may_wait)
        except Exception as error:
            raise self._explain(error) from error
        self._is_from_cache = False

    def _use_cache(self, snapshot: Path, error: HubError) -> None:
        if not constants.HF_HUB_OFFLINE:
            logger.warning("using the cached files of %s, because %s", self._name, error.cause)
        self._commit, self.files = snapshot.name, Folder(snapshot).files
        self._is_from_cache = True

    def _has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def _has_cached_weights(self) -> bool:
        return self._cached is not None and _has_weights(Folder(self._cached).files)

    def _has_older_model(self) -> bool:
        return self._cached != self.folder and self._has_cached_weights()

    def _require_listed(self, file: str) -> None:
        if file not in self.files:
            raise MissingFileError(f"Cannot get {self._name}: it lacks {file}. Choose another revision or file.")

    def _download(self, file: str) -> None:
        hf_hub_download(self._name, file, revision=self._commit, cache_dir=self._root.parent, token=self._token)

    def _download_range(self, file: str, start: int, size: int) -> bytes:
        url = hf_hub_url(self._name, file, revision=self._commit)
        headers = build_hf_headers(token=self._token)
        headers |= {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        timeout, data = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for piece in response.iter_bytes():
                data += piece[skipped:]
                skipped = max(0, skipped - len(piece))
                if len(data) >= size:
                    break
        return bytes(data[:size])

    @property
    def _reference(self) -> Path:
        return self._root / "refs" / (self._revision or constants.DEFAULT_REVISION)

    def _cached_snapshot(self) -> Path | None:
        commit = self._revision or ""
        with suppress(OSError, ValueError):
            commit = self._reference.read_text("utf-8").strip()
        snapshot = self._root / "snapshots" / commit
        return snapshot if commit.isalnum() and os.path.isdir(snapshot) else None

    def _record_commit(self) -> None:
        """Other processes may be reading the file. A cache that cannot be written still serves this start."""
        if self._revision == self._commit:
            return
        temporary = self._root / f"reference-{secrets.token_hex(8)}"
        with suppress(OSError):
            try:
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_text(self._commit, "utf-8")
                temporary.replace(self._reference)
            finally:
                temporary.unlink(missing_ok=True)

    def _explain(self, error: BaseException) -> HubError:
        return explain(error, self._name, self._revision, self._root.parent)


def _wait_for(listing: Future[_Listing], seconds: float) -> _Listing:
    deadline = time.monotonic() + seconds
    while not listing.done():
        if (left := deadline - time.monotonic()) <= 0:
            if seconds:
                _overdue[constants.ENDPOINT] = listing
            raise TimeoutError("timed out")
        wait([listing], min(left, _WAIT_SECONDS))
    return listing.result()


def _has_weights(files: Iterable[str]) -> bool:
    return any(name.lower().endswith(_WEIGHT_SUFFIXES) for name in files)


def _switch_off_telemetry() -> None:
    """With it, the libraries report on downloads and on the calling program, and make requests of their own."""
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True
        os.environ.setdefault("HF_XET_TELEMETRY_ENABLED", "0")
