"""Rotary position embeddings: their frequencies under each kind of scaling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from octavo.checkpoints.overrides import ROPE_BASE_KEYS
from octavo.errors import ConfigurationError
from octavo.models.config_reader import ConfigReader

_TRAINED_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True, eq=False)
class Rope:
    # [rotated dimensions / 2] of float32
    frequencies: torch.Tensor
    # The longest sequence that these frequencies are meant for.
    context_length: int
    # Multiplies the cosines and the sines.
    scale: float = 1.0
    # For M-RoPE, the axis of position that each frequency reads: time, row or column.
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class RopeRules:
    """What a family's module in Transformers makes of the parameters. It passes over those that it has no use for."""

    # Whether partial_rotary_factor counts.
    is_partial: bool = False
    # For M-RoPE, the default mrope_section.
    sections: tuple[int, int, int] | None = None
    # Whether the frequencies read the axes in turn, and not in three runs.
    interleaves_axes: bool = False
    # The kinds of scaling that stand for longrope.
    longrope_names: tuple[str, ...] = ()


PLAIN_ROPE = RopeRules()


def read_rope(config: ConfigReader, head_size: int, context_length: int, rules: RopeRules = PLAIN_ROPE) -> Rope:
    settings = rope_settings(config)
    if settings.values.get("rope_type") in rules.longrope_names:
        settings = settings.with_values(rope_type="longrope")
    scaling = settings.choice("rope_type", "default", _SCALINGS)
    fraction = settings.number("partial_rotary_factor", 1.0)
    if scaling is _proportional:
        fraction = 1
    elif fraction != 1 and not rules.is_partial:
        if scaling is not _unscaled:
            raise settings.fault("partial_rotary_factor", "1 beside a rope scaling in this family")
        fraction = 1
    dimensions = int(head_size * fraction)
    if dimensions % 2 or not 0 < dimensions <= head_size:
        raise config.fault("head_dim", f"even where it is rotated ({dimensions} of {head_size} dimensions)")
    exponents = torch.arange(0, dimensions, 2, dtype=torch.float32) / dimensions
    frequencies = 1 / settings.positive("rope_theta") ** exponents
    if "frequency_divisors" in settings:
        # A GGUF file brings its scaling already worked out.
        frequencies /= _divisors(settings, "frequency_divisors", len(frequencies))
    scaled = scaling(Rope(frequencies, context_length), settings)
    if rules.sections is None:
        return scaled
    settings = settings.with_defaults(mrope_section=list(rules.sections))
    return replace(scaled, axes=_axes(settings, len(frequencies), rules.interleaves_axes))


def read_rope_of_kind(config: ConfigReader, kind: str, head_size: int, defaults: dict[str, Any]) -> Rope:
    """For a family whose `rope_parameters` have a section for each kind of layer. `defaults` stands for them all."""
    sections = config.with_values(rope_parameters=config.values.get("rope_parameters") or defaults)
    if config.values.get("rope_scaling"):
        raise config.fault("rope_scaling", "null in this family, which takes a scaling from rope_parameters")
    if not sections.section("rope_parameters").section(kind).values:
        raise config.fault("rope_parameters", f"split into {' and '.join(defaults)}")
    own = sections.section("rope_parameters").section(kind).values
    config = config.with_values(rope_parameters=own, original_max_position_embeddings=None)
    return read_rope(config, head_size, config.size("max_position_embeddings"))


def with_default_rope(config: ConfigReader, parameters: dict[str, Any]) -> ConfigReader:
    """For a family that scales its rope unless the config has parameters of its own."""
    is_given = "rope_parameters" in config or config.values.get("rope_scaling")
    return config if is_given else config.with_values(rope_parameters=parameters)


def rope_settings(config: ConfigReader) -> ConfigReader:
    """Transformers 4 has rope_theta beside rope_scaling; 5 has everything in rope_parameters."""
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    beside = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    values = {"rope_theta": 10_000, "partial_rotary_factor": 1, **beside, **(scaling.values or parameters.values)}
    for key in ROPE_BASE_KEYS:
        if key in parameters and key not in scaling and parameters.values[key] != values.get(key):
            raise ConfigurationError(
                f"The model's config has rope_scaling beside rope_parameters, whose {key} Transformers then drops. "
                "Move the scaling into rope_parameters, or take it out and give it in --hf-overrides."
            )
    if "type" in values:
        values.setdefault("rope_type", values["type"])
    if _TRAINED_LENGTH in config:
        values[_TRAINED_LENGTH] = config.values[_TRAINED_LENGTH]
    return ConfigReader(values, config.max_model_len)


def _axes(settings: ConfigReader, count: int, interleaves: bool) -> tuple[int, ...]:
    sizes = settings.values["mrope_section"]
    is_valid = isinstance(sizes, list) and all(isinstance(size, int) and size > 0 for size in sizes)
    if interleaves:
        if not is_valid or len(sizes) != 3 or count < 3:
            raise settings.fault("mrope_section", "three sizes, in a rope of at least three frequencies")
        # Time takes the turns that the other two have no more use for.
        return tuple(index % 3 if index // 3 < sizes[index % 3] else 0 for index in range(count))
    if not is_valid or len(sizes) != 3 or sum(sizes) != count:
        raise settings.fault("mrope_section", f"three sizes that add up to {count}")
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))


def _divisors(settings: ConfigReader, key: str, count: int) -> torch.Tensor:
    divisors = settings.values.get(key)
    is_sized = isinstance(divisors, list) and len(divisors) == count
    if not (is_sized and all(isinstance(value, int | float) and value > 0 for value in divisors or ())):
        raise settings.fault(key, f"a list of {count} positive numbers")
    return torch.tensor(divisors, dtype=torch.float32)


def _unscaled(rope: Rope, settings: ConfigReader) -> Rope:
    return rope


def _dynamic(rope: Rope, settings: ConfigReader) -> Rope:
    """It changes nothing within max_position_embeddings. Past that, it would turn the cached keys at every step."""
    if (settings.max_model_len or 0) > rope.context_length:
        raise ConfigurationError(
            f"Octavo runs the rope_type dynamic for the first {rope.context_length:,} positions only. "
            "Lower max_model_len, or scale by yarn."
        )
    return rope


def _linear(rope: Rope, settings: ConfigReader) -> Rope:
    factor = settings.positive("factor")
    return Rope(rope.frequencies / factor, int(rope.context_length * factor))


def _proportional(rope: Rope, settings: ConfigReader) -> Rope:
    """The pairs and frequencies are those of a whole head, but only the fastest of them turn."""
    fraction, frequencies = settings.number("partial_rotary_factor", 1.0), rope.frequencies.clone()
    if fraction > 1:
        raise settings.fault("partial_rotary_factor", "at most 1")
    frequencies[int(fraction * len(frequencies)) :] = 0
    return replace(rope, frequencies=frequencies / settings.positive("factor", 1.0))


def _blend(rope: Rope, factor: float, kept: torch.Tensor) -> Rope:
    """Slow each frequency by `factor`, except for its fraction in `kept`."""
    return replace(rope, frequencies=torch.lerp(rope.frequencies / factor, rope.frequencies, kept.clamp(0, 1)))


def _llama3(rope: Rope, settings: ConfigReader) -> Rope:
    trained_length = settings.size(_TRAINED_LENGTH, rope.context_length)
    turns = rope.frequencies * trained_length / math.tau
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    return _blend(rope, settings.positive("factor"), (turns - low) / max(high - low, 1e-9))


def _yarn(rope: Rope, settings: ConfigReader) -> Rope:
    trained_length = settings.size(_TRAINED_LENGTH, rope.context_length)
    factor = settings.positive("factor", rope.context_length / trained_length)
    pairs, base = len(rope.frequencies), settings.positive("rope_theta")
    if base == 1:
        raise settings.fault("rope_theta", "other than 1 beside yarn")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained_length / (times * math.tau), base)

    fast, slow = (
        pair_that_turns(settings.positive("beta_fast", 32)),
        pair_that_turns(settings.positive("beta_slow", 1)),
    )
    if settings.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    blended = _blend(rope, factor, 1 - (torch.arange(pairs) - fast) / (slow - fast or 0.001))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    over, under = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    scale = settings.number("attention_factor", magnitude(over) / magnitude(under) if over and under else magnitude(1))
    return Rope(blended.frequencies, max(rope.context_length, int(trained_length * factor)), scale)


def _longrope(rope: Rope, settings: ConfigReader) -> Rope:
    """Cached keys cannot change with a sequence's length, so the engine's limit chooses the factors, as in vLLM."""
    trained_length = settings.size(_TRAINED_LENGTH, rope.context_length)
    if trained_length == 1:
        raise settings.fault(_TRAINED_LENGTH, "above 1 beside longrope")
    is_long = (settings.max_model_len or rope.context_length) > trained_length
    divisors = _divisors(settings, "long_factor" if is_long else "short_factor", len(rope.frequencies))
    stretch = max(1, settings.positive("factor", rope.context_length / trained_length))
    scale = settings.number("attention_factor", math.sqrt(1 + math.log(stretch, trained_length)))
    return Rope(rope.frequencies / divisors, rope.context_length, scale)


_SCALINGS: dict[str, Callable[[Rope, ConfigReader], Rope]] = {
    "default": _unscaled,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "mrope": _unscaled,
    "proportional": _proportional,
    "yarn": _yarn,
}
