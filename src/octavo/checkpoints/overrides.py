"""Applies `hf_overrides` to a config. Each value goes under the key that this config's layout uses for it."""

from __future__ import annotations

from typing import Any

# The rope's parameters that hold under any kind of scaling.
ROPE_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section")
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_FULL, _SLIDING = "full_attention", "sliding_attention"
# They describe a model as a whole, and not its decoder.
_OUTER_KEYS = ("model_type", "architectures", "auto_map")
# Where a config has both of a pair, one wins. So an override of either sets both.
_SYNONYMS = (
    ("dtype", "torch_dtype"),
    ("num_experts", "num_local_experts"),
    ("max_position_embeddings", "n_positions"),
)


def override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config of a part, such as `text_config`, is merged. Any other value is replaced."""
    overrides = _reach_decoder(config, overrides)
    merged = dict(config)
    for key, value in overrides.items():
        nested = str(key).endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = override(config[key], value) if nested else value
        merged |= {name: value for names in _SYNONYMS if key in names for name in names if name in config}
    # A value of another type is for the config's reader to refuse.
    if all(isinstance(values.get(key) or {}, dict) for values in (config, overrides) for key in _ROPE_SECTIONS):
        merged |= _override_rope(config, overrides)
    return merged


def _reach_decoder(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Beside a vision tower, the decoder's keys are in `text_config`, or in older files at the top."""
    given = overrides.get("text_config", {})
    if not isinstance(given, dict):
        return overrides
    if isinstance(config.get("text_config"), dict):
        own = {key: value for key, value in overrides.items() if key not in _OUTER_KEYS}
        own = {key: value for key, value in own.items() if not str(key).endswith("_config")}
        return {**overrides, "text_config": own | given}
    if "vision_config" in config:
        return {key: value for key, value in overrides.items() if key != "text_config"} | given
    return overrides


def _override_rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The sections of the rope that change. An override may have the layout of Transformers 4 or 5, as may a config."""
    if not overrides.keys() & {*_ROPE_SECTIONS, *ROPE_BASE_KEYS, "rope_local_base_freq"}:
        return {}
    stored, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    given = (overrides.get("rope_parameters") or {}) | (overrides.get("rope_scaling") or {})
    base = {key: overrides[key] for key in ROPE_BASE_KEYS if key in overrides}
    # A null takes the scaling away.
    clears = not given and bool(overrides.keys() & set(_ROPE_SECTIONS))
    sections = {kind: value for kind, value in stored.items() if isinstance(value, dict)}
    given_sections = {kind: given.pop(kind) for kind in list(given) if isinstance(given[kind], dict)}
    if not sections and not given_sections:
        rope = _override_section(stored | scaling, base, given, clears)
        if stored:
            return {"rope_parameters": rope, "rope_scaling": None}
        # A repository's own code may take any rope_scaling for a scaling, and know only this layout.
        moved: dict[str, Any] = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        return {**moved, **dict.fromkeys(overrides.keys() & {"rope_parameters"}), "rope_scaling": rope or None}
    # There is a rope for each kind of layer. What names no kind is for the full layers.
    if _FULL in sections or scaling or base or given:
        sections[_FULL] = _override_section(sections.get(_FULL, {}) | scaling, base, given, clears)
    if "rope_local_base_freq" in overrides:
        sections[_SLIDING] = {**sections.get(_SLIDING, {}), "rope_theta": overrides["rope_local_base_freq"]}
    for kind, section in given_sections.items():
        sections[kind] = _override_section(sections.get(kind, {}), {}, section, False)
    return {"rope_parameters": sections, "rope_scaling": None}


def _override_section(old: dict[str, Any], base: dict[str, Any], given: dict[str, Any], clears: bool) -> dict[str, Any]:
    """A scaling that names its kind replaces the old one. Any other changes some of its parameters."""
    if clears or "rope_type" in given or "type" in given:
        old = {key: value for key, value in old.items() if key in ROPE_BASE_KEYS}
    return old | base | given
