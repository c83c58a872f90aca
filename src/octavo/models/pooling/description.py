"""Tells a model that embeds or scores from one that generates, and describes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from octavo.checkpoints.checkpoint import FoundModel
from octavo.config.pooling import PoolerOverrides
from octavo.errors import CheckpointError
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.pooling import bert, modernbert, nomic_bert
from octavo.models.pooling.encoder import TextEncoderSpec
from octavo.models.pooling.heads import describe_cross_encoder, describe_embedder
from octavo.models.pooling.pooler import PoolerSpec
from octavo.models.registry import FAMILIES, GENERATOR_SUFFIXES

ENCODER_FAMILIES: dict[str, Callable[[ConfigReader], TextEncoderSpec]] = {
    "bert": bert.describe_bert,
    "modernbert": modernbert.describe,
    "nomic_bert": nomic_bert.describe,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
}
_CLASSIFIER_SUFFIX = "ForSequenceClassification"
# Their heads can be left out.
_EMBEDDER_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", *GENERATOR_SUFFIXES)


def is_encoder(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in ENCODER_FAMILIES and not config.get("is_decoder")


def is_made_for_pooling(model: FoundModel) -> bool:
    config = model.source.config
    if is_encoder(config) or _has_pooling_module(model):
        return True
    name = _architecture(config)
    is_headless = name.endswith(("Model", _CLASSIFIER_SUFFIX)) and not name.endswith(GENERATOR_SUFFIXES)
    return is_headless and str(config.get("model_type")) in FAMILIES


def describe_pooling_model(
    model: FoundModel, overrides: PoolerOverrides, max_model_len: int | None
) -> tuple[TextEncoderSpec | DecoderSpec, PoolerSpec]:
    config, files = ConfigReader(model.source.config, max_model_len), model.sentence_files
    body, name = describe_body(config), _architecture(config.values)
    if _has_pooling_module(model) or not name or name.endswith(_EMBEDDER_SUFFIXES):
        pooler = describe_embedder(body, files, overrides)
    elif name.endswith(_CLASSIFIER_SUFFIX):
        pooler = describe_cross_encoder(body, config, files, overrides)
    else:
        raise CheckpointError(
            f"{name} neither embeds nor scores. Give a ...Model or a ...{_CLASSIFIER_SUFFIX} checkpoint."
        )
    if isinstance(body, TextEncoderSpec):
        return replace(body, selects_rows=pooler.reads_one_row), pooler
    if pooler.modes != ("lasttoken",):
        raise CheckpointError(
            f"Octavo pools a decoder by its last token only, and this one is set to {' and '.join(pooler.modes)}. "
            "Give a model that was trained for the last token, or an encoder."
        )
    # A tied head that has no tensor of its own takes no memory, and nothing calls it.
    names = replace(body.names, heads=("no_head",), ignored=(*body.names.ignored, *(f"{h}." for h in body.names.heads)))
    return replace(body, ties_embedding=True, names=names), pooler


def describe_body(config: ConfigReader) -> TextEncoderSpec | DecoderSpec:
    model_type = str(config.values.get("model_type"))
    if model_type in ENCODER_FAMILIES:
        return ENCODER_FAMILIES[model_type](config)
    if not config.flag("is_causal", True) or config.flag("use_bidirectional_attention", False):
        raise CheckpointError(
            f"This {model_type!r} model attends in both directions (is_causal, use_bidirectional_attention), which "
            f"Octavo does only for the model types {', '.join(ENCODER_FAMILIES)}."
        )
    spec = FAMILIES[model_type](config) if model_type in FAMILIES else None
    if not isinstance(spec, DecoderSpec):
        raise CheckpointError(
            f"Octavo cannot embed or score with the model type {model_type!r}. It can with "
            f"{', '.join(ENCODER_FAMILIES)} and its own text decoders. To generate text, pass --runner generate."
        )
    return spec


def _has_pooling_module(model: FoundModel) -> bool:
    return model.sentence_files is not None and any(module.kind == "Pooling" for module in model.sentence_files.modules)


def _architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
