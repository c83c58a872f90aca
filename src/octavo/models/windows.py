"""Which kind each layer is, and which layers attend to a sliding window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from octavo.errors import ConfigurationError
from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec

FULL, SLIDING = "full_attention", "sliding_attention"
_LAYER_TYPES = (FULL, SLIDING)


def read_layer_types(config: ConfigReader, count: int, known: Sequence[str], rule: Callable[[int], str]) -> list[str]:
    """`rule` is the family's, for a config that does not list them."""
    kinds = config.values.get("layer_types") or list(map(rule, range(count)))
    # A config whose num_hidden_layers was lowered still lists the other layers.
    if not isinstance(kinds, list) or len(kinds) < count or any(kind not in known for kind in kinds):
        raise config.fault("layer_types", f"a list of {count}, each {' or '.join(known)}")
    if not set(kinds[:count]) & set(_LAYER_TYPES):
        raise config.fault("layer_types", f"a list with {FULL} among its first {count} layers")
    return kinds[:count]


def with_windows(spec: DecoderSpec, config: ConfigReader, is_windowed: Callable[[int], bool]) -> DecoderSpec:
    """`is_windowed` is the family's rule, for a config that does not list its `layer_types`."""
    windowed = _windowed_layers(spec, config, is_windowed)
    if "sliding_window" not in config:
        return spec
    windows = [config.size("sliding_window") if own else None for own in windowed]
    return with_attention(spec, lambda layer, own: replace(own, heads=replace(own.heads, window=windows[layer])))


def with_one_window(spec: DecoderSpec, config: ConfigReader) -> DecoderSpec:
    """For a family that has one mask for all layers, whatever `layer_types` says."""
    return with_windows(spec, config.with_values(layer_types=None), lambda layer: True)


def without_windows(spec: DecoderSpec, config: ConfigReader) -> DecoderSpec:
    """For a family that has none. Given one, Transformers reads a prompt without it, and then decodes with it."""
    is_windowed = any(_windowed_layers(spec, config, lambda layer: config.flag("use_sliding_window", True)))
    length = config.max_model_len or spec.context_length
    for key in ("sliding_window", "attention_chunk_size"):
        if is_windowed and config.values.get(key) and config.size(key) < length:
            listed = " for its layer_types" if "layer_types" in config else ""
            raise ConfigurationError(
                f"The model's config sets {key}{listed}, which its family does not have. Pass --max-model-len "
                f"{config.size(key)} to stay within it, or --hf-overrides '{{\"{key}\": null}}' to see all tokens."
            )
    return spec


def _windowed_layers(spec: DecoderSpec, config: ConfigReader, is_windowed: Callable[[int], bool]) -> list[bool]:
    kinds = read_layer_types(config, len(spec.blocks), _LAYER_TYPES, lambda layer: _LAYER_TYPES[is_windowed(layer)])
    return [kind == SLIDING for kind in kinds]
