"""Finds the Transformers class for a config, and makes its module without any weights."""

from __future__ import annotations

import copy
import inspect
import json
import re
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel, masking_utils
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from octavo.config.settings import ModelSource
from octavo.models.fallback.attention import IMPLEMENTATION
from octavo.models.own_code import GENERATOR_CLASSES, own_classes

_RECURRENT_LAYERS = ("mamba", "linear_attention", "conv", "hybrid")
_OWN_ATTENTION = "it computes attention by itself, and not through Transformers' attention interface"
_LARGE_TENSOR = 1 << 24
_DEFAULT_CONTEXT_LENGTH = 2048
# Positions pass through float32.
_LONGEST_CONTEXT = 1 << 24


class ObstacleError(Exception):
    """Why a model cannot run. The message is a clause, such as "it is an encoder-decoder"."""


class _LargeTensorsOnMeta(TorchFunctionMode):
    """The system may refuse a stack of experts in float32, although nothing is ever written to it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            tensor = func(*args, **{**(kwargs or {}), "device": "meta"})
            if tensor.numel() >= _LARGE_TENSOR:
                return tensor
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any

    def create(self) -> PreTrainedModel:
        """Its parameters are on the meta device. Its buffers, which follow from the config, are real."""
        thread = threading.get_ident()

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            if threading.get_ident() != thread or parameter.is_meta:
                return None
            return nn.Parameter(parameter.to("meta"), requires_grad=False)

        config = copy.deepcopy(self.config)
        hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
        with hook, _LargeTensorsOnMeta(), torch.random.fork_rng([]):
            try:
                model: PreTrainedModel = self.model_class._from_config(
                    config, dtype=torch.float32, attn_implementation=IMPLEMENTATION, experts_implementation="eager"
                )
            except KeyError as error:
                for rope in self._ropes:
                    if error.args == (rope["rope_type"],):
                        known = ", ".join(["default", *ROPE_INIT_FUNCTIONS])
                        raise ObstacleError(f"rope_type must be one of {known}, but is {error}") from None
                if error.args == (IMPLEMENTATION,):
                    raise ObstacleError(_OWN_ATTENTION) from None
                raise
        model.eval()
        return model

    @property
    def context_length(self) -> int:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH
        lengths = [_LONGEST_CONTEXT]
        for rope in self._ropes:
            trained = rope.get("original_max_position_embeddings") or stated
            if rope["rope_type"] == "longrope":
                # Past this, Transformers turns every token of a step by other frequencies.
                lengths.append(trained)
            elif rope["rope_type"] in ("linear", "yarn"):
                lengths.append(max(stated, trained * (rope.get("factor") or 1)))
            else:
                lengths.append(stated)
        return int(min(lengths) if self._ropes else min(stated, _LONGEST_CONTEXT))

    def read_settings(self, values: dict[str, Any]) -> Any:
        """What the module would find in another config, less the keys that its code never names."""

        def named(entry: Any) -> Any:
            if not isinstance(entry, dict):
                return entry
            return {key: named(value) for key, value in entry.items() if key in self._words}

        return named(_make_config(type(self.config), values).to_dict())

    @cached_property
    def _words(self) -> frozenset[str]:
        classes = (*self.model_class.__mro__, *type(self.config).__mro__, masking_utils.AttentionMaskInterface)
        files = {getattr(inspect.getmodule(kind), "__file__", None) for kind in classes}
        return frozenset(
            word for file in filter(None, files) for word in re.findall(r"\w+", Path(file).read_text("utf-8"))
        )

    @property
    def _ropes(self) -> list[dict[str, Any]]:
        """There is one set of parameters, or one for each type of layer."""
        parameters = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope]


def find_architecture(source: ModelSource, trust_remote_code: bool) -> Architecture:
    if '"frequency_divisors"' in json.dumps(source.config):
        raise ObstacleError("Transformers does not read a GGUF file's rope scaling")
    config_class, model_class = _find_classes(source, trust_remote_code)
    architecture = Architecture(model_class, _make_config(config_class, source.config))
    _check_config(architecture)
    return architecture


def _make_config(config_class: Any, values: dict[str, Any]) -> Any:
    # JSON has no infinity, so Transformers writes an object for it.
    values = json.loads(
        json.dumps(values), object_hook=lambda entry: float(entry["__float__"]) if "__float__" in entry else entry
    )
    # Our checkpoint reader deals with it.
    values.pop("quantization_config", None)
    return config_class.from_dict(values)


def _find_classes(source: ModelSource, trust_remote_code: bool) -> tuple[Any, Any]:
    model_type, custom = str(source.config.get("model_type")), source.config.get("auto_map") or {}
    if model_type == "mistral" and "layer_types" in source.config:
        # As AutoConfig does: only this module gives each layer its own mask.
        model_type = "ministral"
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401 (lazy)
    is_built_in = config_class is not None and config_class in MODEL_FOR_CAUSAL_LM_MAPPING
    reference = custom.get("AutoModelForCausalLM")
    if trust_remote_code and own_classes(source.config, GENERATOR_CLASSES):
        if not reference:
            raise ObstacleError("it names no AutoModelForCausalLM")
        if "AutoConfig" in custom:
            config_class = get_class_from_dynamic_module(custom["AutoConfig"], source.folder)
        model_class: Any = get_class_from_dynamic_module(reference, source.folder)
        return config_class or model_class.config_class, model_class
    # Many repositories still hold the code of a class that Transformers has since taken in.
    if reference and not (is_built_in and hasattr(transformers, reference.rpartition(".")[2])):
        raise ObstacleError(
            f"it needs code from its own repository ({reference}). Read that code, then pass --trust-remote-code"
        )
    if config_class is None:
        raise ObstacleError(f"Transformers {transformers.__version__} does not know it. A newer release may")
    if not is_built_in:
        is_encoder_decoder = source.config.get("is_encoder_decoder")
        raise ObstacleError("it is an encoder-decoder" if is_encoder_decoder else "it is no causal language model")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    if model_class.config_class is not config_class and config_class.sub_configs:
        raise ObstacleError("its decoder is one part of a model with other inputs than text")
    return config_class, model_class


def _check_config(architecture: Architecture) -> None:
    """What a short probe cannot see, and what has a plainer reason here than a probe would give."""
    config, model_class = architecture.config, architecture.model_class
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise ObstacleError("it is an encoder-decoder (is_encoder_decoder)")
    if getattr(text, "use_bidirectional_attention", False) is True:
        raise ObstacleError("its tokens attend to later ones, as in an encoder (use_bidirectional_attention)")
    # The probe would see it in the mask, but not every module hands it on to that.
    if False in (getattr(config, "is_causal", True), getattr(text, "is_causal", True)):
        raise ObstacleError("its tokens attend to later ones, as in an encoder (is_causal)")
    for kind in getattr(text, "layer_types", None) or ():
        if kind in _RECURRENT_LAYERS:
            raise ObstacleError(f"it has state-space or recurrent layers ({kind}), whose state is not a KV cache")
        # A sparse layer may look like a full one over a few tokens.
        if "sparse" in kind or "compressed" in kind:
            raise ObstacleError(f"it has layers that attend to a selection of the tokens ({kind})")
    if getattr(text, "num_kv_shared_layers", 0):
        raise ObstacleError("some of its layers share the keys and values of others")
    if getattr(text, "attn_temperature_tuning", False):
        raise ObstacleError("it scales its queries by their position in the step (attn_temperature_tuning)")
    if not model_class._can_set_attn_implementation():
        raise ObstacleError(_OWN_ATTENTION)
