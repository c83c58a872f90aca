"""What a converter makes of a model's tensors: their names, and which of them it joins or changes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

# What config.json would hold.
Config: TypeAlias = dict[str, Any]

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def in_layers(modules: Mapping[str, str], layers: str = "model.layers") -> dict[str, str]:
    return {f"{layers}.{{}}.{name}": f"blk.{{}}.{stored}" for name, stored in modules.items()}


@dataclass(frozen=True)
class Fusion:
    """A layer's tensor that may stand for several, and holds the rows of one after those of another."""

    name: str
    parts: tuple[str, ...]
    # In proportion to each piece's rows.
    shares: Callable[[Config], Sequence[int]] = lambda config: (1, 1)
    # The rows lie in this many groups, each with its share of every piece.
    group_count: Callable[[Config], int] = lambda config: 1
    # How many pieces make up each part. Without it, a part is one piece.
    pieces: tuple[int, ...] = ()


def fused_qkv(rows_per_query: int = 1) -> Fusion:
    def shares(config: Config) -> Sequence[int]:
        return [rows_per_query * config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]

    return Fusion("attn_qkv", ("attn_q", "attn_k", "attn_v"), shares)


FUSED_EXPERTS = Fusion("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))


@dataclass(frozen=True)
class Layout:
    # Transformers' name -> GGUF's, of a module with a weight and a bias, or of a single tensor. The first `{}` is a
    # layer's number, and the second an expert's. Where GGUF's name has no second one, the tensor is a stack.
    names: Mapping[str, str]
    fusions: tuple[Fusion, ...] = (fused_qkv(), FUSED_EXPERTS)
    # Another converter's name -> llama.cpp's.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # The end of Transformers' name for a small tensor -> what undoes the converter's change. The first match counts.
    restorers: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    # llama.cpp rotates neighbouring dimensions of these models, so their query and key rows are stored reordered.
    interleaves_rotary_pairs: bool = False

    def locate(self, name: str) -> tuple[str, int | None]:
        """GGUF's name for a tensor, and its index in that tensor if the tensor is a stack."""
        pattern, numbers = _look_up(self.names, name), _NUMBER.findall(name)
        if pattern is None:
            return name, None
        return pattern.format(*numbers), int(numbers[-1]) if len(numbers) > pattern.count("{}") else None

    def original_name(self, name: str, expert: int | None = None) -> str | None:
        """The inverse of `locate`. None for a tensor that this layout does not have."""
        pattern = _look_up({stored: original for original, stored in self.names.items()}, name)
        return pattern and pattern.format(*_NUMBER.findall(name), expert)

    def usual_name(self, stored_name: str) -> str:
        pattern = _look_up(self.other_names, stored_name)
        return pattern.format(*_NUMBER.findall(stored_name)) if pattern else stored_name

    def restore(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return next((undo(values) for ending, undo in self.restorers.items() if name.endswith(ending)), values)


def _look_up(table: Mapping[str, str], name: str) -> str | None:
    if "{" in name or "}" in name:
        return None
    pattern = _NUMBER.sub("{}", name)
    module, _, kind = pattern.rpartition(".")
    if pattern in table:
        return table[pattern]
    return f"{table[module]}.{kind}" if module in table and kind in ("weight", "bias") else None
