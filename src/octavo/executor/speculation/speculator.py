"""Appends draft tokens to a step, and keeps the tokens that plain decoding would have made.

Each position is sampled exactly as it would be in a step of its own. A draft token only decides whether the position
after it was computed from the right token, so it cannot change an answer.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from octavo.executor.generation import GenerationProcessor, PreparedStep
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.speculation.combined import CombinedProposer
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.lengths import can_pay, choose_lengths
from octavo.executor.speculation.ngrams import NgramProposer
from octavo.executor.speculation.proposer import DraftCandidate, Proposer
from octavo.ops.interface import Batch, Ops
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.sampling_params import RequestOutputKind
from octavo.scheduler.step import Chunk, ChunkResult, Step, TokenLogprobs

# Logits take memory. A GPU is profiled with `max_num_seqs` rows, and this many fit in its reserve.
_DRAFTS_ALWAYS_ALLOWED = 64
# Among this many sequences drafts seldom pay. After a step that chose none, so many steps do not look for any.
_CROWD, _STEPS_SKIPPED = 8, 3
# Each draft token needs a mask, and a slow grammar would hold up the other sequences for all of them.
_MASK_SECONDS = 0.01


@dataclass(slots=True)
class _Draft:
    sequence_id: int
    sampler: SequenceSampler
    result: ChunkResult
    token_ids: list[int]
    # The row that is sampled after the first draft token. The others follow it.
    first_row: int


@dataclass(slots=True)
class _PreparedDraftStep(PreparedStep):
    drafts: list[_Draft] = field(default_factory=list)
    started: float = 0.0


class Speculator(GenerationProcessor):
    def __init__(self, plan: ModelPlan, ops: Ops, draft_model: Proposer | None) -> None:
        super().__init__(plan.cache_layout, ops)
        settings = plan.speculation
        assert settings is not None
        self._costs = StepCosts()
        look_up = NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
        self._proposer = draft_model or look_up
        self._look_up = look_up if settings.method == "ngram" else None
        if draft_model is not None and settings.method == "ngram":
            # By default, a model's own draft head works beside look-up.
            self._proposer = CombinedProposer(look_up, draft_model, self._costs)
        self._max_num_seqs = plan.arguments.max_num_seqs
        self._largest_batch = settings.disable_by_batch_size or self._max_num_seqs
        self._longest = settings.max_model_len or plan.wanted_length
        self._gap = plan.arguments.target_token_gap_ms / 1000
        self._vocabulary_size = plan.spec.vocabulary_size
        self._steps_to_skip = 0
        # In a pipeline, one thread processes a step's outputs while another prepares the next step.
        self._lock = threading.Lock()

    def prepare_inputs(self, step: Step, batch: Batch) -> PreparedStep:
        with self._lock:
            plain = super().prepare_inputs(step, batch)
            prepared = _PreparedDraftStep(plain.model_input, plain.results, plain.sampled, plain.scored)
            if self._look_up is not None:
                for chunk in step.chunks:
                    if chunk.draft_scope:
                        self._look_up.follow(chunk, self._samplers[chunk.sequence_id])
            if candidates := self._choose(step, prepared):
                self._append_drafts(prepared, candidates)
            for sequence_id in step.released:
                self._proposer.release(sequence_id)
        prepared.started = time.perf_counter()
        return prepared

    def process_outputs(self, prepared: PreparedStep, model_output: ModelOutput) -> list[ChunkResult]:
        assert isinstance(prepared, _PreparedDraftStep)
        with self._lock:
            if prepared.model_input.chunks:
                self._costs.record(len(prepared.model_input.batch.token_ids), time.perf_counter() - prepared.started)
            results = super().process_outputs(prepared, model_output)
            for draft in prepared.drafts:
                if draft.result.error is None:
                    _accept(draft, model_output)
                    self._proposer.learn(draft.sequence_id, len(draft.token_ids), draft.result.accepted_count)
        return results

    def _choose(self, step: Step, prepared: PreparedStep) -> list[DraftCandidate]:
        sampled_count = len(prepared.sampled)
        budget = min(step.spare_tokens, max(self._max_num_seqs - sampled_count, _DRAFTS_ALWAYS_ALLOWED))
        if not budget or not sampled_count or len(step.chunks) > self._largest_batch:
            return []
        if self._steps_to_skip and sampled_count >= _CROWD:
            self._steps_to_skip -= 1
            return []
        self._steps_to_skip = _STEPS_SKIPPED
        token_count = len(prepared.model_input.batch.token_ids)
        if not can_pay(self._costs, sampled_count=sampled_count, token_count=token_count, budget=budget):
            return []
        candidates = []
        for chunk, result in zip(step.chunks, prepared.results, strict=True):
            sampler = self._samplers[chunk.sequence_id]
            limit = min(chunk.spare_count, budget, self._longest - chunk.start - 1)
            # A user's processor may keep state, so it must see only tokens that stay.
            if limit > 0 and sampler.output_token_ids and result.error is None and not sampler.params.logits_processors:
                candidate = self._proposer.assess(chunk, sampler, limit)
                if candidate.chances:
                    candidates.append(candidate)
        if not candidates:
            return []
        is_streamed = any(own.params.output_kind is not RequestOutputKind.FINAL_ONLY for own, _, _ in prepared.sampled)
        choose_lengths(
            candidates,
            self._costs,
            self._proposer.cost,
            sampled_count=sampled_count,
            token_count=token_count,
            budget=budget,
            gap=self._gap * is_streamed,
        )
        if not any(candidate.length for candidate in candidates):
            self._proposer.probe(candidates, self._costs.estimate(sampled_count))
        return [candidate for candidate in candidates if candidate.length]

    def _append_drafts(self, prepared: _PreparedDraftStep, candidates: list[DraftCandidate]) -> None:
        self._steps_to_skip, deadline = 0, time.thread_time() + _MASK_SECONDS
        model_input = prepared.model_input
        plain_count = model_input.sampled_count
        asked = {sampler: (result, sample_request) for sampler, result, sample_request in prepared.sampled}
        for candidate, proposed in zip(candidates, self._proposer.propose(candidates), strict=True):
            # A prompt may hold tokens that the model cannot make, such as an image's.
            drafts = list(takewhile(lambda token_id: token_id < self._vocabulary_size, proposed))
            sampler, (result, first_sample_request) = candidate.sampler, asked[candidate.sampler]
            is_masked = first_sample_request.allowed_bits is not None
            timely = takewhile(lambda _: time.thread_time() < deadline, drafts) if is_masked else drafts
            sample_requests = sampler.sample_requests_after(first_sample_request, timely, model_input.sampled_count)
            draft = _Draft(
                candidate.chunk.sequence_id, sampler, result, drafts[: len(sample_requests)], model_input.sampled_count
            )
            prepared.drafts.append(draft)
            model_input.sample_requests += sample_requests
            model_input.sampled_count += len(sample_requests)
            if sampler.params.logprobs is not None:
                model_input.top_counts.update(
                    {sample_request.row: sampler.params.logprobs for sample_request in sample_requests}
                )
        self._repack(model_input, {draft.sequence_id: draft.token_ids for draft in prepared.drafts}, plain_count)

    def _repack(self, model_input: ModelInput, drafts: dict[int, list[int]], plain_count: int) -> None:
        """The draft rows go after the `plain_count` that were sampled already, and before the scored ones."""
        model_input.chunks = [
            _with_drafts(chunk, drafts[chunk.sequence_id]) if chunk.sequence_id in drafts else chunk
            for chunk in model_input.chunks
        ]
        old, new = model_input.batch, self.pack(Step(model_input.chunks))
        owners = np.searchsorted(old.query_starts, old.output_rows, "right") - 1
        moved = (old.output_rows + (new.query_starts - old.query_starts)[owners]).tolist()
        added: list[int] = []
        for chunk, end in zip(model_input.chunks, new.query_starts[1:].tolist(), strict=True):
            added += range(end - len(drafts.get(chunk.sequence_id, ())), end)
        model_input.batch = new._replace(
            output_rows=np.array(moved[:plain_count] + added + moved[plain_count:], np.int32)
        )


def _with_drafts(chunk: Chunk, token_ids: list[int]) -> Chunk:
    state = chunk.state and chunk.state._replace(draft_count=len(token_ids))
    return replace(chunk, token_ids=chunk.token_ids + token_ids, state=state)


def _accept(draft: _Draft, model_output: ModelOutput) -> None:
    result = draft.result
    result.draft_count = len(draft.token_ids)
    for row, draft_id in enumerate(draft.token_ids, draft.first_row):
        token_id = model_output.token_ids[row]
        # A sample that failed will fail again in the next step, after the tokens before it have gone out.
        if draft_id != result.token_ids[-1] or token_id < 0:
            break
        draft.sampler.accept(token_id)
        result.token_ids.append(token_id)
        result.accepted_count += 1
        if result.logprobs is not None:
            result.logprobs.append(TokenLogprobs(*model_output.logprobs[row]))
