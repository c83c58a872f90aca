"""Reads the limits on images, in each of the forms that vLLM has had."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, TypeGuard

from octavo.common.suggestions import did_you_mean
from octavo.errors import ConfigurationError

_DEFAULT_IMAGE_COUNT = 64
# Commands for vLLM often limit the last two, which Octavo refuses in any number.
_KINDS = ("image", "video", "audio")
_SIDES = ("width", "height")


def images_per_prompt(limits: Mapping[str, Any] | None) -> int:
    counts = {}
    for kind, limit in (limits or {}).items():
        if kind not in _KINDS:
            raise ConfigurationError(
                f"limit_mm_per_prompt has no key {reprlib.repr(kind)}.{did_you_mean(str(kind), _KINDS)}"
            )
        count = limit.get("count", _DEFAULT_IMAGE_COUNT) if isinstance(limit, Mapping) else limit
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ConfigurationError(
                f"limit_mm_per_prompt needs a count of 0 or more for {kind}, not {reprlib.repr(count)}."
            )
        counts[kind] = count
        for key in _SIDES if isinstance(limit, Mapping) else ():
            if limit.get(key) is not None and not _is_positive(limit[key]):
                raise ConfigurationError(
                    f"limit_mm_per_prompt needs a {key} of 1 pixel or more, not {reprlib.repr(limit[key])}."
                )
    return counts.get("image", _DEFAULT_IMAGE_COUNT)


def most_image_tokens(
    limits: Mapping[str, Any] | None, processor_kwargs: Mapping[str, Any] | None, token_pixels: int | None
) -> int | None:
    """Of one image, if the user has limited that. `token_pixels` is None where an image's size does not count."""
    settings, image = processor_kwargs or {}, (limits or {}).get("image")
    size = settings.get("size")
    pixels = [settings.get("max_pixels") or (size.get("longest_edge") if isinstance(size, Mapping) else None)]
    if isinstance(image, Mapping) and all(map(image.get, _SIDES)):
        pixels.append(image["width"] * image["height"])
    counts = [-(-count // token_pixels) for count in pixels if token_pixels and _is_positive(count)]
    return min(filter(_is_positive, [*counts, settings.get("max_soft_tokens")]), default=None)


def _is_positive(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
