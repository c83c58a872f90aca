"""The messages between the scheduler and an executor. All of it is plain data that can be pickled."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from octavo.common.image_input import ImageInput
from octavo.lora.adapter import Adapter
from octavo.sampling.rules import TokenRules
from octavo.sampling_params import SamplingParams
from octavo.scheduler.encoding_task import EncodingProgress, EncodingTask

# Stands, as the last of a chunk's tokens, for the token that the step before is still sampling.
PLACEHOLDER_TOKEN = -1
# In a block table, where a cache group keeps nothing.
NO_BLOCK = -1


@dataclass(slots=True)
class NewSequence:
    """What the executor must know of a sequence. Sent once, and kept across preemption."""

    sequence_id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    # With the position, keys the random stream. Any integer.
    seed: int
    # Every token that ends the sequence. They are banned until `params.min_tokens` are made.
    end_token_ids: frozenset[int]
    rules: TokenRules = field(default_factory=TokenRules)
    images: tuple[ImageInput, ...] = ()
    adapter: Adapter | None = None
    # For a pair of texts that an encoder scores: where the second begins.
    second_text_start: int | None = None


class StateSlots(NamedTuple):
    """What a chunk does with the recurrent states, in the fields of the ops' `StateUse`."""

    # `NO_BLOCK` at the start of a sequence.
    source: int
    destination: int
    accepted_count: int = 0
    draft_count: int = 0


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be computed in this step."""

    sequence_id: int
    start: int
    token_ids: list[int]
    # The block table, with type code "i": for each `block_size` positions up to the chunk's end, the block of each
    # cache group. It is not changed afterwards.
    block_ids: array[int]
    # Whether the chunk reaches the sequence's last known token, so that the next one is sampled.
    samples: bool
    # None in a model that has no state.
    state: StateSlots | None = None
    # How many draft tokens the executor may append. The blocks cover them too.
    spare_count: int = 0
    # The sequence's. While it stays the same, so do the blocks that the sequence had.
    preemption_count: int = 0
    # The sequence's. Replies of one scope may serve as each other's drafts. Empty for none.
    draft_scope: bytes = b""


@dataclass(slots=True)
class PromptLoad:
    """What the time of a step that reads prompts depends on."""

    # Of the whole step.
    token_count: int
    mean_position: float


@dataclass(slots=True)
class Step:
    """One forward pass. Each layer writes all chunks to the cache before any chunk reads it."""

    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[NewSequence] = field(default_factory=list)
    # Sequences that no later step names. A step with no chunks may carry only these.
    released: list[int] = field(default_factory=list)
    # What the chunks leave of the step's budget, for draft tokens.
    spare_tokens: int = 0
    prompt_load: PromptLoad | None = None
    # A step that has this does nothing else, and has one result.
    encoding: EncodingTask | None = None


@dataclass(slots=True)
class TokenLogprobs:
    """The model's own distribution at one position, before any penalty or temperature."""

    logprob: float
    rank: int
    # The likeliest tokens, best first.
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class ChunkResult:
    """What one chunk made: any number of tokens, or an error that ends its sequence alone."""

    token_ids: list[int] = field(default_factory=list)
    # One for each token, if the sequence asked for them.
    logprobs: list[TokenLogprobs] | None = None
    error: str | None = None
    # With an error: it is the request's own doing.
    is_dead_end: bool = False
    # For the prompt tokens that this chunk is the first to predict, if the sequence asked for them.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    # With an error: what the chunk wrote to the cache is wrong from this position on.
    invalid_from: int | None = None
    # From a model that embeds or scores, beside one token that stands for nothing.
    pooled: list[float] | None = None
    # How many draft tokens were appended to the chunk, and how many were accepted and so are in the cache.
    draft_count: int = 0
    accepted_count: int = 0
    # Of a step that encodes images.
    encoded: EncodingProgress | None = None


class Executor(Protocol):
    """Runs steps in the order in which they were submitted."""

    @property
    def block_count(self) -> int:
        """How many blocks the KV cache holds."""

    @property
    def max_steps_in_flight(self) -> int:
        """How many steps may be submitted before the oldest one's result is read."""

    @property
    def runs_ahead(self) -> bool:
        """Whether a chunk may hold a placeholder. If not, a sequence is paused while its token is in flight."""

    @property
    def is_on_gpu(self) -> bool:
        """Whether the model runs on a GPU."""

    @property
    def progress(self) -> int:
        """A count that rises with each step, and on a CPU within one. Any thread may read it."""

    @property
    def is_pinging(self) -> bool:
        """Whether a process has yet to answer `ping`."""

    def ping(self) -> None:
        """Ask any other processes for a sign of life, and do not wait for it. Any thread may call this."""

    def release_scratch(self) -> None:
        """Give back the working memory that is kept between steps. No step is in flight."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """Have `on_failure` called with the cause, on any thread, if the executor dies or has died, even while idle."""

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        """Start a step. The future holds one result for each chunk, or the exception that failed the step.

        `EngineDeadError` means that no later step can succeed.
        """

    def close(self) -> None:
        """Give back the weights, the cache and the threads."""
