"""Gemma 4 with images. In the larger models, an image's tokens see each other in the windowed layers."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.feed_forward import GatedMlp
from octavo.models.vision.encoder import EncoderSpec, read_axial_theta
from octavo.models.vision.gemma4 import MOST_TOKENS, Gemma4TowerSpec, UnifiedTowerSpec
from octavo.models.vision.model import TowerSpec, VisionModelSpec, join_tower, seeing_whole_images, text_config
from octavo.ops.interface import AttentionSpec

_MLP_NAMES = ("gate_proj.linear", "up_proj.linear", "down_proj.linear")


def add_tower(config: ConfigReader, decoder: DecoderSpec) -> VisionModelSpec:
    vision = config.section("vision_config")
    heads, kv_heads = vision.size("num_attention_heads", 12), vision.size("num_key_value_heads", 12)
    if heads % kv_heads:
        raise vision.fault("num_key_value_heads", f"a divisor of the vision tower's {heads} heads")
    if vision.size("head_dim", 64) % 4:
        raise vision.fault("head_dim", "a multiple of 4 in the vision tower")
    activation = vision.activation("hidden_activation", "gelu_pytorch_tanh")
    encoder = EncoderSpec(
        width=vision.size("hidden_size", 768),
        depth=vision.size("num_hidden_layers", 16),
        attention=AttentionSpec(heads, kv_heads, vision.size("head_dim", 64), 1.0),
        norm=NormSpec(vision.number("rms_norm_eps", 1e-6)),
        mlp=GatedMlp(vision.size("intermediate_size", 3072), activation, names=_MLP_NAMES),
    )
    tower = Gemma4TowerSpec(
        encoder=encoder,
        patch_size=vision.size("patch_size", 16),
        merge_size=vision.size("pooling_kernel_size", 3),
        position_count=vision.size("position_embedding_size", 10_240),
        rope_theta=read_axial_theta(vision, 100),
        output_width=decoder.hidden_size,
        is_clipped=vision.flag("use_clipped_linears", False),
        standardizes=vision.flag("standardize", False),
    )
    return _assemble(config, decoder, tower, None)


def add_unified_tower(config: ConfigReader, decoder: DecoderSpec) -> VisionModelSpec:
    vision = config.section("vision_config")
    width = vision.size("mm_embed_dim", 3840)
    if vision.size("output_proj_dims", 3840) != width:
        raise vision.fault("output_proj_dims", f"the same as mm_embed_dim, {width}")
    tower = UnifiedTowerSpec(
        width=width,
        patch_size=vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3),
        position_count=vision.size("mm_posemb_size", 1120),
        epsilon=vision.number("rms_norm_eps", 1e-6),
        output_width=decoder.hidden_size,
    )
    return _assemble(config, decoder, tower, "vision")


def _assemble(config: ConfigReader, decoder: DecoderSpec, tower: TowerSpec, usual: str | None) -> VisionModelSpec:
    text = text_config(config)
    pad_token_id = int(text.number("pad_token_id", 0))
    if pad_token_id >= decoder.vocabulary_size:
        raise text.fault("pad_token_id", "within the vocabulary")
    spec = replace(join_tower(decoder, tower, config.size("image_token_id", 258_880)), pad_token_id=pad_token_id)
    if text.values.get("use_bidirectional_attention", usual) != "vision":
        return spec
    return seeing_whole_images(spec, MOST_TOKENS, lambda heads: heads.window is not None)
