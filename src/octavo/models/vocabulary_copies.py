"""PEFT saves the base's embeddings and output layer beside an adapter that changes them, and loads those copies."""

from __future__ import annotations

import torch

from octavo.checkpoints.adapter_config import MERGE
from octavo.errors import CheckpointError
from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Weight
from octavo.weights.rows import row_slices

_DROP_COPIES = "If training left it unchanged, save the adapter with save_embedding_layers=False."


def require_same_vocabulary(name: str, token_count: int, own_count: int) -> None:
    if token_count != own_count:
        change = "grown" if token_count > own_count else "shrunk"
        raise CheckpointError(
            f"Its {name!r} has {token_count:,} tokens, and the model {own_count:,}. Octavo does not support adapters "
            f"with a {change} vocabulary. {MERGE}"
        )


def require_unchanged(name: str, copy: torch.Tensor, base: Weight) -> None:
    """All adapters share the model's matrix, so none can bring its own."""
    if not isinstance(base, FloatWeight):
        raise CheckpointError(
            f"It holds the whole matrix {name!r}, which cannot be compared with the model's quantised one. "
            f"{_DROP_COPIES}"
        )
    if not all(_is_same(copy[rows], base.values[rows]) for rows in row_slices(*base.shape)):
        raise CheckpointError(
            f"Its {name!r} differs from the model's, and Octavo does not support fully trained modules. {MERGE} "
            f"{_DROP_COPIES}"
        )


def _is_same(copy: torch.Tensor, base: torch.Tensor) -> bool:
    """A trainer may have loaded the base in another type, and so may whoever saved the model that is served."""
    copy, base = copy.float(), base.float()
    pairs = ((copy, base), (base, copy))
    return any(torch.equal(one, other.to(dtype).float()) for dtype in FLOAT_TYPES for one, other in pairs)
