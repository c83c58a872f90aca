"""Qwen3-Next: the forerunner of Qwen3.5's expert models, with fused matrices in its delta nets."""

from __future__ import annotations

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import (
    qwen2_moe,
    qwen3_5,
    qwen3_5_moe,
)

_DEFAULTS = qwen3_5_moe.DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10, "intermediate_size": 5632}


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    experts = qwen2_moe.read_experts(config, normalizes=config.flag("norm_topk_prob", True))
    return qwen2_moe.with_experts(qwen3_5.describe(config, is_fused=True), config, experts)
