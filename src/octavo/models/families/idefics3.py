"""Idefics3 and SmolVLM: Llama under a SigLIP tower."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.families import llama, qwen2
from octavo.models.vision.model import VisionModelSpec
from octavo.models.vision.siglip import ShuffleConnector, describe_siglip

# Some configs leave out every size that is Llama's default.
_LLAMA_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def describe(config: ConfigReader) -> VisionModelSpec:
    llama.require_usual_layers(config)
    text = config.section("text_config").with_defaults(**_LLAMA_DEFAULTS)
    decoder = text.choice("model_type", "llama", {"llama": llama.describe, "qwen2": qwen2.describe})(text)
    decoder = replace(
        decoder,
        ties_embedding=decoder.ties_embedding or config.flag("tie_word_embeddings", False),
        names=replace(decoder.names, prefixes=("model.text_model.",)),
    )
    vision = config.section("vision_config").with_defaults(hidden_size=1152, patch_size=32, num_attention_heads=16)
    tower = describe_siglip(vision, ShuffleConnector(decoder.hidden_size), ("model.vision_model.",))
    tower = replace(tower, merge_size=config.size("scale_factor", 2), buckets_positions=True)
    return VisionModelSpec(decoder, tower, config.size("image_token_id", 128_257))
