"""The forward pass of a vision-language model: images' encodings in place of their tokens, at their positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.config.cache_size import GIB
from octavo.config.image_limits import most_image_tokens
from octavo.executor.encodings import Encoding, EncodingCache
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import Failure, ImagePrompt
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Integers, Ops, Value
from octavo.scheduler.encoding_task import EncodingProgress, EncodingTask
from octavo.scheduler.step import Chunk

# Qwen's processors allow this many by default.
_MOST_IMAGE_TOKENS = 16384
# Multiply-adds: about a tenth of a second on one core. On a GPU a slice is a whole layer, which is quicker than that.
_SLICE_WORK = 2**32


class ImageRows(NamedTuple):
    """The rows of a batch that are images' tokens, in order, and their embeddings."""

    rows: Integers
    encodings: torch.Tensor

    def within(self, span: slice) -> ImageRows | None:
        """Those among some rows, counted from the first."""
        first, last = np.searchsorted(self.rows, [span.start, span.stop]).tolist()
        return ImageRows(self.rows[first:last] - span.start, self.encodings[first:last]) if first < last else None


@dataclass(slots=True)
class _Piece:
    # The image's, from 1.
    number: int
    image: ImageInput
    index: int
    # Where its tokens are in the prompt.
    tokens: Integers
    # Held from when it is first wanted until it has been read, whether or not the cache has room.
    encoding: Encoding | None = None

    def overlaps(self, start: int, end: int) -> bool:
        return bool(start < end and self.tokens[0] < end and start <= self.tokens[-1])

    def hold(self, cache: EncodingCache) -> Encoding:
        self.encoding = self.encoding or cache.find(self.image, self.index)
        return self.encoding

    @property
    def fault(self) -> str | None:
        if self.encoding is None:
            return None
        reason, values = self.encoding.error, self.encoding.values
        if values is not None and len(values) != len(self.tokens):
            reason = f"it makes {len(values)} tokens where the prompt has room for {len(self.tokens)}."
        return reason and f"Image {self.number} could not be encoded: {reason}"


class _Prompt:
    """Where a prompt's images lie. It is asked by index, so chunks may start anywhere and come again."""

    def __init__(self, prompt: ImagePrompt, model: VisionModel) -> None:
        self.end = prompt.images[-1].end
        self.pieces: list[_Piece] = []
        # [tokens up to the last image's end, axes]
        self._positions = np.empty((self.end, model.position_axes), np.int32)
        # Text has its index plus this on every axis. It resumes after the highest position of an image.
        self._offset = index = 0
        for number, image in enumerate(prompt.images, 1):
            self._positions[index : image.start] = np.arange(index, image.start)[:, None] + self._offset
            placed = model.tower.coordinates(image) + image.start + self._offset
            self._positions[image.start : image.end] = placed
            self._offset, index = int(placed.max()) + 1 - image.end, image.end
            span = np.array(prompt.token_ids[image.start : image.end])
            tokens = np.flatnonzero(span == span[0]).astype(np.int32) + image.start
            self.pieces += [_Piece(number, image, *own) for own in enumerate(np.array_split(tokens, image.grid[0]))]

    def move(self, positions: Integers, start: int) -> None:
        """Turn the indices of a chunk's tokens into their positions."""
        positions += self._offset
        known = self._positions[start : start + len(positions)]
        positions[: len(known)] = known

    def let_go(self, before: int) -> None:
        for piece in self.pieces:
            if piece.tokens[-1] < before:
                piece.encoding = None

    def ready_end(self, start: int) -> int | str:
        for piece in self.pieces:
            if piece.overlaps(start, self.end):
                if piece.encoding is None or not piece.encoding.is_done:
                    return max(start, int(piece.tokens[0]))
                if piece.fault:
                    return piece.fault
        return self.end


class ImagePass:
    """Encodes ahead of the chunks, as the scheduler asks. A step with no image's tokens runs as on a text model."""

    def __init__(
        self, model: VisionModel, ops: Ops, plan: ModelPlan, prepare: Callable[..., Callable[..., Value]]
    ) -> None:
        """`prepare` makes a step's program of a function and its count of further inputs."""
        self._model = model
        self._ops = ops
        self._slice_work = math.inf if plan.choice.gpus or plan.choice.backend == "cuda" else _SLICE_WORK
        arguments = plan.arguments
        self._most_tokens = most_image_tokens(
            arguments.limit_mm_per_prompt, arguments.mm_processor_kwargs, model.tower.token_pixels
        )
        cache_bytes, is_alone = int(arguments.mm_processor_cache_gb * GIB), plan.parallel_rank.tensor_size == 1
        self._cache = EncodingCache(model.tower, cache_bytes, self._slice_work, is_alone=is_alone)
        self._prompts: dict[int, _Prompt] = {}
        self._keeps_image_rows = plan.draft_head is not None
        self._image_rows: ImageRows | None = None
        self._text_program = prepare(model.forward, 0)
        self._image_program = prepare(model.forward_with_images, 2 + model.spec.deep_feature_count)

    def admit(self, prompt: ImagePrompt) -> None:
        self._prompts[prompt.sequence_id] = _Prompt(prompt, self._model)

    def release(self, sequence_id: int) -> None:
        self._prompts.pop(sequence_id, None)

    def encode(self, task: EncodingTask) -> EncodingProgress:
        starts = {span.sequence_id: span.start for span in task.spans}
        wanted = [
            piece.hold(self._cache)
            for sequence_id, start, end in task.spans
            for piece in self._prompts[sequence_id].pieces
            if piece.overlaps(start, end) or (piece.encoding is not None and piece.tokens[-1] >= start)
        ]
        for sequence_id, prompt in self._prompts.items():
            prompt.let_go(starts.get(sequence_id, prompt.end))
        work = self._cache.advance(wanted, task.work)
        if self._ops.device.type == "cuda":
            # The next task's work is sized from the time of this one.
            torch.cuda.synchronize(self._ops.device)
        return EncodingProgress(work, [self._prompts[span.sequence_id].ready_end(span.start) for span in task.spans])

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        batch, self._image_rows = batch._replace(positions=self.locate(batch.positions, chunks)), None
        if not self._prompts:
            return self._text_program(batch)
        # Each has rows of the batch, their encodings, and the end of their image.
        parts: list[tuple[Integers, torch.Tensor, int]] = []
        for index, (chunk, first_row) in enumerate(zip(chunks, batch.query_starts.tolist(), strict=False)):
            prompt = self._prompts.get(chunk.sequence_id)
            if prompt and chunk.start < prompt.end and (failure := self._gather(prompt, chunk, first_row, parts)):
                failures[index] = failure
        return self._run_with_images(batch, parts) if parts else self._text_program(batch)

    def locate(self, indices: Integers, chunks: Sequence[Chunk]) -> Integers:
        positions, first_row = indices[:, None].repeat(self._model.position_axes, 1), 0
        for chunk in chunks if self._prompts else ():
            if prompt := self._prompts.get(chunk.sequence_id):
                prompt.move(positions[first_row : first_row + len(chunk.token_ids)], chunk.start)
            first_row += len(chunk.token_ids)
        return positions.ravel()

    def take_image_rows(self) -> ImageRows | None:
        image_rows, self._image_rows = self._image_rows, None
        return image_rows

    def profile_run(self, max_model_len: int) -> None:
        tower = self._model.tower
        image = tower.blank_image(min(max_model_len, self._most_tokens or _MOST_IMAGE_TOKENS))
        if not image.length:
            return
        # Smaller images may be under way beside the largest, and hold up to as much between their slices.
        beside = tower.encode(image, 0, self._slice_work)
        next(beside)
        for _ in tower.encode(image, 0, self._slice_work):
            pass

    def _gather(
        self, prompt: _Prompt, chunk: Chunk, first_row: int, parts: list[tuple[Integers, torch.Tensor, int]]
    ) -> Failure | None:
        """After a failure the chunk still runs, since other sequences may count on its tokens before that image."""
        start, end = chunk.start, chunk.start + len(chunk.token_ids)
        for piece in prompt.pieces:
            if piece.overlaps(start, end):
                encoding = piece.hold(self._cache)
                self._cache.finish(encoding)
                if piece.fault or encoding.values is None:
                    return Failure(str(piece.fault), max(start, piece.image.start))
                own = slice(*np.searchsorted(piece.tokens, [start, end]).tolist())
                parts.append((piece.tokens[own] + (first_row - start), encoding.values[own], min(end, piece.image.end)))
        prompt.let_go(end)
        return None

    def _run_with_images(self, batch: Batch, parts: Sequence[tuple[Integers, torch.Tensor, int]]) -> Value:
        spec, rows = self._model.spec, np.concatenate([own for own, _, _ in parts])
        token_ids = batch.token_ids.copy()
        token_ids[rows] = spec.pad_token_id
        batch = batch._replace(token_ids=token_ids)
        if spec.whole_image_tokens:
            batch = batch._replace(visible_ends=batch.positions + 1)
            for own, _, end in parts:
                batch.visible_ends[own] = end
        tables = torch.cat([values for _, values, _ in parts]).split(spec.decoder.hidden_size, dim=1)
        if self._keeps_image_rows:
            self._image_rows = ImageRows(rows, tables[0])
        return self._image_program(batch, rows, *map(self._ops.from_tensor, tables))


def on_axes(batch: Batch, axis_count: int) -> Batch:
    """With M-RoPE, text has the same position on every axis."""
    return batch if axis_count == 1 else batch._replace(positions=batch.positions.repeat(axis_count))
