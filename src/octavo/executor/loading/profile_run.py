"""Dummy steps that run before any request, to measure memory and to record graphs. They write to block and slot 0."""

from __future__ import annotations

from array import array

from octavo.config.cache_layout import CacheLayout
from octavo.sampling_params import SamplingParams
from octavo.scheduler.step import NO_BLOCK, Chunk, NewSequence, StateSlots, Step


def largest_step(sequence_count: int, token_count: int, length: int, layout: CacheLayout) -> Step:
    """As many sequences as can sample at once, and a prompt that takes the other tokens at the end of the context."""
    sequence_count = min(sequence_count, token_count)
    counts, spare_tokens = [], token_count - sequence_count
    for _ in range(sequence_count):
        counts.append(1 + min(spare_tokens, length - 1))
        spare_tokens -= counts[-1] - 1
    starts = [length - counts[0]] + [0] * (sequence_count - 1)
    return _step(starts, counts, layout, SamplingParams(top_p=0.9, top_k=20, logprobs=1))


def decoding_step(sequence_count: int, position: int, layout: CacheLayout) -> Step:
    """Every sequence has the same token, which is the position's number."""
    return _step([position] * sequence_count, [1] * sequence_count, layout, SamplingParams(temperature=0), position)


def _step(starts: list[int], counts: list[int], layout: CacheLayout, params: SamplingParams, token_id: int = 0) -> Step:
    step = Step()
    for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
        # No request has a negative id.
        sequence_id = -1 - index
        step.admitted.append(NewSequence(sequence_id, [0], params, 0, frozenset()))
        table = array("i", [0]) * (-(-(start + count) // layout.block_size) * len(layout.groups))
        # No two chunks may write one slot, so the others are padding.
        state = layout.states and StateSlots(NO_BLOCK, NO_BLOCK if index else 0)
        step.chunks.append(Chunk(sequence_id, start, [token_id] * count, table, True, state))
        step.released.append(sequence_id)
    return step
