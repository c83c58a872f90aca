"""The sampling state of one sequence."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.errors import GenerationError
from octavo.ops.sample_request import Bias, SampleRequest
from octavo.sampling.guarded_grammar import GuardedGrammar
from octavo.sampling.penalties import PenaltyTable
from octavo.sampling.processors import apply_processors
from octavo.sampling.random_stream import uniform
from octavo.sampling.rules import TokenRules, bits_of, pack_bits
from octavo.sampling_params import SamplingParams

# What a processor's infinity becomes: it beats any logit, and stays finite when divided by a temperature.
_FORCED_LOGIT = 1e30


class SequenceSampler:
    def __init__(
        self,
        params: SamplingParams,
        rules: TokenRules,
        prompt_token_ids: list[int],
        seed: int,
        end_token_ids: Collection[int],
    ) -> None:
        self.params = params
        self.prompt_token_ids = prompt_token_ids
        self.output_token_ids: list[int] = []
        self._seed = seed
        self._end_token_ids = end_token_ids
        self._banned_too_early = np.fromiter(end_token_ids if params.min_tokens else (), np.int32)
        self._penalties = PenaltyTable(params, prompt_token_ids) if PenaltyTable.is_needed(params) else None
        self._grammar = None if rules.grammar is None else GuardedGrammar(rules.grammar).copy()
        self._thinking = rules.thinking
        self._rules = rules

    def next_sample_request(self, row: int) -> SampleRequest:
        params = self.params
        bits = None if self._grammar is None else self._grammar.allowed_bits()
        if self._thinking is not None and (forced := self._thinking.forced_tokens(bits)):
            bits = bits_of(forced, self._rules.vocabulary_size)
        allowed_bits = self._rules.allowed_bits if bits is None else _both(self._rules.allowed_bits, bits)
        return SampleRequest(
            row,
            params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            uniform(self._seed, len(self.output_token_ids)) if params.temperature else 0.0,
            self._next_bias(),
            None if self._penalties is None else self._penalties.current(),
            allowed_bits,
            is_seeded=params.seed is not None,
        )

    def fork(self) -> SequenceSampler:
        """A copy that can take tokens without this one."""
        other = copy.copy(self)
        other.output_token_ids = self.output_token_ids.copy()
        other._penalties = self._penalties and self._penalties.copy()
        other._grammar = self._grammar and self._grammar.copy()
        return other

    def sample_requests_after(self, first: SampleRequest, draft_tokens: Iterable[int], row: int) -> list[SampleRequest]:
        """The sample request that follows each draft token, if that token is accepted. This sampler is unchanged.

        The list ends before a draft token that the mask forbids, or that would end the sequence.
        """
        ahead = self.fork()
        sample_requests: list[SampleRequest] = []
        sample_request = first
        for token in draft_tokens:
            bits = sample_request.allowed_bits
            if token in self._end_token_ids or (bits is not None and not int(bits[token // 32]) >> token % 32 & 1):
                break
            ahead.accept(token)
            try:
                sample_request = ahead.next_sample_request(row + len(sample_requests))
            except GenerationError:
                # If the sequence does get there, its own sample request will fail.
                break
            if sample_request.penalties is not None:
                # The next draft token changes the table's values in place.
                sample_request.penalties.values = sample_request.penalties.values.copy()
            sample_requests.append(sample_request)
        return sample_requests

    def process(self, logits: torch.Tensor, sample_request: SampleRequest) -> torch.Tensor:
        """Run the logits processors on one row. The sampler takes finite logits, so bans move to the token mask."""
        processors = self.params.logits_processors or ()
        logits = apply_processors(processors, self.prompt_token_ids, self.output_token_ids, logits)
        sample_request.allowed_bits = _both(
            sample_request.allowed_bits, pack_bits((logits != -torch.inf).cpu().numpy())
        )
        return logits.nan_to_num(torch.nan, _FORCED_LOGIT, 0)

    def accept(self, token_id: int) -> None:
        self.output_token_ids.append(token_id)
        if self._penalties is not None:
            self._penalties.add(token_id)
        if self._grammar is not None:
            self._grammar.accept(token_id)
        if self._thinking is not None:
            self._thinking = self._thinking.after(token_id)

    def _next_bias(self) -> Bias | None:
        output = self.output_token_ids
        banned = [] if self._rules.bans is None else list(self._rules.bans.after(output))
        # A finished grammar outranks min_tokens, which could only make it fail.
        if len(output) < self.params.min_tokens and not (self._grammar is not None and self._grammar.is_complete):
            banned.append(self._banned_too_early)
        bias, count = self._rules.bias, sum(map(len, banned))
        if not count:
            return bias
        values = np.full(count, -np.inf, np.float32)
        if bias is None:
            return Bias(np.concatenate(banned), values)
        return Bias(np.concatenate([bias.token_ids, *banned]), np.concatenate([bias.values, values]))


def _both(first: NDArray[np.int32] | None, second: NDArray[np.int32]) -> NDArray[np.int32]:
    return second if first is None else first & second
