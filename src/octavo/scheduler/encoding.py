"""Puts steps that encode images between the steps of tokens, so that a large image holds up no stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Container

from octavo.scheduler.encoding_task import EncodingProgress, EncodingSpan, EncodingTask
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence import Sequence, SequenceUpdate
from octavo.scheduler.step import Step

# Where no stream waits. A new request or an abort is heard after at most this long.
_LONGEST_SECONDS = 0.5
# Encodings wait in memory until they are read. A sequence gets no more while those before it have this many tokens.
_MOST_UNREAD_TOKENS = 32_768


class EncodingPacer:
    """At most one encoding step is in flight. Its work is sized from the speed of the last ones."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._has_turn = False
        # For the spans of the step in flight: each sequence, and its count of preemptions then.
        self._asked: list[tuple[Sequence, int]] = []
        # Work a second. The parts of a tower differ in speed, and the lowest counts.
        self._speeds: deque[float] = deque(maxlen=4)
        self.token_step_seconds = 0.0

    def schedule(self, paused: Container[int]) -> Step | None:
        """The two kinds of step take turns while both have work."""
        if self._has_turn:
            step = self._encoding_step() or self._scheduler.schedule(paused)
        else:
            step = self._scheduler.schedule(paused) or self._encoding_step()
        if step is not None:
            self._has_turn = step.encoding is None
        return step

    def complete(self, progress: EncodingProgress, seconds: float) -> list[SequenceUpdate]:
        if progress.work and seconds > 0:
            self._speeds.append(progress.work / seconds)
        updates = []
        asked, self._asked = self._asked, []
        for (sequence, preemption_count), end in zip(asked, progress.ends, strict=True):
            if sequence.is_finished or sequence.preemption_count != preemption_count:
                continue
            if isinstance(end, str):
                updates.append(SequenceUpdate(sequence.sequence_id, [], None, "error", end))
                self._scheduler.abort(sequence.sequence_id)
            else:
                sequence.encoded_end = end
        return updates

    def fail(self, error: str) -> list[SequenceUpdate]:
        return self.complete(EncodingProgress(0, [error] * len(self._asked)), 0)

    def _encoding_step(self) -> Step | None:
        if self._asked:
            return None
        reading = [own for own in self._scheduler.running if own.has_image_after(own.computed_count)]
        spans, unread_count, is_needed = [], 0, False
        for sequence in reading:
            start = end = sequence.computed_count
            if unread_count < _MOST_UNREAD_TOKENS:
                # As far as the next chunk could reach.
                end = min(start + self._scheduler.token_budget, sequence.inputs.images[-1].end)
                is_needed |= sequence.readable_end < end
            spans.append(EncodingSpan(sequence.sequence_id, start, end))
            reach = max(end, sequence.encoded_end)
            unread_count += sum(
                image.end - max(start, image.start)
                for image in sequence.inputs.images
                if image.start < reach and start < image.end
            )
        if not is_needed:
            return None
        self._asked = [(sequence, sequence.preemption_count) for sequence in reading]
        return Step(encoding=EncodingTask(spans, self._seconds() * min(self._speeds, default=0)))

    def _seconds(self) -> float:
        gap = self._scheduler.token_gap_seconds
        if not gap or not any(sequence.is_decoding and sequence.is_streamed for sequence in self._scheduler.running):
            return _LONGEST_SECONDS
        # Where tokens alone fill the gap, images still get a third of the time.
        return max(gap - self.token_step_seconds, self.token_step_seconds / 2)
