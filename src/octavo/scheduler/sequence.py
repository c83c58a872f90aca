"""One stream of tokens, as the scheduler sees it."""

from __future__ import annotations

import struct
from array import array
from dataclasses import dataclass

from octavo.common.image_input import ImageInput
from octavo.outputs import FinishReason
from octavo.sampling_params import RequestOutputKind
from octavo.scheduler.block_hashes import hash_block, root_hash
from octavo.scheduler.step import NewSequence, TokenLogprobs


class Sequence:
    """Its known tokens are `token_ids` and the placeholders. Steps bring `computed_count` up to them."""

    def __init__(
        self, inputs: NewSequence, max_length: int, cache_salt: bytes, priority: int, turn: int, call_turn: int
    ) -> None:
        self.sequence_id = inputs.sequence_id
        # Lower runs first. Ids rise with time, so equals run in order of arrival.
        self.rank = (priority, turn, self.sequence_id)
        # The first turn of its call, which also names it. A call is all the prompts and answers asked for at once.
        self.call_turn = call_turn
        self.inputs = inputs
        self.is_admitted = False
        # Prompt and output together.
        self.max_length = max_length
        # Shared with the request's other sequences while this one waits, and copied on admission.
        self.token_ids = inputs.prompt_token_ids
        # Tokens that steps in flight are sampling.
        self.placeholder_count = 0
        self.steps_in_flight = 0
        # How many of those steps, oldest first, assumed a wrong number of sampled tokens.
        self.stale_steps = 0
        self.is_finished = False

        self.forget_blocks()
        # The root's, and then those of the blocks that the prompt fills.
        self._prompt_hashes = [
            root_hash(cache_salt) if inputs.adapter is None else root_hash(cache_salt, inputs.adapter.digest)
        ]
        self._later_hashes: list[bytes] = []
        # Positions at which other prompts are likely to leave this one.
        self.branch_points: tuple[int, ...] = ()
        # The first of these tokens in its reply is such a position too.
        self.branch_token_ids: frozenset[int] = frozenset()
        self.draft_scope = b""

        # For the prompt's tokens from the second on, as far as their steps have completed.
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.pooled: list[float] | None = None
        # Prompt tokens that came from the prefix cache, before any preemption.
        self.cached_token_count = 0
        self.preemption_count = 0
        # When it first ran, on `time.monotonic`'s clock.
        self.scheduled_time = 0.0

    def forget_blocks(self) -> None:
        """Start with nothing in the cache. Only the cache manager changes the block table and its counts."""
        # Positions that are in the cache, or will be once the steps in flight complete.
        self.computed_count = 0
        # The block table. It is replaced and never changed, because chunks in flight refer to it.
        self.block_ids = array("i")
        # The positions that the table covers.
        self.slot_count = 0
        # A chunk that ends here or earlier needs nothing from the cache manager. Most decoding steps are such.
        self.allocated_end = 0
        # Leading rows of the table that have been entered in the prefix cache.
        self.published_count = 0
        # Blocks that only the tokens before this position read have been freed.
        self.freed_before = 0
        # The images before this position are encoded.
        self.encoded_end = 0

    @property
    def priority(self) -> int:
        return self.rank[0]

    @property
    def turn(self) -> int:
        return self.rank[1]

    @property
    def missing_count(self) -> int:
        """Known tokens that are still to be computed."""
        return len(self.token_ids) + self.placeholder_count - self.computed_count

    @property
    def is_decoding(self) -> bool:
        return self.missing_count <= 1

    @property
    def is_streamed(self) -> bool:
        """Whether somebody waits for each token."""
        return self.inputs.params.output_kind is not RequestOutputKind.FINAL_ONLY

    def has_image_after(self, position: int) -> bool:
        return bool(self.inputs.images) and position < self.inputs.images[-1].end

    @property
    def readable_end(self) -> int:
        """Where the first image that is neither computed nor encoded stops its chunks."""
        start = max(self.computed_count, self.encoded_end)
        return next((max(image.start, start) for image in self.inputs.images if image.end > start), self.max_length)

    def image_around(self, position: int) -> ImageInput | None:
        """The image that a cut before the token at `position` would divide."""
        return next((image for image in self.inputs.images if image.start < position < image.end), None)

    @property
    def is_scoring_prompt(self) -> bool:
        """Such a sequence must compute every position, because the cache holds no logits."""
        wants_logprobs = self.inputs.params.prompt_logprobs is not None
        return wants_logprobs and len(self.prompt_logprobs) < len(self.inputs.prompt_token_ids) - 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """The hash of a block that `token_ids` fills."""
        shared, own = self._prompt_hashes, self._later_hashes
        if index + 1 < len(shared):
            return shared[index + 1]
        for block in range(len(shared) + len(own) - 1, index + 1):
            start, end = block * block_size, (block + 1) * block_size
            image_key = self._image_key(start, end) if self.inputs.images else b""
            block_hash = hash_block((own or shared)[-1], self.token_ids[start:end], image_key)
            (shared if end <= len(self.inputs.prompt_token_ids) else own).append(block_hash)
        return shared[index + 1] if index + 1 < len(shared) else own[index + 1 - len(shared)]

    def block_hashes(self, start: int, end: int, block_size: int) -> list[bytes]:
        """The same for the blocks from `start` to `end`."""
        self.block_hash(end - 1, block_size)
        prompt_count = len(self._prompt_hashes) - 1
        later = self._later_hashes[max(0, start - prompt_count) : max(0, end - prompt_count)]
        return self._prompt_hashes[start + 1 : end + 1] + later

    def share_prompt_hashes(self, sibling: Sequence) -> None:
        """With another sequence of the same request, so that its prompt is hashed once."""
        self._prompt_hashes = sibling._prompt_hashes

    def drop_tokens(self) -> None:
        """Once it has ended. It lives as long as its request, which may have thousands like it."""
        self.token_ids, self._later_hashes = self.inputs.prompt_token_ids, []

    def _image_key(self, start: int, end: int) -> bytes:
        """All images have the same tokens, so a block is also named by those that it overlaps, and their positions."""
        return b"".join(
            struct.pack("<3q", image.start, image.length, len(image.digest)) + image.digest
            for image in self.inputs.images
            if image.start < end and start < image.end
        )


@dataclass(slots=True)
class SequenceUpdate:
    """What a step did for one sequence. With the finish reason "stop", the last token is an end token.

    One with no tokens and no error tells that more of the prompt has been scored.
    """

    sequence_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_dead_end: bool = False
    draft_count: int = 0
    accepted_count: int = 0
