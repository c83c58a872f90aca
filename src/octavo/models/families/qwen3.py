"""Qwen3: a norm on each query and key head, in place of Qwen2's biases."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import qwen2
from octavo.models.rope import PLAIN_ROPE, RopeRules


def describe(config: ConfigReader, rope: RopeRules = PLAIN_ROPE) -> DecoderSpec:
    spec = qwen2.describe_unbiased(config.with_defaults(head_dim=128), rope)
    return with_attention(spec, lambda layer, own: replace(own, head_norms=("q_norm", "k_norm")))
