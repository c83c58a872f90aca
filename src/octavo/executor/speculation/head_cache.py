"""Keeps a draft head's KV cache in step with the model's, whose block ids it uses.

The head may skip blocks: it attends over those that it has filled, whose keys hold their own positions. What it writes
to a block depends only on the tokens up to there, so a prefix hit of the model's is one of the head's too.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.executor.batch import pack_batch
from octavo.executor.draft_head_runner import DraftHeadRunner
from octavo.executor.images import ImageRows
from octavo.ops.interface import Batch
from octavo.scheduler.step import Chunk

Rows = NDArray[np.float32]


@dataclass(slots=True)
class Unwritten:
    """A sequence's last tokens. They wait for a draft or their block's end, so that weights are read less often."""

    start: int
    token_ids: list[int]
    # The model's hidden state before each of them, and that of the last.
    hidden: Rows

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class HeadCache:
    def __init__(self, runner: DraftHeadRunner, block_size: int, block_count: int) -> None:
        self._runner = runner
        self._block_size = block_size
        self._sequences: dict[int, Unwritten] = {}
        self._filled: set[int] = set()
        # The model's hidden state at the end of each filled block. Its pages take memory as they are written.
        self._last_hidden = np.empty((block_count, runner.hidden_size), np.float32)
        self._writes: list[tuple[Chunk, Rows]] = []
        self._image_rows: list[ImageRows] = []

    def can_draft(self, chunk: Chunk) -> bool:
        """Whether the head has followed the sequence up to this chunk."""
        unwritten = self._sequences.get(chunk.sequence_id)
        return unwritten is not None and unwritten.end == chunk.start

    def begin(self, chunk: Chunk, first_wanted: int) -> int:
        """Comes before the model runs the chunk. Gives the position from which `add` needs its hidden states."""
        size = self._block_size
        # Whatever these blocks held was another sequence's.
        self._filled.difference_update(
            chunk.block_ids[chunk.start // size : -(-(chunk.start + len(chunk.token_ids)) // size)]
        )
        if self.can_draft(chunk):
            return chunk.start
        self.release(chunk.sequence_id)
        return max(-(-chunk.start // size), first_wanted // size) * size

    def add(self, chunk: Chunk, hidden: Rows, images: ImageRows | None) -> None:
        """Tokens that stay, with their hidden states. `flush` must follow while the blocks are still theirs."""
        size, block_ids = self._block_size, chunk.block_ids
        earlier = self._sequences.get(chunk.sequence_id) or self._start(chunk)
        own = Unwritten(earlier.start, earlier.token_ids + chunk.token_ids, np.concatenate([earlier.hidden, hidden]))
        completed = range(own.start // size, own.end // size)
        for index in completed:
            self._filled.add(block_ids[index])
            self._last_hidden[block_ids[index]] = own.hidden[(index + 1) * size - own.start]
        if images is not None:
            first_row = sum(len(rows) for _, rows in self._writes) + len(earlier.token_ids)
            self._image_rows.append(images._replace(rows=images.rows + first_row))
        if completed or images is not None:
            self._writes.append((replace(chunk, start=own.start, token_ids=own.token_ids), own.hidden[:-1]))
            own = Unwritten(own.end, [], own.hidden[-1:].copy())
        self._sequences[chunk.sequence_id] = own

    def flush(self) -> None:
        writes, parts, self._writes, self._image_rows = self._writes, self._image_rows, [], []
        if not writes:
            return
        chunks = [chunk for chunk, _ in writes]
        images = None
        if parts:
            images = ImageRows(np.concatenate([own.rows for own in parts]), torch.cat([own.encodings for own in parts]))
        hidden = torch.from_numpy(np.concatenate([rows for _, rows in writes]))
        self._runner.write(self._pack(chunks, chunks), hidden, images)

    def take_unwritten(self, chunk: Chunk) -> tuple[Chunk, Rows]:
        """The tokens that a first draft must read, which end with the chunk's own, and the hidden state before each."""
        own = self._sequences[chunk.sequence_id]
        self._sequences[chunk.sequence_id] = Unwritten(own.end, [], own.hidden[-1:])
        return replace(chunk, start=own.start, token_ids=own.token_ids + chunk.token_ids), own.hidden

    def pack_drafts(self, chunks: Sequence[Chunk]) -> Batch:
        """A batch whose tables lack the blocks that the head has skipped."""
        size, shortened = self._block_size, []
        for chunk in chunks:
            count = self._sequences[chunk.sequence_id].start // size
            kept = array("i", filter(self._filled.__contains__, chunk.block_ids[:count]))
            start = chunk.start - (count - len(kept)) * size
            shortened.append(replace(chunk, start=start, block_ids=kept + chunk.block_ids[count:]))
        return self._pack(shortened, chunks)

    def forget_block(self, block_id: int) -> None:
        """The model's keys in it have been replaced outside a step, so the head skips it."""
        self._filled.discard(block_id)

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def _start(self, chunk: Chunk) -> Unwritten:
        """At the border of a block. Zeros stand for a hidden state that is not known, as at the start of a prompt."""
        block = chunk.block_ids[chunk.start // self._block_size - 1]
        is_known = chunk.start > 0 and block in self._filled
        hidden = self._last_hidden[[block]] if is_known else np.zeros((1, self._runner.hidden_size), np.float32)
        return Unwritten(chunk.start, [], hidden)

    def _pack(self, stored: Sequence[Chunk], chunks: Sequence[Chunk]) -> Batch:
        """`stored` says where the tokens lie in the cache, and `chunks` where in their sequences."""
        batch = pack_batch(stored, (), self._block_size)
        return batch._replace(positions=self._runner.locate(chunks), output_rows=batch.query_starts[1:] - 1)
