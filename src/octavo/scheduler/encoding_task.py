"""What a step that encodes images asks of the executor, and what it gets back. It is plain data."""

from __future__ import annotations

from typing import NamedTuple


class EncodingSpan(NamedTuple):
    """The images' tokens from `start` to `end` of a prompt are to be encoded. Those before it are needed no more."""

    sequence_id: int
    start: int
    end: int


class EncodingTask(NamedTuple):
    # By rank, one for each running sequence with images still to read. What others hold is let go.
    spans: list[EncodingSpan]
    # In multiply-adds and not in seconds, so that every rank does the same. One slice is done regardless.
    work: float


class EncodingProgress(NamedTuple):
    work: int
    # For each span, the position up to which every image token is ready, or else why one never will be.
    ends: list[int | str]
