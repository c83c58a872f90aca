"""Passes hidden states from one pipeline stage to the next."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.ops.interface import Integers

SENDER, RECEIVER = 0, 1
HIDDEN_TAG, _POSITIONS_TAG = 0, 1


@dataclass(frozen=True)
class StagePair:
    """The process groups between two stages. Positions are needed on the host, so they always go by gloo."""

    hidden_states: Any
    positions: Any


class StageLink:
    def __init__(
        self, before: StagePair | None, after: StagePair | None, device: torch.device, stage_count: int
    ) -> None:
        self._before = before
        self._after = after
        self._device = device
        self._stage_count = stage_count
        # A send that is dropped before it ends is cancelled.
        self._sends: deque[list[Any]] = deque()

    def send(self, hidden: Tensor, positions: Integers) -> None:
        """Sends to the same tensor rank of the next stage. Blocks only if that lags by more steps than stages."""
        assert self._after is not None
        messages = [
            (self._after.hidden_states, hidden.clone(memory_format=torch.contiguous_format), HIDDEN_TAG),
            (self._after.positions, torch.tensor(positions, dtype=torch.int32), _POSITIONS_TAG),
        ]
        self._sends.append([backend.send([data], RECEIVER, tag) for backend, data, tag in messages if data.numel()])
        if len(self._sends) > self._stage_count:
            for transfer in self._sends.popleft():
                transfer.wait()

    def receive(self, rows: int, width: int, position_count: int, dtype: torch.dtype) -> tuple[Tensor, Integers]:
        assert self._before is not None
        hidden = torch.empty((rows, width), dtype=dtype, device=self._device)
        positions = torch.empty(position_count, dtype=torch.int32)
        messages = [
            (self._before.hidden_states, hidden, HIDDEN_TAG),
            (self._before.positions, positions, _POSITIONS_TAG),
        ]
        for transfer in [backend.recv([data], SENDER, tag) for backend, data, tag in messages if data.numel()]:
            transfer.wait()
        return hidden, positions.numpy()
