"""The functions that Transformers calls in place of its own attention and masks. They hold no state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "octavo"


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Stands for a mask, so that a model which computes with its mask fails, and gives no wrong result."""

    # (batch, head, query position, key position) -> whether the query sees the key
    is_visible: Callable[..., Tensor]


@dataclass(frozen=True)
class AttentionCall:
    module: nn.Module
    # Each is [tokens, heads, head size].
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: object
    options: dict[str, Any]


def connect(model: nn.Module, attend: Callable[[AttentionCall], Tensor]) -> None:
    """Send this model's attention to `attend`. Keywords would not do, because some models drop them."""
    for module in model.modules():
        vars(module)["_octavo_attend"] = attend


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    queries, keys, values = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    attended = vars(module)["_octavo_attend"](AttentionCall(module, queries, keys, values, attention_mask, options))
    return torch.unsqueeze(attended, 0).contiguous(), None


def _mask(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
