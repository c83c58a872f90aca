"""Appends guesses to a step, and keeps the tokens that plain decoding would have made.

Each position gets the very draw that it would get in a step of its own. A guess only decides whether the position
after it was computed from the right token, so no guess can change an answer.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field, replace

import numpy as np

from octavo.config.speculation import read_speculation
from octavo.executor.batch import pack_batch
from octavo.executor.generation import Director, Order
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import Outcome, Work
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.lengths import choose_lengths
from octavo.executor.speculation.ngrams import NgramProposer
from octavo.executor.speculation.proposer import Offer, Proposer
from octavo.ops.interface import Batch, Ops
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import ChunkResult, Step, TokenLogprobs

# Logits take memory. A card has room for a row for each of `max_num_seqs`, and this many fit in its reserve.
_GUESSES_ALWAYS_ALLOWED = 64


@dataclass(slots=True)
class _Draft:
    sequence_id: int
    sampler: SequenceSampler
    result: ChunkResult
    token_ids: list[int]
    # The row of the draw after the first guess. The others follow it.
    first_row: int


@dataclass(slots=True)
class _GuessingOrder(Order):
    drafts: list[_Draft] = field(default_factory=list)
    started: float = 0.0


class SpeculatingDirector(Director):
    def __init__(self, plan: ModelPlan, ops: Ops, draft_model: Proposer | None) -> None:
        super().__init__(plan.cache.block_size, ops)
        settings = read_speculation(plan.arguments)
        assert settings is not None
        self._proposer = draft_model or NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
        self._max_num_seqs = plan.arguments.max_num_seqs
        self._largest_batch = settings.disable_by_batch_size or self._max_num_seqs
        self._longest = settings.max_model_len or plan.wanted_length
        self._costs = StepCosts()
        # In a pipeline, one thread settles a step while another orders the next.
        self._lock = threading.Lock()

    def order(self, step: Step, batch: Batch) -> Order:
        with self._lock:
            plain = super().order(step, batch)
            order = _GuessingOrder(plain.work, plain.results, plain.sampled, plain.scored)
            if offers := self._choose(step, order):
                self._append_drafts(order, offers)
            for sequence_id in step.released:
                self._proposer.release(sequence_id)
        order.started = time.perf_counter()
        return order

    def settle(self, order: Order, outcome: Outcome) -> list[ChunkResult]:
        assert isinstance(order, _GuessingOrder)
        with self._lock:
            if order.work.chunks:
                self._costs.record(len(order.work.batch.token_ids), time.perf_counter() - order.started)
            results = super().settle(order, outcome)
            for draft in order.drafts:
                if draft.result.error is None:
                    _accept(draft, outcome)
                    self._proposer.learn(draft.sequence_id, len(draft.token_ids), draft.result.accepted_count)
        return results

    def _choose(self, step: Step, order: Order) -> list[Offer]:
        sampled_count = len(order.sampled)
        budget = min(step.spare_tokens, max(self._max_num_seqs - sampled_count, _GUESSES_ALWAYS_ALLOWED))
        if not budget or len(step.chunks) > self._largest_batch:
            return []
        offers = []
        for chunk, result in zip(step.chunks, order.results, strict=True):
            sampler = self._samplers[chunk.sequence_id]
            limit = min(chunk.spare_count, budget, self._longest - chunk.start - 1)
            # A user's processor may keep state, so it must see only tokens that stay.
            if limit > 0 and sampler.output_token_ids and result.error is None and not sampler.params.logits_processors:
                offer = self._proposer.offer(chunk, sampler, limit)
                if offer.chances:
                    offers.append(offer)
        if not offers:
            return []
        token_count = len(order.work.batch.token_ids)
        choose_lengths(
            offers,
            self._costs,
            self._proposer.cost,
            sampled_count=sampled_count,
            token_count=token_count,
            budget=budget,
        )
        if not any(offer.length for offer in offers):
            self._proposer.probe(offers, self._costs.estimate(sampled_count))
        return [offer for offer in offers if offer.length]

    def _append_drafts(self, order: _GuessingOrder, offers: list[Offer]) -> None:
        work = order.work
        plain_count = work.sampled_count
        asked = {sampler: (result, draw) for sampler, result, draw in order.sampled}
        for offer, guesses in zip(offers, self._proposer.propose(offers), strict=True):
            sampler, (result, first_draw) = offer.sampler, asked[offer.sampler]
            draws = sampler.draws_after(first_draw, guesses, work.sampled_count)
            draft = _Draft(offer.chunk.sequence_id, sampler, result, guesses[: len(draws)], work.sampled_count)
            order.drafts.append(draft)
            work.draws += draws
            work.sampled_count += len(draws)
            if sampler.params.logprobs is not None:
                work.top_counts.update({draw.row: sampler.params.logprobs for draw in draws})
        self._repack(work, {draft.sequence_id: draft.token_ids for draft in order.drafts}, plain_count)

    def _repack(self, work: Work, guesses: dict[int, list[int]], plain_count: int) -> None:
        """The guesses' rows go after the `plain_count` that were sampled already, and before the scored ones."""
        work.chunks = [
            replace(chunk, token_ids=chunk.token_ids + guesses[chunk.sequence_id])
            if chunk.sequence_id in guesses
            else chunk
            for chunk in work.chunks
        ]
        old, new = work.batch, pack_batch(work.chunks, (), self._block_size)
        owners = np.searchsorted(old.query_starts, old.output_rows, "right") - 1
        moved = (old.output_rows + (new.query_starts - old.query_starts)[owners]).tolist()
        added: list[int] = []
        for chunk, end in zip(work.chunks, new.query_starts[1:].tolist(), strict=True):
            added += range(end - len(guesses.get(chunk.sequence_id, ())), end)
        work.batch = new._replace(output_rows=np.array(moved[:plain_count] + added + moved[plain_count:], np.int32))


def _accept(draft: _Draft, outcome: Outcome) -> None:
    result = draft.result
    result.draft_count = len(draft.token_ids)
    for row, guess in enumerate(draft.token_ids, draft.first_row):
        token_id = outcome.token_ids[row]
        # A draw that failed will fail again in the next step, after the tokens before it have gone out.
        if guess != result.token_ids[-1] or token_id < 0:
            break
        draft.sampler.accept(token_id)
        result.token_ids.append(token_id)
        result.accepted_count += 1
        if result.logprobs is not None:
            result.logprobs.append(TokenLogprobs(*outcome.logprobs[row]))
