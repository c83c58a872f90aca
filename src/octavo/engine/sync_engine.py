"""The engine in terms of requests and text, driven by its caller one step at a time."""

from __future__ import annotations

import copy
import hashlib
import itertools
import random
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from octavo.common.logs import log_fault, logger
from octavo.config.machine import release_free_memory
from octavo.config.settings import EngineConfig
from octavo.engine.input_processor import Request
from octavo.engine.observer import EngineObserver, StepRecord
from octavo.engine.output_processor import Completion, RequestProgress
from octavo.engine.overlap import Overlap
from octavo.engine.turns import find_call_tokens
from octavo.errors import DeadEndError, GenerationError, InvalidRequestError, OctavoError
from octavo.outputs import RequestOutput
from octavo.scheduler.core import EngineCore
from octavo.scheduler.disk.core import DiskCacheCore
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.replicas import Replicas
from octavo.scheduler.scheduler import Scheduler, SchedulerStats
from octavo.scheduler.sequence import Sequence, SequenceUpdate
from octavo.scheduler.start_conditions import fits_whole, limit_adapters
from octavo.scheduler.step import Executor, NewSequence
from octavo.text.tokenizer import Tokenizer

# A prompt's completions share its blocks, so this many of them are queued together.
_COMPLETIONS_PER_TURN = 16
# A GPU shows progress only between steps, and may have to compile a kernel first.
_STALL_SECONDS, _STALL_SECONDS_ON_GPU = 30.0, 300.0


class SyncEngine:
    """For use by one thread at a time, but for `stats`, `progress`, `ping`, `check_health`, `watch` and `interrupt`."""

    def __init__(
        self,
        config: EngineConfig,
        executors: Iterable[Executor],
        tokenizer: Tokenizer,
        overlap: Overlap | None = None,
        storage: Storage | None = None,
    ) -> None:
        """There is one executor for each replica. `overlap` is for `advance`, and `storage` for a lone replica."""
        self._config = config
        self._tokenizer = tokenizer
        self._call_tokens = find_call_tokens(tokenizer)
        self._cores = [_make_core(config, executor, storage) for executor in executors]
        self._replicas = Replicas(self._cores)
        self.max_stall_seconds = config.arguments.max_stall_seconds or (
            _STALL_SECONDS_ON_GPU if self._cores[0].executor.is_on_gpu else _STALL_SECONDS
        )
        # Callbacks that release resources when the engine closes.
        self.on_close = ExitStack()
        self.on_close.callback(self._replicas.close)
        self._overlap = overlap
        if overlap is not None:
            self.on_close.callback(overlap.close)
        # Of the last step of `advance`, whose outputs have yet to be made.
        self._deferred: list[SequenceUpdate] = []
        self._reset_count = 0
        self.observers: list[EngineObserver] = []
        self._seeds = random.Random(config.arguments.seed)
        self._sequence_ids = itertools.count()
        # The turn of the last call, and the latest turn that has been served.
        self._call_turn = self._served_turn = 0
        # Unfinished ones, by request id and by sequence id.
        self._requests: dict[str, RequestProgress] = {}
        self._completions: dict[int, tuple[RequestProgress, Completion]] = {}

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to do. That includes tidying up after the last request."""
        return self._replicas.has_work or bool(self._deferred)

    @property
    def executors(self) -> list[Executor]:
        return [core.executor for core in self._cores]

    @property
    def is_on_helper(self) -> bool:
        """Whether the calling thread is the one that `advance` waits for."""
        return self._overlap is not None and self._overlap.is_on_helper

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    @property
    def unfinished_count(self) -> int:
        return len(self._requests)

    def stats(self) -> SchedulerStats:
        return self._replicas.stats()

    def progress(self) -> list[tuple[int, bool]]:
        """For each replica, a count that rises as it works, and whether it is being waited for."""
        return [(core.executor.progress, core.is_busy or core.executor.is_pinging) for core in self._cores]

    def ping(self) -> None:
        """Give the ranks of idle replicas something to answer, so that `progress` shows one that hangs."""
        for core in self._cores:
            if not core.is_busy:
                core.executor.ping()

    def check_health(self) -> None:
        self._replicas.check_health()

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """Have `on_failure` called with the cause, on any thread, when an executor dies."""
        self._replicas.watch(on_failure)

    def interrupt(self) -> None:
        """Make the present or the next `step` return without waiting. Safe in a finaliser."""
        self._replicas.interrupt()

    def add_request(self, request: Request, index_in_call: int = 0) -> None:
        """A request queues as if it had arrived `index_in_call` calls later, so that calls take turns."""
        if request.request_id in self._requests:
            raise InvalidRequestError(
                f"A request with the id {request.request_id!r} is still running. Give each its own id.",
                "request_id",
            )
        params = request.params
        seed = self._seeds.getrandbits(62) if params.seed is None else params.seed
        end_token_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            end_token_ids |= self._config.end_token_ids
        # The request's own list goes out to the caller with every output.
        prompt_token_ids = request.prompt_token_ids.copy()
        count = params.best_of or params.n
        if count > params.n:
            # The best are picked by their logprobs.
            params = copy.copy(params)
            params.logprobs = params.logprobs or 0
        later_params = params
        if count > 1 and params.prompt_logprobs is not None:
            later_params = copy.copy(params)
            later_params.prompt_logprobs = None
        max_length = max(request.max_length, len(prompt_token_ids) + 1)
        if not index_in_call:
            self._call_turn = max(self._call_turn + 1, self._served_turn)
        draft_scope = self._find_draft_scope(request)
        sequences = []
        for index in range(count):
            own_params = later_params if index else params
            sequence_id = next(self._sequence_ids)
            new_sequence = NewSequence(
                sequence_id,
                prompt_token_ids,
                own_params,
                seed + index,
                end_token_ids,
                request.rules,
                request.images,
                request.adapter,
                request.second_text_start,
            )
            turn = self._call_turn + index_in_call + index // _COMPLETIONS_PER_TURN
            sequences.append(
                Sequence(new_sequence, max_length, request.cache_salt, request.priority, turn, self._call_turn)
            )
            sequences[-1].share_prompt_hashes(sequences[0])
            sequences[-1].branch_points, sequences[-1].branch_token_ids = request.branch_points, self._call_tokens
            sequences[-1].draft_scope = draft_scope
        progress = RequestProgress(request, sequences, self._tokenizer)
        self._replicas.add(sequences)
        self._requests[request.request_id] = progress
        for completion in progress.completions:
            self._completions[completion.sequence.sequence_id] = (progress, completion)

    def abort_request(self, request_id: str) -> RequestOutput | None:
        """End a request and return its last output, or None if it is not running."""
        progress = self._requests.get(request_id)
        if progress is None:
            return None
        self._cut_short(progress, None)
        return self._report([progress])[0]

    def step(self) -> list[RequestOutput]:
        """Wait for a step of any replica, and return at most one output for each request that it advanced."""
        return self._make_outputs(self._replicas.step())

    def advance(self, deliver: Callable[[list[RequestOutput]], None]) -> None:
        """Like `step`, but with an overlap, a step's outputs are made while the next one runs, on any thread.

        Call `flush` before anything else but this method.
        """
        if self._overlap is None:
            deliver(self.step())
            return
        if self._deferred:
            self._overlap.defer(partial(self.flush, deliver))
        try:
            self._replicas.launch()
        finally:
            self._overlap.finish()
        self._deferred = self._replicas.collect()

    def flush(self, deliver: Callable[[list[RequestOutput]], None]) -> None:
        """Make the outputs that `advance` has deferred."""
        updates, self._deferred = self._deferred, []
        if updates:
            deliver(self._make_outputs(updates))

    def reset_prefix_cache(self) -> None:
        self._reset_count += 1
        self._replicas.reset_prefix_cache()

    def release_scratch(self) -> None:
        """Give back the memory that past steps have worked in. Only for an engine that has no work."""
        for core in self._cores:
            core.executor.release_scratch()
        release_free_memory()

    def close(self) -> None:
        self.on_close.close()

    def _find_draft_scope(self, request: Request) -> bytes:
        """Requests share one only by the same salt and the same key, and not across a reset of the cache."""
        if not request.cache_salt:
            return b""
        return hashlib.sha256(
            b"%d %d %b" % (self._reset_count, len(request.owner), request.owner + request.cache_salt)
        ).digest()

    def _make_outputs(self, updates: list[SequenceUpdate]) -> list[RequestOutput]:
        now, record = time.monotonic(), StepRecord()
        advanced: dict[RequestProgress, None] = {}
        for update in updates:
            if update.sequence_id not in self._completions:
                # Another of its request's sequences failed in this step, or it ended while the step ran.
                continue
            progress, completion = self._completions[update.sequence_id]
            advanced[progress] = None
            if (failure := _find_failure(progress.request, update)) is not None:
                self._cut_short(progress, failure)
                continue
            if not completion.token_count:
                self._served_turn = max(self._served_turn, completion.sequence.turn)
            if update.draft_count:
                record.drafts.append((update.draft_count, update.accepted_count))
            try:
                progress.extend(completion, update, now, record)
            except Exception as error:
                self._cut_short(progress, _text_failure(error))
            if completion.finish_reason is not None:
                self._forget(completion)
        if record.generated_tokens or record.prompt_tokens:
            self._tell_observers(lambda observer: observer.step_ended(record))
        return self._report(advanced)

    def _cut_short(self, progress: RequestProgress, error: OctavoError | None) -> None:
        progress.cut_short(error)
        for completion in progress.completions:
            self._forget(completion)

    def _forget(self, completion: Completion) -> None:
        self._completions.pop(completion.sequence.sequence_id, None)
        # The scheduler does not see stop strings, so it may still be running the sequence.
        self._replicas.abort(completion.sequence.sequence_id)

    def _report(self, advanced: Iterable[RequestProgress]) -> list[RequestOutput]:
        outputs = []
        for progress in advanced:
            try:
                output = progress.report()
            except Exception as error:
                failure = _text_failure(error)
                self._cut_short(progress, failure)
                output = progress.report_failure(failure)
            if output is not None:
                outputs.append(output)
            if progress.is_finished:
                self._retire(progress)
        return outputs

    def _retire(self, progress: RequestProgress) -> None:
        del self._requests[progress.request.request_id]
        self._tell_observers(lambda observer: observer.request_ended(progress.record()))

    def _tell_observers(self, tell: Callable[[EngineObserver], None]) -> None:
        for observer in self.observers:
            try:
                tell(observer)
            except Exception:
                logger.exception("Counting for the metrics failed.")


def _find_failure(request: Request, update: SequenceUpdate) -> OctavoError | None:
    if update.error is not None:
        if update.is_dead_end:
            return DeadEndError(update.error)
        logger.error("Request %r failed: %r", request.request_id, update.error)
        return GenerationError(update.error)
    if request.on_tokens is not None:
        try:
            request.on_tokens(len(update.token_ids))
        except OctavoError as error:
            return error.with_traceback(None)
    return None


def _text_failure(error: Exception) -> GenerationError:
    log_fault(error)
    return GenerationError(f"Making the text failed: {type(error).__name__}: {error}")


def _make_core(config: EngineConfig, executor: Executor, storage: Storage | None) -> EngineCore:
    scheduler = _make_scheduler(config)
    return EngineCore(scheduler, executor) if storage is None else DiskCacheCore(scheduler, executor, storage)


def _make_scheduler(config: EngineConfig) -> Scheduler:
    return Scheduler(
        layout=config.cache_layout,
        block_count=config.block_count,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        enable_prefix_caching=config.arguments.enable_prefix_caching and not config.is_encoder,
        long_prefill_token_threshold=0 if config.is_encoder else config.arguments.long_prefill_token_threshold,
        token_gap_seconds=config.arguments.target_token_gap_ms / 1000 if "generate" in config.tasks else 0,
        start_conditions=[fits_whole] * config.is_encoder
        + [limit_adapters(config.arguments.max_loras)] * config.arguments.enable_lora,
        lookahead=0 if config.speculation is None else config.speculation.num_speculative_tokens,
    )
