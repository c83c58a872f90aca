"""A digest of all that the bytes of a cached block depend on, beside the tokens, images, salt and adapter."""

from __future__ import annotations

import hashlib
import json
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from octavo.checkpoints.damage import unreadable
from octavo.checkpoints.processor_files import PROJECTOR_KEY, read_processor_settings
from octavo.common.logs import logger
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.loading.weight_stamps import FileStamp
from octavo.models.vision.model import VisionModelSpec
from octavo.scheduler.disk.entry_files import EntryFiles
from octavo.scheduler.disk.folder import CacheFolder

# The others cannot change a bit, or show in the plan or in a block's hash. `max_model_len` can choose the rope.
_KEYED_ARGUMENTS = (
    "dtype",
    "quantization",
    "load_format",
    "max_model_len",
    "block_size",
    "kv_cache_dtype",
    "enable_lora",
)
# They convert weights, compute the rope's frequencies and resize images.
_LIBRARIES = ("numpy", "pillow", "torch")
# The coarsest clock of a file system. A second write this soon after the first may leave the same stamp.
_TICK_NANOSECONDS = 2 * 10**9
_READ_BYTES = 2**20


def identify_cache(
    plan: ModelPlan, weights: Sequence[FileStamp], piece_sizes: list[list[int]], folder: CacheFolder
) -> bytes:
    """`weights` were stamped before they were loaded. It depends on no path and no file's time."""
    digests = EntryFiles(folder, b"digests of weights")
    parts = {
        "weights": [_digest_weights(stamp, digests).hex() for stamp in weights],
        # A projector's entry has its path and its processor's settings. Its file is among the weights.
        "config": {key: value for key, value in plan.source.config.items() if key != PROJECTOR_KEY},
        "images": read_processor_settings(plan.source)[0] if isinstance(plan.spec, VisionModelSpec) else None,
        "arguments": [getattr(plan.arguments, name) for name in _KEYED_ARGUMENTS],
        "model": [type(plan.spec).__name__, plan.tasks, plan.conversion],
        "cache": [plan.cache, plan.layer_groups, plan.max_drafts * bool(plan.cache_layout.states), piece_sizes],
        "build": digest_build(),
        "processor": [plan.choice.instruction_set, torch.backends.cpu.get_cpu_capability()],
    }
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).digest()


def _digest_weights(stamp: FileStamp, digests: EntryFiles) -> bytes:
    """Of every byte, since a fine-tune may differ in a few. It is kept under the stamp, so a file is read once."""
    key, digest, now = repr(stamp).encode(), bytearray(hashlib.sha256().digest_size), time.time_ns()
    is_known = digests.has(key) and digests.read(key, [memoryview(digest)]) is not None
    if not is_known:
        logger.info("taking a digest of %s for the prefix cache", stamp.path.name)
        digest[:] = _digest_file(stamp.path)
    if FileStamp.take(stamp.path) != stamp:
        raise CheckpointError(f"{stamp.path} changed while it was being loaded. Start again once it is complete.")
    if is_known:
        digests.touch(key, now)
    elif all(abs(now - moment) > _TICK_NANOSECONDS for moment in (stamp.modified_ns, stamp.changed_ns)):
        with suppress(OSError):
            digests.write(key, [memoryview(digest)], 0, now)
    return bytes(digest)


@cache
def digest_build() -> str:
    """Of the code itself, since a checkout changes without a new version."""
    from octavo.ops.cpu import _native

    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    # The C library computes sines and logarithms.
    system = (platform.system(), platform.machine(), platform.libc_ver(), platform.mac_ver()[0])
    digest = hashlib.sha256(repr([system, [version(name) for name in _LIBRARIES]]).encode())
    for path in (Path(_native.__file__), *sources):
        digest.update(_digest_file(path))
    return digest.hexdigest()


def _digest_file(path: Path) -> bytes:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while piece := file.read(_READ_BYTES):
                digest.update(piece)
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.digest()
