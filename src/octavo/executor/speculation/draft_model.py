"""Proposes tokens with a smaller model. Its cache uses the target's block ids, and is filled only when needed.

If it has a recurrent state, a sequence takes two slots: one for its known tokens, and one for the drafts that go on
from there. Accepted drafts are read again, and no prefix is shared.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from octavo.executor.batch import pack_batch
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelInput
from octavo.executor.speculation.acceptance import Acceptance
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.proposer import DraftCandidate, draft_sample_request
from octavo.executor.worker import Worker
from octavo.ops.sample_request import SampleRequest
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import NO_BLOCK, Chunk, StateSlots

_FIRST_RATE = 0.75
_WARM_UP_RUNS = 5
# Reading what a sequence has missed is charged over the steps that it has left, as far as they can be counted on.
_MOST_STEPS_AHEAD, _TOKENS_A_STEP = 128, 2
# Probes get this share of the time. One that costs more than a few steps borrows the rest.
_PROBE_SHARE, _MOST_STEPS_SAVED = 0.02, 4


@dataclass(slots=True)
class _Progress:
    acceptance: Acceptance
    # As the draft model can read them.
    token_ids: list[int] = field(default_factory=list)
    # For each full block, a hash of all the tokens up to its end.
    hashes: list[int] = field(default_factory=list)
    computed_count: int = 0
    # Draft tokens that are in the cache after those, and stay there if they were right.
    computed_drafts: int = 0
    preemption_count: int = 0
    # The first of its two slots, in a model with state.
    slot: int | None = None


class DraftModel:
    def __init__(self, worker: Worker, plan: ModelPlan, target_vocabulary_size: int) -> None:
        self._worker = worker
        self._block_size = plan.cache.block_size
        self._longest = plan.wanted_length
        self._token_budget = plan.max_num_batched_tokens
        # Models of one family pad their vocabularies to different sizes.
        self._vocabulary_size = min(plan.spec.vocabulary_size, target_vocabulary_size)
        self._has_same_logits = plan.spec.vocabulary_size == target_vocabulary_size
        self._acceptance = Acceptance(_FIRST_RATE)
        self._sequences: dict[int, _Progress] = {}
        # The hash of each full block of this cache. A prefix hit of the large model's need not be one here.
        self._contents: dict[int, int] = {}
        self._has_state = plan.cache_layout.states is not None
        self._free_slots = list(range(0, plan.cache_layout.count_slots(1), 2))[::-1]
        self._costs = StepCosts()
        self._probe_credit = 0.0
        # The first choice needs costs too. Only the best runs count, since the first ones touch new memory.
        counts = {1, min(self._block_size, self._longest, self._token_budget)}
        best = {count: min(self._time_dummy(count) for _ in range(_WARM_UP_RUNS)) for count in counts}
        self._costs = StepCosts()
        for count, seconds in best.items():
            self._costs.record(count, seconds)

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        limit = min(limit, self._longest - chunk.start)
        lacks_slots = self._has_state and not self._free_slots and chunk.sequence_id not in self._sequences
        if limit <= 0 or lacks_slots:
            return DraftCandidate(chunk, sampler, [])
        progress = self._follow(chunk, sampler)
        candidate = DraftCandidate(chunk, sampler, [progress.acceptance.rate] * limit)
        # After a draft that was all right, its last token and the one after it are unread.
        if (unread := len(progress.token_ids) - progress.computed_count) > 2:
            tokens_left = (sampler.params.max_tokens or self._longest) - len(sampler.output_token_ids)
            candidate.entry_cost = self._costs.estimate(unread) / min(
                _MOST_STEPS_AHEAD, max(1, tokens_left / _TOKENS_A_STEP)
            )
        return candidate

    def cost(self, depth: int, token_count: int) -> float:
        return depth * self._costs.estimate(token_count / depth)

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        self._probe_credit += _PROBE_SHARE * step_cost
        candidate = min(candidates, key=self._unread_count)
        cost = self._costs.estimate(self._unread_count(candidate)) + self._costs.estimate(1)
        if self._probe_credit >= min(cost, _MOST_STEPS_SAVED * step_cost):
            self._probe_credit -= cost
            # The second draft token measures a step of one token.
            candidate.length = min(2, len(candidate.chances))

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in candidates]
        going = [
            (candidate, candidate.sampler.fork(), draft) for candidate, draft in zip(candidates, drafts, strict=True)
        ]
        chunks = [self._unread_chunk(candidate.chunk) for candidate in candidates]
        while going:
            sample_requests = [self._next_sample_request(sampler) for _, sampler, _ in going]
            token_ids = self._run(list(zip(chunks, sample_requests, strict=True)))
            still_going, chunks = [], []
            for (candidate, sampler, draft), token_id in zip(going, token_ids, strict=True):
                progress = self._sequences[candidate.chunk.sequence_id]
                progress.computed_drafts = 0 if self._has_state else len(draft)
                if 0 <= token_id < self._vocabulary_size:
                    draft.append(token_id)
                    if len(draft) < candidate.length:
                        sampler.accept(token_id)
                        position = candidate.chunk.start + len(draft)
                        self._contents.pop(candidate.chunk.block_ids[position // self._block_size], None)
                        slot = progress.slot
                        state = None if slot is None else StateSlots(slot + (len(draft) > 1), slot + 1)
                        chunks.append(replace(candidate.chunk, start=position, token_ids=[token_id], state=state))
                        still_going.append((candidate, sampler, draft))
            going = still_going
        return drafts

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None:
        progress = self._sequences[sequence_id]
        progress.computed_count += min(accepted_count, progress.computed_drafts)
        for index in range(min(accepted_count + 1, max(draft_count, 1))):
            progress.acceptance.record(index < accepted_count)

    def release(self, sequence_id: int) -> None:
        progress = self._sequences.pop(sequence_id, None)
        if progress is not None and progress.slot is not None:
            self._free_slots.append(progress.slot)

    def _time_dummy(self, token_count: int) -> float:
        started = time.perf_counter()
        state = StateSlots(NO_BLOCK, 0) if self._has_state else None
        self._run([(Chunk(-1, 0, [0] * token_count, array("i", [0]), True, state), SampleRequest(0))])
        return time.perf_counter() - started

    def _next_sample_request(self, sampler: SequenceSampler) -> SampleRequest:
        sample_request = draft_sample_request(sampler, 0)
        return (
            sample_request
            if self._has_same_logits
            else replace(sample_request, bias=None, penalties=None, allowed_bits=None)
        )

    def _unread_count(self, candidate: DraftCandidate) -> int:
        return candidate.chunk.start + 1 - self._sequences[candidate.chunk.sequence_id].computed_count

    def _follow(self, chunk: Chunk, sampler: SequenceSampler) -> _Progress:
        """Take in the sequence's new tokens, and find how many of them the cache holds."""
        progress = self._sequences.get(chunk.sequence_id)
        if progress is None:
            progress = self._sequences[chunk.sequence_id] = _Progress(Acceptance(self._acceptance))
            progress.slot = self._free_slots.pop() if self._has_state else None
        token_ids, hashes, size = progress.token_ids, progress.hashes, self._block_size
        prompt, output = sampler.prompt_token_ids, sampler.output_token_ids
        new_token_ids = output[len(token_ids) - len(prompt) :] if token_ids else prompt + output
        token_ids += [token_id if token_id < self._vocabulary_size else 0 for token_id in new_token_ids]
        for index in range(len(hashes), len(token_ids) // size):
            hashes.append(hash((hashes[-1] if hashes else 0, *token_ids[index * size : (index + 1) * size])))
        if progress.preemption_count != chunk.preemption_count:
            progress.preemption_count, progress.computed_count = chunk.preemption_count, 0
        self._skip_cached(progress, chunk)
        return progress

    def _skip_cached(self, progress: _Progress, chunk: Chunk) -> None:
        if self._has_state:
            return
        for index in range(progress.computed_count // self._block_size, chunk.start // self._block_size):
            if self._contents.get(chunk.block_ids[index]) != progress.hashes[index]:
                break
            progress.computed_count = (index + 1) * self._block_size

    def _unread_chunk(self, chunk: Chunk) -> Chunk:
        """Its blocks count as written from now on, so the sequences after it in the step share them."""
        progress, size = self._sequences[chunk.sequence_id], self._block_size
        self._skip_cached(progress, chunk)
        start, end = progress.computed_count, len(progress.token_ids)
        # Accepted draft tokens may have filled blocks before `start`.
        first = max(0, start - progress.computed_drafts) // size
        self._contents.pop(chunk.block_ids[chunk.start // size], None)
        self._contents.update(zip(chunk.block_ids[first : end // size], progress.hashes[first:], strict=True))
        progress.computed_count = end
        state = None if progress.slot is None else StateSlots(progress.slot if start else NO_BLOCK, progress.slot)
        return Chunk(chunk.sequence_id, start, progress.token_ids[start:], chunk.block_ids, True, state)

    def _run(self, asked: list[tuple[Chunk, SampleRequest]]) -> list[int]:
        """A token after each chunk, in as many steps as the budget calls for."""
        token_ids: list[int] = []
        chunks: list[Chunk] = []
        sample_requests: list[SampleRequest] = []
        rows: list[int] = []
        used = 0
        for number, (chunk, sample_request) in enumerate(asked, 1):
            offset = 0
            while offset < len(chunk.token_ids):
                part = chunk.token_ids[offset : offset + self._token_budget - used]
                is_last = offset + len(part) == len(chunk.token_ids)
                state = chunk.state._replace(source=chunk.state.destination) if chunk.state and offset else chunk.state
                chunks.append(Chunk(chunk.sequence_id, chunk.start + offset, part, chunk.block_ids, is_last, state))
                offset, used = offset + len(part), used + len(part)
                if is_last:
                    sample_request.row = len(rows)
                    sample_requests.append(sample_request)
                    rows.append(used - 1)
                if used == self._token_budget or (is_last and number == len(asked)):
                    started = time.perf_counter()
                    model_input = ModelInput(
                        pack_batch(chunks, rows, self._block_size), chunks, [], [], len(rows), sample_requests
                    )
                    sampled = self._worker.run(model_input).token_ids
                    self._costs.record(used, time.perf_counter() - started)
                    token_ids += [sampled[row] for row in range(len(rows))]
                    chunks, sample_requests, rows, used = [], [], [], 0
        return token_ids
