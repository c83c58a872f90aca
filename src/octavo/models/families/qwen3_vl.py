"""Qwen3-VL: Qwen3, dense or with experts, with interleaved M-RoPE. Its tower's features are added at several depths."""

from __future__ import annotations

import math
from dataclasses import replace

from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama, qwen2_vl, qwen3, qwen3_moe
from octavo.models.feed_forward import PlainMlp
from octavo.models.rope import RopeRules
from octavo.models.vision.model import VisionModelSpec, join_tower, text_config
from octavo.models.vision.qwen import QwenTowerSpec

_ROPE = RopeRules(sections=(24, 20, 20), interleaves_axes=True)
_TEXT_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
_EXPERT_DEFAULTS = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_MLP_NAMES = ("linear_fc1", "linear_fc2")


def describe_text_part(config: ConfigReader) -> DecoderSpec:
    llama.require_usual_layers(config)
    # Transformers has no windows in this family, and always normalises the experts' weights.
    text = text_config(config).with_defaults(**_TEXT_DEFAULTS).with_values(use_sliding_window=False, layer_types=None)
    if "moe" in config.values["model_type"]:
        spec = qwen3_moe.describe(text.with_defaults(**_EXPERT_DEFAULTS).with_values(norm_topk_prob=True), _ROPE)
    else:
        spec = qwen3.describe(text, _ROPE)
    is_tied = config.flag("tie_word_embeddings", False)
    return replace(spec, names=spec.names.beside("visual"), ties_embedding=is_tied or spec.ties_embedding)


def add_tower(config: ConfigReader, decoder: DecoderSpec) -> VisionModelSpec:
    vision, tower = config.section("vision_config"), describe_tower(config, decoder)
    blocks = vision.values.get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(blocks, list) or not all(block in range(tower.encoder.depth) for block in blocks):
        raise vision.fault("deepstack_visual_indexes", f"a list of the tower's {tower.encoder.depth} blocks")
    if len(set(blocks)) < len(blocks) or len(blocks) >= len(decoder.blocks):
        raise vision.fault("deepstack_visual_indexes", "different blocks, and fewer than the decoder has layers")
    spec = join_tower(decoder, replace(tower, tapped_blocks=tuple(blocks)), config.size("image_token_id", 151_655))
    return replace(spec, deep_feature_count=len(blocks))


def describe_tower(config: ConfigReader, decoder: DecoderSpec) -> QwenTowerSpec:
    """Without the deep features."""
    vision = config.section("vision_config").with_defaults(depth=27, patch_size=16)
    activation = vision.activation("hidden_act", "gelu_pytorch_tanh")
    mlp = PlainMlp(vision.size("intermediate_size", 4304), activation, names=_MLP_NAMES)
    if vision.size("out_hidden_size", 3584) != decoder.hidden_size:
        raise vision.fault("out_hidden_size", f"the decoder's width, {decoder.hidden_size}")
    count = vision.size("num_position_embeddings", 2304)
    if math.isqrt(count) ** 2 != count:
        raise vision.fault("num_position_embeddings", "a square number")
    config, norm = config.with_values(vision_config=vision.values), NormSpec(1e-6, centers=True, bias=True)
    tower = qwen2_vl.describe_tower(config, vision.size("hidden_size", 1152), norm, mlp)
    return replace(tower, merger_names=("norm", *_MLP_NAMES), position_side=math.isqrt(count))
