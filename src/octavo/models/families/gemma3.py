"""Gemma 3's text model: Gemma 2 with head norms, mostly windowed layers, and a rope for each kind of layer."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import Attention, with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import gemma2, llama
from octavo.models.rope import read_rope


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(vocab_size=262_208, max_position_embeddings=131_072, final_logit_softcapping=None)
    # Transformers 5 has a section for each kind of layer. In 4, the usual keys are those of the full layers.
    ropes = config.section("rope_parameters")
    if ropes.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.fault("rope_parameters", "split into full_attention and sliding_attention")
    config = config.with_values(original_max_position_embeddings=None)
    full_parameters = ropes.section("full_attention").values | config.section("rope_scaling").values
    full = config.with_defaults(rope_theta=1e6).with_values(rope_parameters=full_parameters, rope_scaling=None)
    windowed = config.with_values(
        rope_theta=config.number("rope_local_base_freq", 10_000),
        rope_scaling=None,
        rope_parameters=ropes.values.get("sliding_attention"),
    )
    period = config.size("sliding_window_pattern", 6)
    # Transformers reads the cap on scores, and never applies it.
    spec = gemma2.describe(full.with_values(attn_logit_softcapping=None), lambda layer: (layer + 1) % period != 0)
    # The length in the config already counts the scaling.
    length = config.size("max_position_embeddings")
    first = spec.blocks[0].mixer
    assert isinstance(first, Attention)
    full_rope = replace(first.rope, context_length=length)
    windowed_rope = read_rope(windowed, first.heads.head_size, length)

    def complete(layer: int, own: Attention) -> Attention:
        return replace(own, rope=windowed_rope if own.heads.window else full_rope, head_norms=("q_norm", "k_norm"))

    return with_attention(spec, complete)


def describe_text_part(config: ConfigReader) -> DecoderSpec:
    """The larger models come with a vision tower, which is not read."""
    llama.require_usual_layers(config)
    spec = describe(config.section("text_config"))
    names = spec.names.beside("vision_tower", "multi_modal_projector")
    # In Transformers, the output layer belongs to the whole model, which has no cap.
    return replace(spec, names=names, ties_embedding=config.flag("tie_word_embeddings", True), logit_cap=None)
