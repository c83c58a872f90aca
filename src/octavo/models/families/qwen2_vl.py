"""Qwen2-VL: Qwen2 with M-RoPE, under a tower that attends over the whole image."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama, qwen2
from octavo.models.feed_forward import GatedMlp, PlainMlp
from octavo.models.rope import RopeRules
from octavo.models.vision.encoder import EncoderSpec, read_axial_theta, read_heads
from octavo.models.vision.model import VisionModelSpec, text_config
from octavo.models.vision.qwen import QwenTowerSpec

_TEXT_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}


def describe(config: ConfigReader) -> VisionModelSpec:
    vision = config.section("vision_config")
    width = vision.size("embed_dim", 1280)
    mlp = PlainMlp(int(width * vision.number("mlp_ratio", 4)), vision.activation("hidden_act", "quick_gelu"))
    return assemble(config, describe_tower(config, width, NormSpec(1e-6, centers=True, bias=True), mlp))


def assemble(config: ConfigReader, tower: QwenTowerSpec) -> VisionModelSpec:
    return VisionModelSpec(_describe_decoder(config), tower, config.size("image_token_id", 151_655))


def describe_tower(config: ConfigReader, width: int, norm: NormSpec, mlp: GatedMlp | PlainMlp) -> QwenTowerSpec:
    vision = config.section("vision_config")
    heads = read_heads(vision, "num_attention_heads" if "num_attention_heads" in vision else "num_heads", 16, width)
    patch = vision.size("patch_size", 14)
    if heads.head_size % 4:
        raise vision.fault("num_heads", f"such that the size of a head, {width} / num_heads, is a multiple of 4")
    return QwenTowerSpec(
        encoder=EncoderSpec(width, vision.size("depth", 32), heads, norm, mlp),
        patch_shape=(vision.size("in_channels", 3), vision.size("temporal_patch_size", 2), patch, patch),
        merge_size=vision.size("spatial_merge_size", 2),
        output_width=_text_config(config).size("hidden_size"),
        rope_theta=read_axial_theta(vision, 10_000),
    )


def _text_config(config: ConfigReader) -> ConfigReader:
    return text_config(config).with_defaults(**_TEXT_DEFAULTS)


def _describe_decoder(config: ConfigReader) -> DecoderSpec:
    llama.require_usual_layers(config)
    spec = qwen2.describe(_text_config(config), RopeRules(sections=(16, 24, 24)))
    return replace(
        spec,
        ties_embedding=spec.ties_embedding or config.flag("tie_word_embeddings", False),
        names=replace(spec.names, prefixes=("model.", "model.language_model.")),
    )
