"""Adds up what the engine reports. It runs on the engine's thread, so it takes no lock and formats nothing."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from octavo.engine.observer import RequestRecord, StepRecord
from octavo.outputs import FinishReason

_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))


class Histogram:
    """One thread writes it. Any other may read a copy of `counts`."""

    def __init__(self, bounds: Sequence[float], description: str) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.description = description
        # For each bound, and then for what lies above them all. Not cumulative.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, *values: float) -> None:
        for value in values:
            self.counts[bisect_left(self.bounds, value)] += 1
        self.total += sum(values)


def _one_two_five(limit: int) -> list[int]:
    """1, 2, 5, 10... as far as the first that reaches the limit."""
    series = [digit * 10**power for power in range(len(str(limit)) + 1) for digit in (1, 2, 5)]
    return series[: bisect_left(series, limit) + 1]


class EngineTotals:
    """An `EngineObserver`. The histograms have vLLM's names."""

    def __init__(self, max_model_len: int) -> None:
        self.prompt_tokens = 0
        self.cached_prompt_tokens = 0
        self.generated_tokens = 0
        self.draft_tokens = 0
        # How many drafts had each number of their tokens accepted.
        self.drafts: Counter[int] = Counter()
        self.finish_counts: dict[str, int] = dict.fromkeys(get_args(FinishReason), 0)
        tokens = _one_two_five(max_model_len)
        described: dict[str, tuple[Sequence[float], str]] = {
            "time_to_first_token_seconds": (_FIRST_TOKEN_SECONDS, "Time from a request's arrival to its first token."),
            "inter_token_latency_seconds": (_TOKEN_SECONDS, "Time between two tokens of a sequence."),
            "request_time_per_output_token_seconds": (_TOKEN_SECONDS, "A request's mean time between tokens."),
            "e2e_request_latency_seconds": (_REQUEST_SECONDS, "Time from a request's arrival to its end."),
            "request_queue_time_seconds": (_REQUEST_SECONDS, "Time that a request waited for its first step."),
            "request_inference_time_seconds": (_REQUEST_SECONDS, "Time from the first step to the last token."),
            "request_prefill_time_seconds": (_REQUEST_SECONDS, "Time from the first step to the first token."),
            "request_decode_time_seconds": (_REQUEST_SECONDS, "Time from the first token to the last."),
            "request_prompt_tokens": (tokens, "Tokens in a request's prompt."),
            "request_prefill_kv_computed_tokens": (tokens, "Tokens in a request's prompt that were not cached."),
            "request_generation_tokens": (tokens, "Tokens that a sequence generated."),
            "request_max_num_generation_tokens": (tokens, "Tokens that a request's longest sequence generated."),
            "request_params_max_tokens": (tokens, "The most tokens that a request was allowed."),
            "request_params_n": ((1, 2, 5, 10, 20), "A request's n."),
            "request_num_preemptions": ((0, 1, 2, 5, 10, 20), "Times that a request was preempted."),
            "iteration_tokens_total": (_STEP_TOKENS, "Tokens that a step generated, and of the prompts that it ended."),
        }
        self.histograms = {name: Histogram(*description) for name, description in described.items()}

    def step_ended(self, record: StepRecord) -> None:
        self.prompt_tokens += record.prompt_tokens
        self.cached_prompt_tokens += record.cached_prompt_tokens
        self.generated_tokens += record.generated_tokens
        for draft_count, accepted_count in record.drafts:
            self.draft_tokens += draft_count
            self.drafts[accepted_count] += 1
        computed = record.prompt_tokens - record.cached_prompt_tokens
        self.histograms["iteration_tokens_total"].add(computed + record.generated_tokens)
        self.histograms["time_to_first_token_seconds"].add(*record.first_token_latencies)
        self.histograms["inter_token_latency_seconds"].add(*record.token_gaps)

    def request_ended(self, record: RequestRecord) -> None:
        for reason, _ in record.completions:
            self.finish_counts[reason] += 1
        if any(reason in ("abort", "error") for reason, _ in record.completions):
            # Its times and lengths say when it was cut off, and not how the engine serves.
            return
        request, times = record.request, record.metrics
        prompt_length = len(request.prompt_token_ids)
        lengths = [length for _, length in record.completions]
        self.histograms["request_generation_tokens"].add(*lengths)
        values: dict[str, float] = {
            "e2e_request_latency_seconds": max(0.0, time.time() - request.arrival_time),
            "request_queue_time_seconds": times.scheduled_ts - times.queued_ts,
            "request_prompt_tokens": prompt_length,
            "request_prefill_kv_computed_tokens": prompt_length - record.cached_prompt_tokens,
            "request_max_num_generation_tokens": max(lengths),
            "request_params_max_tokens": request.max_length - prompt_length,
            "request_params_n": request.params.n,
            "request_num_preemptions": times.num_preemptions,
        }
        if times.first_token_ts:
            decode_seconds = times.last_token_ts - times.first_token_ts
            values["request_prefill_time_seconds"] = times.first_token_ts - times.scheduled_ts
            values["request_decode_time_seconds"] = decode_seconds
            values["request_inference_time_seconds"] = times.last_token_ts - times.scheduled_ts
            if max(lengths) > 1:
                values["request_time_per_output_token_seconds"] = decode_seconds / (max(lengths) - 1)
        for name, value in values.items():
            self.histograms[name].add(value)
