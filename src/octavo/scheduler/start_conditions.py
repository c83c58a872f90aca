"""Rules that keep the first waiting sequence waiting. Those behind it wait too, so that none starves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from octavo.scheduler.sequence import Sequence

# The sequence, those that run, and the tokens left in the step -> whether it may start.
StartCondition: TypeAlias = Callable[[Sequence, Iterable[Sequence], int], bool]


def fits_whole(sequence: Sequence, running: Iterable[Sequence], spare_tokens: int) -> bool:
    """An encoder's tokens all attend to each other, so its prompt cannot be cut into chunks."""
    return len(sequence.token_ids) <= spare_tokens


def limit_adapters(limit: int) -> StartCondition:
    def has_slot(sequence: Sequence, running: Iterable[Sequence], spare_tokens: int) -> bool:
        if sequence.inputs.adapter is None:
            return True
        adapters = (other.inputs.adapter for other in (sequence, *running))
        return len({adapter.digest for adapter in adapters if adapter is not None}) <= limit

    return has_slot
