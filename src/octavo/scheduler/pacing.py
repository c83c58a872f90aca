"""Divides the decoding sequences among the steps in flight, for an executor that takes no placeholders."""

from __future__ import annotations

import math
from collections.abc import Iterable

from octavo.scheduler.sequence import Sequence


def choose_paused(running: Iterable[Sequence], max_steps_in_flight: int, steps_in_flight: int) -> set[int]:
    """The ids that the next step leaves out: those whose token is in flight, and those kept for the steps after it.

    If one step took all that are ready, they would stay together, and a pipeline would work one stage at a time.
    """
    paused, ready = set(), []
    for sequence in running:
        if sequence.placeholder_count:
            paused.add(sequence.sequence_id)
        elif len(sequence.token_ids) - sequence.computed_count == 1:
            ready.append(sequence.sequence_id)
    # The first bound breaks up a step that has grown too large, and the second leaves no pipeline stage idle.
    count = min(
        math.ceil((len(paused) + len(ready)) / max_steps_in_flight),
        math.ceil(len(ready) / (max_steps_in_flight - steps_in_flight)),
    )
    paused.update(ready[count:])
    return paused
