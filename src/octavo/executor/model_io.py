"""The messages between a step processor and a runner. They are plain data, so a runner may be in another process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from octavo.common.image_input import ImageInput
from octavo.lora.adapter import Adapter
from octavo.ops.interface import Batch, Integers, RowLogprobs
from octavo.ops.sample_request import SampleRequest
from octavo.scheduler.encoding_task import EncodingProgress, EncodingTask
from octavo.scheduler.step import Chunk


class ImagePrompt(NamedTuple):
    sequence_id: int
    token_ids: list[int]
    images: tuple[ImageInput, ...]


@dataclass(slots=True)
class ModelInput:
    """A row is an index into `batch.output_rows`. Those that are sampled come first, and then those that are scored."""

    batch: Batch
    chunks: list[Chunk]
    admitted: list[ImagePrompt]
    released: list[int]
    sampled_count: int = 0
    sample_requests: list[SampleRequest] = field(default_factory=list)
    # For the sampled rows that want logprobs: of how many of the likeliest tokens.
    top_counts: dict[int, int] = field(default_factory=dict)
    # Sampled rows whose logits go back whole, to a request's own processors.
    raw_rows: list[int] = field(default_factory=list)
    # For each scored row, the prompt's next token and a top count.
    scored: list[tuple[int, int]] = field(default_factory=list)
    # Adapters that this step is the first to need, by the slot that each takes over.
    loaded_adapters: dict[int, Adapter] = field(default_factory=dict)
    # For each token, its adapter's slot or -1. None if no token has one.
    adapter_slots: Integers | None = None
    # For each token, whether it belongs to the second text of a pair.
    token_types: Integers | None = None
    encoding: EncodingTask | None = None
    # For a draft head, which may add output rows of its own after the others.
    wants_hidden: bool = False


class Failure(NamedTuple):
    error: str
    # What the chunk wrote to the cache is wrong from this position on.
    invalid_from: int


@dataclass(slots=True)
class ModelOutput:
    """By row. Each rank gives a part of it."""

    token_ids: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, RowLogprobs] = field(default_factory=dict)
    raw_logits: dict[int, torch.Tensor] = field(default_factory=dict)
    # Of every output row. Only a model that runs alone is asked for it.
    hidden: torch.Tensor | None = None
    # The rest are by the chunk's index.
    pooled: dict[int, list[float]] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    # The same from every rank that has the tower.
    encoded: EncodingProgress | None = None

    def add(self, other: ModelOutput) -> None:
        self.token_ids |= other.token_ids
        self.logprobs |= other.logprobs
        self.raw_logits |= other.raw_logits
        self.pooled |= other.pooled
        self.failures |= other.failures
        self.encoded = self.encoded or other.encoded
