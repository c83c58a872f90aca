"""GLM-4.5 to 4.7: experts that are routed by sigmoids within groups, a shared expert, and half a head's rope."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.experts import MixtureOfExperts, SharedExpert, read_routing
from octavo.models.families import llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.names import DraftHeadNames, Names
from octavo.models.rope import RopeRules
from octavo.models.windows import without_windows

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 8,
}


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    spec = without_windows(llama.describe_layers(config, RopeRules(is_partial=True)), config)
    norms = ("q_norm", "k_norm") if config.flag("use_qk_norm", False) else ()
    spec = with_attention(spec, lambda layer, own: replace(own, output_bias=False, head_norms=norms))
    experts, dense = _experts(config), config.count("first_k_dense_replace", 1)
    spec = spec.with_blocks(lambda layer, block: block if layer < dense else replace(block, mlp=experts))
    # The layers that draft tokens follow the model's own.
    drafting = range(config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 1)))
    heads = tuple(DraftHeadNames.after_layers(len(spec.blocks) + index) for index in drafting)
    return replace(spec, names=Names(ignored=tuple(head.prefix for head in heads), draft_heads=heads[:1]))


def _experts(config: ConfigReader) -> MixtureOfExperts:
    count = config.size("num_local_experts", config.size("n_routed_experts", 128))
    routing = read_routing(config, count, normalizes=config.flag("norm_topk_prob", True))
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if count % groups or count < 2 * groups:
        raise config.fault("n_group", f"such that the {count} experts make equal groups of two or more")
    if top_groups > groups or top_groups * count // groups < routing.top_count:
        raise config.fault("topk_group", "at most n_group, with room in those groups for num_experts_per_tok")
    expert = GatedMlp(config.size("moe_intermediate_size"), config.activation("hidden_act", "silu"))
    shared_width = expert.width * config.count("n_shared_experts", 1)
    return MixtureOfExperts(
        expert,
        replace(routing, scoring="sigmoid", epsilon=1e-20, group_count=groups, top_group_count=top_groups),
        SharedExpert(replace(expert, width=shared_width), "shared_experts") if shared_width else None,
        scale=config.positive("routed_scaling_factor", 1.0),
        choice_bias="gate.e_score_correction_bias",
    )
