"""Proposes tokens with the model's own draft head, and decides how much of each prompt the head reads."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from octavo.executor.draft_head_runner import DraftHeadRunner
from octavo.executor.speculation.acceptance import Acceptance
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.head_cache import HeadCache
from octavo.executor.speculation.proposer import DraftCandidate, draft_sample_request
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk, NewSequence

# Of a first draft token, and of a deeper one, which starts from the head's own guess of a hidden state.
_FIRST_RATES = (0.75, 0.6)
# Probes get this share of the time. The first few are free, so that two early misses do not silence a good head.
_PROBE_SHARE, _FREE_PROBES = 0.005, 3
# A sequence that has not drafted for this many tokens goes back to the engine's rates.
_TOKENS_REMEMBERED = 16
# The head needs a prompt's hidden states, so the model's last layer must finish every row: about 3% more in a model of
# 24 layers. One output token's gain repays that for the first number of tokens. A head earns the second with each
# accepted draft token.
_READ_FOR_AN_OUTPUT, _READ_FOR_A_HIT = 64, 256
# It reads no prompt while its rate is below this, or after so many steps in which its drafts did not pay.
_LEAST_RATE, _MOST_IDLE_STEPS = 0.35, 64


@dataclass(slots=True)
class _Record:
    acceptances: list[Acceptance]
    # The position of the last draft.
    position: int


class HeadProposer:
    def __init__(self, runner: DraftHeadRunner, block_size: int, block_count: int) -> None:
        self.runner = runner
        self.cache = HeadCache(runner, block_size, block_count)
        self._acceptances = [Acceptance(rate) for rate in _FIRST_RATES]
        self._records: dict[int, _Record] = {}
        # Of one token for each of so many sequences. The output layer is most of that in a small model.
        self._costs = StepCosts()
        self._hit_count = self._idle_steps = self._probe_count = 0
        self._probe_credit = 0.0
        self._is_probing = False

    def choose_first_read(self, new: NewSequence) -> int:
        """The position from which the head follows the sequence."""
        # The first token has no drafts, and no draft stands for the last.
        output_count = (new.params.max_tokens or sys.maxsize) - 2
        if output_count <= 0 or new.params.logits_processors:
            return sys.maxsize
        is_useful = self._acceptances[0].rate >= _LEAST_RATE and self._idle_steps < _MOST_IDLE_STEPS
        count = min(_READ_FOR_AN_OUTPUT * output_count, _READ_FOR_A_HIT * (1 + self._hit_count)) if is_useful else 1
        return max(0, len(new.prompt_token_ids) - count)

    def count_step(self) -> None:
        """Comes before each step in which a sequence decodes."""
        self._idle_steps += 1

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        if not self.cache.can_draft(chunk):
            return DraftCandidate(chunk, sampler, [])
        record = self._records.get(chunk.sequence_id)
        if record is not None and chunk.start - record.position > _TOKENS_REMEMBERED + limit:
            del self._records[chunk.sequence_id]
            record = None
        first, deeper = (each.rate for each in (record.acceptances if record else self._acceptances))
        return DraftCandidate(chunk, sampler, [first, *[deeper] * (limit - 1)])

    def cost(self, depth: int, token_count: int) -> float:
        return depth * self._costs.estimate(token_count / depth)

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        self._probe_credit += _PROBE_SHARE * step_cost
        cost = self._costs.estimate(1)
        if self._probe_count >= _FREE_PROBES:
            if self._probe_credit < cost:
                return
            self._probe_credit -= cost
        self._probe_count += 1
        self._is_probing = True
        candidates[self._probe_count % len(candidates)].length = 1

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        if not self._is_probing:
            self._idle_steps = 0
        self._is_probing = False
        for candidate in candidates:
            fresh = _Record([Acceptance(shared) for shared in self._acceptances], 0)
            self._records.setdefault(candidate.chunk.sequence_id, fresh).position = candidate.chunk.start
        drafts: list[list[int]] = [[] for _ in candidates]
        samplers = [candidate.sampler.fork() for candidate in candidates]
        # By the candidate's index: the tokens to read next, and the hidden state before each.
        going = {index: self.cache.take_unwritten(candidate.chunk) for index, candidate in enumerate(candidates)}
        while going:
            started = time.perf_counter()
            batch = self.cache.pack_drafts([chunk for chunk, _ in going.values()])
            hidden = torch.from_numpy(np.concatenate([rows for _, rows in going.values()]))
            sample_requests = [draft_sample_request(samplers[index], row) for row, index in enumerate(going)]
            token_ids, results = self.runner.draft(batch, hidden, sample_requests)
            self._costs.record(len(going), time.perf_counter() - started)
            asked, going = going, {}
            for index, token_id, result in zip(asked, token_ids, results.numpy(), strict=True):
                chunk, draft = candidates[index].chunk, drafts[index]
                if token_id >= 0:
                    draft.append(token_id)
                    if len(draft) < candidates[index].length:
                        samplers[index].accept(token_id)
                        going[index] = (
                            replace(chunk, start=chunk.start + len(draft), token_ids=[token_id]),
                            result[None],
                        )
        return drafts

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None:
        self._hit_count += accepted_count
        acceptances = self._records[sequence_id].acceptances
        for index in range(min(accepted_count + 1, max(draft_count, 1))):
            acceptances[index > 0].record(index < accepted_count)

    def release(self, sequence_id: int) -> None:
        self._records.pop(sequence_id, None)
        self.cache.release(sequence_id)
