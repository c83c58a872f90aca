"""What a running request has made so far, and the outputs that report it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from octavo.engine.input_processor import Request
from octavo.engine.observer import RequestRecord, StepRecord
from octavo.errors import OctavoError
from octavo.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    PromptLogprobs,
    RequestOutput,
    RequestStateStats,
    SampleLogprobs,
)
from octavo.sampling_params import RequestOutputKind, SamplingParams
from octavo.scheduler.sequence import Sequence, SequenceUpdate
from octavo.scheduler.step import TokenLogprobs
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.detokenizer import OutputText


@dataclass(kw_only=True)
class PooledOutput(RequestOutput):
    """The one output of a request to a model that embeds or scores, unless the request failed."""

    pooled: list[float]


@dataclass(kw_only=True)
class FailedOutput(RequestOutput):
    """The last output of a request that failed."""

    error: OctavoError


class Completion:
    """One sequence's tokens, logprobs and text."""

    def __init__(self, index: int, sequence: Sequence, request: Request, tokenizer: Tokenizer) -> None:
        self.index = index
        self.sequence = sequence
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.token_count = 0
        self.cumulative_logprob = 0.0
        self.last_token_time = 0.0
        self._params = request.params
        self._tokenizer = tokenizer
        # Made for the first token, so that waiting costs little.
        self._output_text: OutputText | None = None
        # In a stream of deltas, these three hold only what has not been reported yet.
        self._token_ids: list[int] = []
        self._text_parts: list[str] = []
        self._logprobs: SampleLogprobs = []

    def extend(self, update: SequenceUpdate) -> None:
        """Take in a step's tokens. Those after a stop string are dropped."""
        if self._params.max_tokens == 0:
            # The scheduler ends a sequence on a token, so one was made.
            self.finish("length", None)
            return
        end_token_position = len(update.token_ids) - 1 if update.finish_reason == "stop" else -1
        for position, token_id in enumerate(update.token_ids):
            if update.logprobs is not None:
                self._add_logprobs(token_id, update.logprobs[position])
            self._token_ids.append(token_id)
            self.token_count += 1
            if position == end_token_position and not self._params.include_stop_str_in_output:
                break
            stop_string = self._add_text(token_id)
            if stop_string is not None:
                self.finish("stop", stop_string)
                return
        if update.finish_reason == "stop" and update.token_ids[-1] in (self._params.stop_token_ids or ()):
            self.finish("stop", update.token_ids[-1])
        elif update.finish_reason is not None:
            self.finish(update.finish_reason, None)

    def finish(self, reason: FinishReason, stop_reason: int | str | None) -> None:
        # A request that is cut short drops its held-back text, which may be half of a stop string.
        if self._output_text is not None and reason in ("stop", "length"):
            self._output_text.finish()
            self._text_parts.append(self._output_text.take())
        # It has its own copy of the stop strings, and the request may go on for thousands of other sequences.
        self._output_text = None
        self.finish_reason, self.stop_reason = reason, stop_reason

    def report(self) -> CompletionOutput:
        text, token_ids, logprobs = "".join(self._text_parts), self._token_ids, self._logprobs
        if self._params.output_kind is RequestOutputKind.DELTA:
            self._text_parts, self._token_ids, self._logprobs = [], [], []
        else:
            self._text_parts = [text]
            token_ids, logprobs = token_ids.copy(), logprobs.copy()
        has_logprobs = self._params.logprobs is not None
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            self.cumulative_logprob if has_logprobs or _picks_best(self._params) else None,
            logprobs if has_logprobs else None,
            self.finish_reason,
            self.stop_reason,
        )

    def _add_text(self, token_id: int) -> str | None:
        if self._output_text is None:
            if not self._params.detokenize:
                return None
            prompt_token_ids = self.sequence.inputs.prompt_token_ids
            self._output_text = OutputText(self._tokenizer, prompt_token_ids, self._params)
        stop_string = self._output_text.append(token_id, check_stop=self.token_count > self._params.min_tokens)
        self._text_parts.append(self._output_text.take())
        return stop_string

    def _add_logprobs(self, token_id: int, sampled: TokenLogprobs) -> None:
        self.cumulative_logprob += sampled.logprob
        if self._params.logprobs is not None:
            self._logprobs.append(self.describe(token_id, sampled))

    def describe(self, token_id: int, position: TokenLogprobs) -> dict[int, Logprob]:
        entries = {token_id: Logprob(position.logprob, position.rank)}
        likeliest = zip(position.top_token_ids, position.top_logprobs, strict=True)
        for rank, (top_token_id, logprob) in enumerate(likeliest, 1):
            entries[top_token_id] = Logprob(logprob, rank)
        if self._params.detokenize:
            for entry_token_id, entry in entries.items():
                entry.decoded_token = self._tokenizer.token_text(entry_token_id)
        return entries


class RequestProgress:
    """A request's completions and its timing."""

    def __init__(self, request: Request, sequences: list[Sequence], tokenizer: Tokenizer) -> None:
        self.request = request
        self.completions = [Completion(index, sequence, request, tokenizer) for index, sequence in enumerate(sequences)]
        self._unfinished_count = len(sequences)
        self._changed: set[int] = set()
        self._error: OctavoError | None = None
        self._metrics = RequestStateStats(arrival_time=request.arrival_time, queued_ts=time.monotonic())
        self._is_scoring_prompt = request.params.prompt_logprobs is not None
        self._scores: PromptLogprobs = [None]
        # The prompt logprobs, from when they are complete until they are reported.
        self._prompt_logprobs: PromptLogprobs | None = None

    @property
    def is_finished(self) -> bool:
        return not self._unfinished_count

    @property
    def cached_token_count(self) -> int:
        return self.completions[0].sequence.cached_token_count

    def extend(self, completion: Completion, update: SequenceUpdate, now: float, record: StepRecord) -> None:
        if not update.token_ids:
            self._describe_scores()
            return
        metrics, count_before = self._metrics, completion.token_count
        completion.extend(update)
        if not metrics.first_token_ts:
            metrics.scheduled_ts = self.completions[0].sequence.scheduled_time
            metrics.first_token_ts = now
            metrics.first_token_latency = time.time() - metrics.arrival_time
            record.first_token_latencies.append(metrics.first_token_latency)
            record.prompt_tokens += len(self.request.prompt_token_ids)
            record.cached_prompt_tokens += self.cached_token_count
        elif completion.last_token_time:
            record.token_gaps.append(now - completion.last_token_time)
        metrics.last_token_ts = completion.last_token_time = now
        metrics.num_generation_tokens += completion.token_count - count_before
        record.generated_tokens += completion.token_count - count_before
        self._changed.add(completion.index)
        if completion.finish_reason is not None:
            self._count_finished(completion)

    def cut_short(self, error: OctavoError | None) -> None:
        """End the completions that are still running. With no error, they are aborted."""
        for completion in self.completions:
            if completion.finish_reason is None:
                completion.finish("error" if error else "abort", str(error) if error else None)
                self._count_finished(completion)
                self._error = error

    def report(self) -> RequestOutput | None:
        """The output that is due since the last call, if any."""
        request, kind = self.request, self.request.params.output_kind
        if not self._changed:
            return None
        if self._unfinished_count and (kind is RequestOutputKind.FINAL_ONLY or _picks_best(request.params)):
            return None
        if (pooled := self.completions[0].sequence.pooled) is not None:
            return PooledOutput(
                request.request_id,
                request.prompt,
                request.prompt_token_ids,
                prompt_logprobs=None,
                outputs=[],
                finished=True,
                num_cached_tokens=self.cached_token_count,
                pooled=pooled,
            )
        if self._is_scoring_prompt and not self._take_prompt_logprobs() and self._unfinished_count:
            return None
        prompt_logprobs = self._prompt_logprobs
        if kind is RequestOutputKind.DELTA:
            self._prompt_logprobs = None
        output = RequestOutput(
            request.request_id,
            request.prompt,
            request.prompt_token_ids,
            prompt_logprobs,
            self._report_completions(),
            not self._unfinished_count,
            self._metrics,
            request.lora_request,
            num_cached_tokens=self.cached_token_count,
        )
        return output if self._error is None else FailedOutput(**vars(output), error=self._error)

    def report_failure(self, error: OctavoError) -> RequestOutput:
        """The last output, for when `report` itself fails. It holds nothing that could fail again."""
        request = self.request
        for completion in self.completions:
            completion.finish_reason = "error"
        failed = [CompletionOutput(index, "", [], None, None, "error", str(error)) for index in range(request.params.n)]
        return FailedOutput(
            request.request_id, request.prompt, request.prompt_token_ids, None, failed, True, self._metrics, error=error
        )

    def record(self) -> RequestRecord:
        ends = [(completion.finish_reason or "abort", completion.token_count) for completion in self.completions]
        return RequestRecord(self.request, self._metrics, self.cached_token_count, ends)

    def _report_completions(self) -> list[CompletionOutput]:
        params, changed, self._changed = self.request.params, self._changed, set()
        if _picks_best(params):
            # A failure must show, so it ranks first.
            ranked = sorted(self.completions, key=lambda c: (c.finish_reason != "error", -c.cumulative_logprob))
            return [replace(completion.report(), index=index) for index, completion in enumerate(ranked[: params.n])]
        indices = sorted(changed) if params.output_kind is RequestOutputKind.DELTA else range(len(self.completions))
        return [self.completions[index].report() for index in indices]

    def _describe_scores(self) -> None:
        """Converts the prompt logprobs computed so far. Doing a long prompt all at once would delay the streams.

        The first sequence scores the prompt for all.
        """
        first, done = self.completions[0], len(self._scores)
        if self._is_scoring_prompt:
            new = first.sequence.prompt_logprobs[done - 1 :]
            self._scores += map(first.describe, self.request.prompt_token_ids[done : done + len(new)], new)

    def _take_prompt_logprobs(self) -> bool:
        """False while the prompt has not been scored to its end."""
        self._describe_scores()
        if self.completions[0].sequence.is_scoring_prompt:
            return False
        self._prompt_logprobs, self._scores = self._scores, []
        self._is_scoring_prompt = False
        return True

    def _count_finished(self, completion: Completion) -> None:
        self._unfinished_count -= 1
        self._metrics.num_preemptions += completion.sequence.preemption_count
        self._changed.add(completion.index)
        if not self._unfinished_count:
            self._metrics.finished_time = time.time()


def _picks_best(params: SamplingParams) -> bool:
    return params.best_of is not None and params.best_of > params.n
