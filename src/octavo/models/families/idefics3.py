"""Idefics3 and SmolVLM: Llama under a SigLIP tower."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.families import llama, qwen2
from octavo.models.feed_forward import PlainMlp
from octavo.models.vision.encoder import EncoderSpec, read_head_count
from octavo.models.vision.idefics import BLOCK_NAMES, IdeficsTowerSpec
from octavo.models.vision.model import VisionModelSpec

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
    vision = config.section("vision_config")
    vision.require("is_causal", False, "in a vision tower")
    width, patch = vision.size("hidden_size", 1152), vision.size("patch_size", 32)
    activation = vision.activation("hidden_act", "gelu_pytorch_tanh")
    encoder = EncoderSpec(
        width=width,
        depth=vision.size("num_hidden_layers", 12),
        heads=read_head_count(vision, "num_attention_heads", 16, width),
        norm=NormSpec(vision.number("layer_norm_eps", 1e-6), centers=True, bias=True),
        mlp=PlainMlp(vision.size("intermediate_size", 3072), activation),
        names=BLOCK_NAMES,
    )
    tower = IdeficsTowerSpec(
        encoder=encoder,
        patch_shape=(vision.size("num_channels", 3), patch, patch),
        position_side=vision.size("image_size", 224) // patch,
        merge_size=config.size("scale_factor", 2),
        output_width=decoder.hidden_size,
    )
    return VisionModelSpec(decoder, tower, config.size("image_token_id", 128_257))
