"""Runs a model's draft head, with the model's own embeddings, positions and output layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from octavo.executor.forward import ForwardPass
from octavo.executor.images import ImageRows
from octavo.models.adapters import AdapterBank
from octavo.models.decoder import Decoder
from octavo.models.draft_head import DraftHead
from octavo.ops.interface import Batch, Integers, Ops, Value
from octavo.ops.sample_request import SampleRequest
from octavo.scheduler.step import Chunk


class DraftHeadRunner:
    """For each token of a batch, `hidden` has the hidden state of the position before it."""

    def __init__(
        self, head: DraftHead, decoder: Decoder, forward: ForwardPass, ops: Ops, adapters: AdapterBank | None
    ) -> None:
        def write(hidden: Value, *lists: Value) -> Value:
            return head.write(decoder.embed(Batch(*lists)), hidden, Batch(*lists))

        def write_with_images(hidden: Value, rows: Value, encodings: Value, *lists: Value) -> Value:
            return head.write(ops.replace_rows(decoder.embed(Batch(*lists)), rows, encodings), hidden, Batch(*lists))

        def draft(hidden: Value, *lists: Value) -> Value:
            result = head.forward(decoder.embed(Batch(*lists)), hidden, Batch(*lists))
            return decoder.head(result), result

        self.allocate = head.cache.allocate
        self.hidden_size = decoder.hidden_size
        self._ops = ops
        self._forward = forward
        self._adapters = adapters
        self._write = ops.program(write, 1 + len(Batch._fields))
        self._write_with_images = ops.program(write_with_images, 3 + len(Batch._fields))
        self._draft = ops.program(draft, 1 + len(Batch._fields))

    def take_image_rows(self) -> ImageRows | None:
        return self._forward.take_image_rows()

    def locate(self, chunks: Sequence[Chunk]) -> Integers:
        """The model's positions for the chunks' tokens."""
        spans = [np.arange(chunk.start, chunk.start + len(chunk.token_ids), dtype=np.int32) for chunk in chunks]
        return self._forward.locate(np.concatenate(spans), chunks)

    def write(self, batch: Batch, hidden: torch.Tensor, images: ImageRows | None) -> None:
        ops = self._ops
        with ops.activate():
            if images is None:
                self._write(ops.from_tensor(hidden), *batch)
            else:
                self._write_with_images(ops.from_tensor(hidden), images.rows, ops.from_tensor(images.encodings), *batch)

    def draft(
        self, batch: Batch, hidden: torch.Tensor, sample_requests: Sequence[SampleRequest]
    ) -> tuple[list[int], torch.Tensor]:
        """For each output row, a token and the hidden state that goes with it in the next call."""
        ops = self._ops
        with ops.activate():
            if self._adapters is not None:
                self._adapters.select_head_rows(None)
            logits, result = self._draft(ops.from_tensor(hidden), *batch)
            return ops.sample(logits, sample_requests), ops.to_tensor(result)
