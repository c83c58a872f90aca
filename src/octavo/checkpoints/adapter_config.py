"""Reads PEFT's adapter_config.json, and refuses whatever is more than a plain LoRA."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo.common.logs import logger
from octavo.errors import CheckpointError

MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and load the result."

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "lora_bias": "trained biases",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "fully trained rows of the embeddings",
    "target_parameters": "updates of experts or other bare parameters",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# The others, such as PiSSA's, subtract from the base's weights, and the adapter is right only beside those.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Those that are read here, or that matter only to training. `fan_in_fan_out` tells how the base stores its matrices:
# the adapter's have one layout either way.
_KNOWN = """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform
    loftq_config lora_alpha lora_dropout lora_ga_config megatron_config megatron_core merge_weights peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules target_modules_to_tie task_type
    use_rslora velora_config"""


@dataclass(frozen=True)
class _ByModule:
    default: float
    # The first that matches counts.
    exceptions: tuple[tuple[re.Pattern[str], float], ...]

    def of(self, module: str) -> float:
        return next((value for pattern, value in self.exceptions if pattern.fullmatch(module)), self.default)


@dataclass(frozen=True)
class AdapterConfig:
    base_name: str | None
    # The ends of the names of the modules that it adapts in every layer. Empty if it picks them in another way.
    targets: tuple[str, ...]
    ranks: _ByModule
    alphas: _ByModule
    is_rank_stabilized: bool

    def scale(self, module: str) -> float:
        rank = self.ranks.of(module)
        return self.alphas.of(module) / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_adapter_config(values: Mapping[str, Any]) -> AdapterConfig:
    _refuse_variants(values)
    known = {*_KNOWN.split(), *_UNSUPPORTED}
    unknown = [key for key, value in values.items() if value and key not in known]
    # PEFT gives such names to its variants. Trainers add notes under others.
    if variant := next((key for key in unknown if key.startswith("use_") or key.endswith("_config")), None):
        raise CheckpointError(f"It sets {variant[:200]}, a variant of LoRA that Octavo does not know. {MERGE}")
    if unknown:
        logger.warning("an adapter's config sets %.200r, which Octavo does not know and does not apply", unknown)
    base_name, targets = values.get("base_model_name_or_path"), values.get("target_modules")
    # Layer 0 is written as a plain 0.
    skips_layers = values.get("layers_to_transform") not in (None, []) or values.get("exclude_modules")
    return AdapterConfig(
        base_name=base_name if isinstance(base_name, str) and base_name else None,
        targets=tuple(map(str, targets)) if isinstance(targets, list) and not skips_layers else (),
        ranks=_read_by_module(values, "r", "rank_pattern", is_count=True),
        alphas=_read_by_module(values, "lora_alpha", "alpha_pattern", is_count=False),
        is_rank_stabilized=bool(values.get("use_rslora")),
    )


def _refuse_variants(values: Mapping[str, Any]) -> None:
    kind = values.get("peft_type", "LORA")
    if kind != "LORA":
        raise CheckpointError(f"Its peft_type is {reprlib.repr(kind)}, and Octavo runs only LORA. {MERGE}")
    for key, feature in _UNSUPPORTED.items():
        if values.get(key):
            raise CheckpointError(f"It sets {key}, and Octavo does not support {feature}. {MERGE}")
    if values.get("bias") not in (None, "none"):
        raise CheckpointError(f"It sets bias, and Octavo does not support trained biases. {MERGE}")
    if (initialization := values.get("init_lora_weights")) not in _PLAIN_INITIALIZATIONS:
        raise CheckpointError(
            f"Its init_lora_weights is {reprlib.repr(initialization)}, so it needs a base whose weights were changed. "
            "Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion, or merge it into the model."
        )


def _read_by_module(values: Mapping[str, Any], key: str, pattern_key: str, *, is_count: bool) -> _ByModule:
    def number(value: Any, name: str) -> float:
        is_valid = type(value) is int and 0 < value < 2**31 if is_count else _is_finite(value)
        if not is_valid:
            raise _fault(name, "a positive integer" if is_count else "a number", value)
        return float(value)

    patterns = values.get(pattern_key) or {}
    if not isinstance(patterns, dict):
        raise _fault(pattern_key, "an object", patterns)
    exceptions = []
    for text, value in patterns.items():
        try:
            # A key stands for the whole name, or for its end after a dot.
            pattern = re.compile(rf"(?:.*\.)?(?:{text})")
        except re.error:
            raise _fault(f"each key of {pattern_key}", "a regular expression", text) from None
        exceptions.append((pattern, number(value, f"each value of {pattern_key}")))
    # PEFT's default for both.
    return _ByModule(number(values.get(key, 8), key), tuple(exceptions))


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _fault(name: str, expected: str, value: object) -> CheckpointError:
    return CheckpointError(f"In its config, {name} must be {expected}, but is {reprlib.repr(value)}. Repair the file.")
