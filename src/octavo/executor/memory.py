"""How much memory is left for the KV cache."""

from __future__ import annotations

from collections.abc import Callable

import torch

from octavo.config.cache_size import GIB
from octavo.errors import ConfigurationError
from octavo.logs import logger
from octavo.ops.interface import Ops

DEFAULT_UTILIZATION = 0.9
# For CUDA graphs, which are recorded after the cache is made.
_RESERVE = GIB // 2


class CardBudget:
    """The share of a card that one engine may take. Made before anything is put there."""

    def __init__(self, ops: Ops, utilization: float | None) -> None:
        self._ops = ops
        self._free_at_start, total = self._measure()
        self.limit = int(total * (utilization or DEFAULT_UTILIZATION))
        if self._free_at_start < self.limit:
            logger.warning(
                "gpu_memory_utilization allows %.1f GiB, but only %.1f GiB of the card is free",
                self.limit / GIB,
                self._free_at_start / GIB,
            )
            self.limit = self._free_at_start

    def estimate_spare(self, weight_bytes: int) -> int:
        if weight_bytes + _RESERVE >= self.limit:
            raise ConfigurationError(
                f"The weights need {weight_bytes / GIB:.1f} GiB, and {self.limit / GIB:.1f} GiB of the card may be "
                "used. Quantise them (--quantization fp8 or int4), split them (--tensor-parallel-size), "
                "raise --gpu-memory-utilization, or pass --device cpu."
            )
        return self.limit - weight_bytes - _RESERVE

    def measure_spare(self, rehearse: Callable[[], None]) -> int:
        """The driver's count covers libraries' workspaces too. PyTorch keeps the rehearsal's peak until it is told."""
        torch.cuda.empty_cache()
        try:
            rehearse()
        except torch.OutOfMemoryError:
            raise ConfigurationError(
                "The weights fit on the card, but the largest step does not. "
                "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len."
            ) from None
        taken = self._free_at_start - self._measure()[0]
        torch.cuda.empty_cache()
        return self.limit - taken - _RESERVE

    def _measure(self) -> tuple[int, int]:
        memory = self._ops.card_memory()
        assert memory is not None
        return memory
