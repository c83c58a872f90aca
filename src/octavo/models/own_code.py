"""Finds the classes that a checkpoint brings in its `auto_map`, to run in place of those of Transformers."""

from __future__ import annotations

import re
from typing import Any

from octavo.errors import CheckpointError

GENERATOR_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
POOLING_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForSequenceClassification", "AutoModelForCausalLM")
PROCESSOR_CLASSES = ("AutoProcessor", "AutoImageProcessor")
DROP_TRUST = "Without --trust-remote-code, it runs as the plain model of its model_type, as in Transformers."
# Octavo's nomic_bert does what these classes do, and refuses the settings under which they would differ.
_NATIVE_CLASSES = re.compile(r"(.*--)?(configuration|modeling)_hf_nomic_bert\.NomicBert\w+")


def own_classes(config: dict[str, Any], kinds: tuple[str, ...]) -> str:
    """Their names, for a message. Empty if it has none of those kinds."""
    classes = config.get("auto_map") or {}
    if not isinstance(classes, dict):
        raise CheckpointError(f"In the model's config, auto_map must be an object, but is {classes!r:.80}.")
    names = [str(classes[kind]) for kind in kinds if classes.get(kind)]
    is_nomic = config.get("model_type") == "nomic_bert"
    return ", ".join(name for name in names if not (is_nomic and _NATIVE_CLASSES.fullmatch(name)))


def refuse_own_classes(config: dict[str, Any], kinds: tuple[str, ...], job: str) -> None:
    if classes := own_classes(config, kinds):
        raise CheckpointError(
            f"The model has its own code in auto_map ({classes}), which Octavo cannot run to {job}. {DROP_TRUST}"
        )
