"""A LoRA adapter, as the engine takes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The keys of the updates outside the layers. The embeddings count as a matrix whose inputs are the vocabulary.
EMBEDDING, HEAD = "embed_tokens", "lm_head"


class LowRank(NamedTuple):
    """Adds up @ down to a matrix. The adapter's scale is in `up`."""

    # [rank, inputs]
    down: NDArray[np.float32]
    # [outputs, rank]
    up: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Adapter:
    # Covers all that changes the model's output, and so neither the name nor the path.
    digest: bytes
    # By a decoder layer's index and the module's path within it, such as "3.self_attn.q_proj"; or a key above.
    updates: Mapping[str, LowRank] = field(repr=False)
    # Whether it also has updates of the vision tower. Those are not applied, so it takes no images.
    changes_tower: bool = False
