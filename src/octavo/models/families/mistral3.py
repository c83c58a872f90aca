"""The text model of Mistral Small 3.1 and later, and of Ministral 3. The vision tower is not read."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama, ministral3, mistral


def describe(config: ConfigReader) -> DecoderSpec:
    llama.require_usual_layers(config)
    text = config.section("text_config")
    spec = text.choice("model_type", "mistral", {"mistral": mistral.describe, "ministral3": ministral3.describe})(text)
    names = spec.names.beside("vision_tower", "multi_modal_projector")
    return replace(spec, names=names, ties_embedding=config.flag("tie_word_embeddings", True))
