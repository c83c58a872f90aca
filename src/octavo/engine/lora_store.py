"""Keeps the adapters that requests name, and reads one again when its files have changed."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, InvalidRequestError
from octavo.lora.adapter import Adapter
from octavo.lora.request import LoRARequest

if TYPE_CHECKING:
    from octavo.checkpoints.adapter_files import AdapterFiles
    from octavo.checkpoints.checkpoint import Checkpoint
    from octavo.models.adaptable import AdaptableModel

# The coarsest clock of a file system. A second write this soon after the first may leave the same stamps.
_TICK_NANOSECONDS = 2 * 10**9


class AdapterNotFoundError(InvalidRequestError):
    """There is no adapter at a request's path."""


class NamedAdapter(NamedTuple):
    request: LoRARequest
    adapter: Adapter


@dataclass(frozen=True)
class _Entry:
    adapter: Adapter
    files: AdapterFiles
    stamps: dict[str, tuple[int, ...]]
    # Whether any later write is sure to change the stamps.
    has_reliable_stamps: bool

    def is_current(self) -> bool:
        stamps = self.files.stamps()
        # Trainers load an adapter from a temporary folder, and then delete that.
        return not stamps or (self.has_reliable_stamps and stamps == self.stamps)


class AdapterStore:
    """Safe to use from any thread. A request holds its own adapter, so nothing here disturbs one that runs."""

    def __init__(
        self,
        arguments: EngineArgs | None = None,
        model: AdaptableModel | None = None,
        open_checkpoint: Callable[[], Checkpoint] | None = None,
    ) -> None:
        """Without a model, it refuses every adapter."""
        self._arguments = arguments
        self._model = model
        self._open_checkpoint = open_checkpoint
        self._lock = threading.Lock()
        # By path, the least recently used first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # Requests for one adapter wait for one reading of it, and hold up no others.
        self._path_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def load(self, request: object) -> NamedAdapter | None:
        """None for None. This may wait for the disk or the network. Raises `InvalidRequestError`."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise _refusal(f"lora_request must be a LoRARequest, not {type(request).__name__}.")
        if self._model is None or self._arguments is None or self._open_checkpoint is None:
            raise _refusal("A lora_request needs an engine started with enable_lora=True, or --enable-lora.")
        path = _read_path(request)
        with self._lock:
            path_lock = self._path_locks.setdefault(path, threading.Lock())
        with path_lock:
            with self._lock:
                entry = self._entries.get(path)
            if entry is None or request.load_inplace or not entry.is_current():
                entry = _read(request, entry, self._arguments, self._model, self._open_checkpoint)
            with self._lock:
                self._entries.pop(path, None)
                self._entries[path] = entry
                if len(self._entries) > (self._arguments.max_cpu_loras or 4 * self._arguments.max_loras):
                    self._entries.popitem(last=False)
        return NamedAdapter(request, entry.adapter)

    def forget(self, request: LoRARequest) -> None:
        with self._lock:
            self._entries.pop(_read_path(request), None)

    def clear(self) -> None:
        # Without the lock, since a finaliser may call this on a thread that holds it.
        self._entries = OrderedDict()


def _read(
    request: LoRARequest,
    old: _Entry | None,
    arguments: EngineArgs,
    model: AdaptableModel,
    open_checkpoint: Callable[[], Checkpoint],
) -> _Entry:
    # Imported here because it loads torch.
    from octavo.checkpoints.adapter_files import MissingAdapterError, find_adapter

    name, path = request.lora_name, _read_path(request)
    try:
        files = find_adapter(path, arguments) if old is None or request.load_inplace else old.files
        # Taken first, so that a write during the reading shows as a change.
        now, stamps = time.time_ns(), files.stamps()
        config, tensors = files.read_config(), files.read_tensors()
        adapter = model.fit(config, tensors)
        model.check_copies(tensors, open_checkpoint)
    except CheckpointError as error:
        kind = AdapterNotFoundError if isinstance(error, MissingAdapterError) else InvalidRequestError
        raise kind(f"Cannot use the adapter {name!r:.200} from {path!r:.500}. {error}", "lora_request") from error
    if old is not None and old.adapter.digest == adapter.digest:
        adapter = old.adapter
    else:
        logger.info("read the adapter %.200r from %.500r", name, path)
        if config.base_name is not None and _last_part(config.base_name) != _last_part(arguments.model):
            # A copy or a quantised form of the base has another name too, so this is no proof.
            logger.warning("the adapter %.200r fits the model, but was trained on %.200r", name, config.base_name)
    has_reliable_stamps = all(abs(now - stamp[0]) > _TICK_NANOSECONDS for stamp in stamps.values())
    return _Entry(adapter, files, stamps, has_reliable_stamps)


def _read_path(request: LoRARequest) -> str:
    given: object = request.path
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path:
        raise _refusal("A LoRARequest needs a lora_path: the adapter's folder, or its Hugging Face name.")
    return path


def _last_part(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "lora_request")
