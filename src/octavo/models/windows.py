"""Which layers attend to a sliding window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec

_LAYER_TYPES = ("full_attention", "sliding_attention")


def with_windows(spec: DecoderSpec, config: ConfigReader, is_windowed: Callable[[int], bool]) -> DecoderSpec:
    """`is_windowed` is the family's rule, for a config that does not list its `layer_types`."""
    if "sliding_window" not in config:
        return spec
    window, count = config.size("sliding_window"), len(spec.blocks)
    kinds = config.values.get("layer_types") or [_LAYER_TYPES[is_windowed(layer)] for layer in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in _LAYER_TYPES for kind in kinds):
        raise config.fault("layer_types", f"a list of {count}, each {' or '.join(_LAYER_TYPES)}")
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    return spec.with_blocks(
        lambda layer, block: replace(block, attention=replace(block.attention, window=windows[layer]))
    )
