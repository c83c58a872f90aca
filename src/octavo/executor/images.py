"""The forward pass of a vision-language model: images' encodings in place of their tokens, at their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.common.logs import logger
from octavo.errors import GenerationError
from octavo.executor.encodings import EncodingCache
from octavo.executor.model_io import Failure, ImagePrompt
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Integers, Ops, Value
from octavo.scheduler.step import Chunk

# Qwen's processors allow this many by default.
_MOST_IMAGE_TOKENS = 16384


class _Prompt:
    """Where a prompt's images lie. It is asked by index, so chunks may start anywhere and come again."""

    def __init__(self, prompt: ImagePrompt, model: VisionModel) -> None:
        self.images = prompt.images
        self._tower = model.tower
        self._is_image_token = np.array(prompt.token_ids) == model.spec.image_token_id
        # The encoding that the last chunk ended in, which the next one needs even if the cache is full.
        self._unfinished: torch.Tensor | None = None

        # [tokens up to the last image's end, axes]
        self._positions = np.empty((self.images[-1].end, model.spec.position_axes), np.int32)
        # Text has its index plus this on every axis. It resumes after the highest position of an image.
        self._offset = index = 0
        for image in self.images:
            self._positions[index : image.start] = np.arange(index, image.start)[:, None] + self._offset
            placed = self._tower.coordinates(image) + image.start + self._offset
            self._positions[image.start : image.end] = placed
            self._offset, index = int(placed.max()) + 1 - image.end, image.end

    def move(self, positions: Integers, start: int) -> None:
        """Turn the indices of a chunk's tokens into their positions."""
        positions += self._offset
        known = self._positions[start : start + len(positions)]
        positions[: len(known)] = known

    def encodings(
        self, image: ImageInput, start: int, end: int, cache: EncodingCache
    ) -> Iterator[tuple[Integers, torch.Tensor]]:
        """The image's tokens from `start` to `end`: their indices from `start`, and their embeddings."""
        indices = np.flatnonzero(self._is_image_token[image.start : image.end]).astype(np.int32) + image.start
        count, size = self._tower.pieces(image)
        if len(indices) != count * size:
            raise GenerationError(f"it makes {count * size} tokens, but the prompt has room for {len(indices)}.")
        first, last = np.searchsorted(indices, [start, end]).tolist()
        while first < last:
            piece, skipped = divmod(first, size)
            taken = min(last - first, size - skipped)
            encoding = cache.get(image, piece)
            self._unfinished = encoding if skipped + taken < size else None
            yield indices[first : first + taken] - start, encoding[skipped : skipped + taken]
            first += taken


class ImagePass:
    """Encodes a piece of an image when a chunk first needs it. What the prefix cache holds is never encoded."""

    def __init__(
        self, model: VisionModel, ops: Ops, program: Callable[..., Value], cache_bytes: int, *, is_alone: bool
    ) -> None:
        # A fault of one rank alone has left its peers waiting in the tower, and nothing can go on.
        self._tolerated = Exception if is_alone else GenerationError
        self._model = model
        self._ops = ops
        self._cache = EncodingCache(model.tower, cache_bytes)
        self._prompts: dict[int, _Prompt] = {}
        self._no_images = (np.empty(0, np.int32), ops.from_tensor(torch.empty(0, model.spec.decoder.hidden_size)))
        self._program = program

    def admit(self, prompt: ImagePrompt) -> None:
        self._prompts[prompt.sequence_id] = _Prompt(prompt, self._model)

    def release(self, sequence_id: int) -> None:
        self._prompts.pop(sequence_id, None)

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        positions = batch.positions[:, None].repeat(self._model.spec.position_axes, axis=1)
        rows: list[Integers] = []
        encodings: list[torch.Tensor] = []
        for index, (chunk, first_row) in enumerate(zip(chunks, batch.query_starts.tolist(), strict=False)):
            if prompt := self._prompts.get(chunk.sequence_id):
                prompt.move(positions[first_row : first_row + len(chunk.token_ids)], chunk.start)
                for indices, encoding in self._encode(prompt, chunk, partial(failures.__setitem__, index)):
                    rows.append(indices + first_row)
                    encodings.append(encoding)
        images = (np.concatenate(rows), self._ops.from_tensor(torch.cat(encodings))) if rows else self._no_images
        return self._program(batch._replace(positions=positions.ravel()), *images)

    def profile_run(self, max_model_len: int) -> None:
        tower = self._model.tower
        tower.encode(tower.blank_image(min(max_model_len, _MOST_IMAGE_TOKENS)), 0)

    def _encode(
        self, prompt: _Prompt, chunk: Chunk, fail: Callable[[Failure], None]
    ) -> Iterator[tuple[Integers, torch.Tensor]]:
        """After a failure the chunk still runs, since other sequences may count on its tokens before that image."""
        start, end = chunk.start, chunk.start + len(chunk.token_ids)
        for number, image in enumerate(prompt.images, 1):
            if image.end <= start or end <= image.start:
                continue
            try:
                yield from prompt.encodings(image, start, end, self._cache)
            except self._tolerated as error:
                reason = str(error)
                if not isinstance(error, GenerationError):
                    logger.exception("Encoding an image failed.")
                    reason = f"{type(error).__name__}: {error}"
                fail(Failure(f"Image {number} could not be encoded: {reason}", max(start, image.start)))
                return
