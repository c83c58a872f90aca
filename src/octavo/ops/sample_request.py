"""What the sampler is asked to do for one row of logits, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# What a sample request gives instead of a token.
LOGITS_NOT_FINITE = -1
NO_TOKEN_ALLOWED = -2


@dataclass(slots=True)
class Bias:
    """Added to the logits. Minus infinity bans a token. A token may be named twice."""

    token_ids: NDArray[np.int32]
    values: NDArray[np.float32]


@dataclass(slots=True)
class Penalties:
    """Each token's logit is made less likely by the factor `repetition`, and then lowered by its value."""

    token_ids: NDArray[np.int32]
    values: NDArray[np.float32]
    repetition: float


@dataclass(slots=True)
class SampleRequest:
    """Applied in this order: bias, penalties, mask, temperature, min_p, top_k, top_p.

    Tokens that tie with the last one that top_k or top_p keeps are kept too.
    """

    row: int
    # 0 takes the best token, and the lowest id among equals.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # In [0, 1). The token is the one that covers this point, when probabilities are laid out in id order.
    uniform: float = 0.0
    bias: Bias | None = None
    penalties: Penalties | None = None
    # A bit for each token, lowest first.
    allowed_bits: NDArray[np.int32] | None = None
    # The request gave a seed. Otherwise a back end may use random numbers of its own, and not `uniform`.
    is_seeded: bool = False
