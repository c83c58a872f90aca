"""Every call into FlashInfer."""

from __future__ import annotations

from importlib import import_module

from torch import Tensor


def sample(probabilities: Tensor, top_k: Tensor | None, top_p: Tensor, seed: int) -> Tensor:
    """A token for each row, after top_k (int32) and then top_p (float32), without sorting."""
    sampling = import_module("flashinfer.sampling")
    if top_k is not None:
        probabilities = sampling.top_k_renorm_probs(probabilities, top_k)
    tokens: Tensor = sampling.top_p_sampling_from_probs(probabilities, top_p, seed=seed, offset=0)
    return tokens
