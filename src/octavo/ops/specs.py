"""The shapes and options that layers are built from, alike for every back end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

Activation: TypeAlias = Literal["identity", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid"]


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None
    # A layer norm, and not an RMS norm.
    centers: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    # A token sees the keys that are fewer than this many positions before it. In packed attention, also after it.
    window: int | None = None
    soft_cap: float | None = None
    # Whether a token also sees later keys, up to `Batch.visible_ends`.
    sees_whole_images: bool = False
    # Whether each query head has a learned score that joins its softmax and has no value.
    has_sinks: bool = False


@dataclass(frozen=True)
class ConvolutionSpec:
    """A causal convolution over tokens, of each channel by itself."""

    channels: int
    # The tokens that an output reads, its own included.
    width: int
    activation: Activation = "identity"

    def state_bytes(self, max_drafts: int) -> int:
        """Of one slot, in every back end."""
        return 4 * self.channels * (self.width - 1 + max_drafts)


@dataclass(frozen=True)
class DeltaRuleSpec:
    key_heads: int
    # A multiple of the key heads.
    value_heads: int
    key_size: int
    value_size: int
    # Whether value head h reads key head h % key_heads, as in GGUF. Otherwise neighbouring value heads share one.
    cycles_key_heads: bool = False

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def state_bytes(self, max_drafts: int) -> int:
        """Of one slot, in every back end. A head has room for a key, a value and two gates of each draft token."""
        per_draft = self.key_size + self.value_size + 2
        return 4 * self.value_heads * (self.key_size * self.value_size + max_drafts * per_draft)


StateSpec: TypeAlias = ConvolutionSpec | DeltaRuleSpec


@dataclass(frozen=True)
class RouterSpec:
    expert_count: int
    top_count: int
    # Whether a token's weights are divided by their sum plus `epsilon`.
    normalizes: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    epsilon: float = 0.0
    # The experts lie in equal groups. A token chooses within the groups whose two best experts add up highest.
    group_count: int = 1
    top_group_count: int = 1


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), where gate is held below `limit`, and up within it on both sides."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class CacheSpec:
    dtype: torch.dtype
    block_size: int
    # The cache holds keys and values divided by these.
    key_scale: float = 1.0
    value_scale: float = 1.0
    # The cache group whose slots and blocks the layer takes from a batch.
    group: int = 0


@dataclass(frozen=True)
class StepLimits:
    max_sequences: int
    # In each cache group.
    max_blocks_per_sequence: int
    group_count: int = 1
