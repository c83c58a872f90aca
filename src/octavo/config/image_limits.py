"""Reads `limit_mm_per_prompt` in each of the forms that vLLM has had."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from octavo.common.suggestions import did_you_mean
from octavo.errors import ConfigurationError

_DEFAULT_IMAGE_COUNT = 64
# Commands for vLLM often limit the last two, which Octavo refuses in any number.
_KINDS = ("image", "video", "audio")


def images_per_prompt(limits: Mapping[str, Any] | None) -> int:
    counts = {}
    for kind, limit in (limits or {}).items():
        if kind not in _KINDS:
            raise ConfigurationError(
                f"limit_mm_per_prompt has no key {reprlib.repr(kind)}.{did_you_mean(str(kind), _KINDS)}"
            )
        # Its other keys size the dummy input with which vLLM measures memory.
        count = limit.get("count", _DEFAULT_IMAGE_COUNT) if isinstance(limit, Mapping) else limit
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ConfigurationError(
                f"limit_mm_per_prompt needs a count of 0 or more for {kind}, not {reprlib.repr(count)}."
            )
        counts[kind] = count
    return counts.get("image", _DEFAULT_IMAGE_COUNT)
