"""Decides what each step computes.

There are no phases. A sequence has known tokens and computed tokens, and a step spends a budget on closing
the difference. Counts advance when a step is scheduled, so the next can be built while that one runs.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.budget import PromptCosts, StepBudget
from octavo.scheduler.cache.manager import CacheManager
from octavo.scheduler.capacity import Capacity
from octavo.scheduler.fairness import choose_victim, promote_smaller_call
from octavo.scheduler.running_set import RunningSet
from octavo.scheduler.sequence import Sequence, SequenceUpdate
from octavo.scheduler.start_conditions import StartCondition
from octavo.scheduler.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult, Step
from octavo.scheduler.waiting_queue import WaitingQueue


@dataclass(frozen=True)
class SchedulerStats:
    running_count: int
    waiting_count: int
    # The share that sequences hold of the cache's fullest pool, from 0 to 1.
    cache_usage: float
    # The rest are totals since the start.
    preemption_count: int
    # Prompt tokens that were looked for in the prefix cache, and those that were found.
    prefix_query_count: int
    prefix_hit_count: int
    # Those that matched, but were computed again for want of a snapshot or a window.
    prefix_recomputed_count: int = 0


class Scheduler:
    """Serves sequences by their rank. Each step from `schedule` must be passed, in order, to `complete` or `fail`."""

    def __init__(
        self,
        *,
        layout: CacheLayout,
        block_count: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        enable_prefix_caching: bool = True,
        long_prefill_token_threshold: int = 0,
        token_gap_seconds: float = 0,
        start_conditions: Iterable[StartCondition] = (),
        lookahead: int = 0,
    ) -> None:
        """`lookahead` is the most draft tokens in a chunk. With any, no step may hold a placeholder."""
        self._lookahead = lookahead
        self.cache = CacheManager(layout, block_count, enable_prefix_caching)
        self._block_size = layout.block_size
        self.token_budget = max_num_batched_tokens
        self._longest_chunk = long_prefill_token_threshold or max_num_batched_tokens
        self.token_gap_seconds = token_gap_seconds
        self.prompt_costs = PromptCosts()
        self._waiting = WaitingQueue()
        self._running = RunningSet()
        # Every running sequence gets at least one token in each step.
        self._capacity = Capacity(
            self._running, min(max_num_seqs, max_num_batched_tokens), self.cache, start_conditions
        )
        # Finished, but a step in flight still uses their blocks.
        self._draining: dict[int, Sequence] = {}
        self._released: list[int] = []
        self._preemption_count = 0
        self._prefix_query_count = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._draining or self._released)

    @property
    def running(self) -> Iterable[Sequence]:
        return self._running

    @property
    def sequence_count(self) -> int:
        return len(self._running) + len(self._waiting)

    def stats(self) -> SchedulerStats:
        """Safe to call from any thread."""
        return SchedulerStats(
            running_count=len(self._running),
            waiting_count=len(self._waiting),
            cache_usage=self.cache.usage,
            preemption_count=self._preemption_count,
            prefix_query_count=self._prefix_query_count,
            prefix_hit_count=self.cache.hit_count,
            prefix_recomputed_count=self.cache.recomputed_count,
        )

    def add_start_condition(self, condition: StartCondition) -> None:
        self._capacity.conditions.append(condition)

    def add(self, sequence: Sequence) -> None:
        self.cache.expect(sequence)
        self._waiting.add(sequence)

    def abort(self, sequence_id: int) -> None:
        """End a sequence with no further update. One that has already ended is left alone."""
        sequence = self._running.by_id.get(sequence_id) or self._waiting.get(sequence_id)
        if sequence is not None:
            self._finish(sequence)

    def schedule(self, paused: Container[int] = ()) -> Step | None:
        """The next step, without the `paused` sequences, or None if nothing can be done before another completes."""
        step = Step()
        victim = self._preempt_for_fairness()
        budget = StepBudget(self.token_budget, self.running, self.prompt_costs, self.token_gap_seconds)
        if self._continue_running(step, budget, paused, victim):
            self._admit_waiting(step, budget)
        step.prompt_load = budget.load()
        if self._lookahead:
            self._reserve_draft_slots(step)
        step.released, self._released = self._released, []
        return step if step.chunks or step.admitted or step.released else None

    def complete(self, step: Step, results: list[ChunkResult]) -> list[SequenceUpdate]:
        """Take in a step's results."""
        updates = []
        for chunk, result in zip(step.chunks, results, strict=True):
            if result.invalid_from is not None and result.error is not None:
                updates += self._end_dependents({chunk.sequence_id: result.invalid_from}, result.error)
            sequence = self._running.by_id.get(chunk.sequence_id)
            if sequence is None:
                self._drain(chunk.sequence_id)
                continue
            sequence.steps_in_flight -= 1
            sequence.prompt_logprobs += result.prompt_logprobs
            is_stale = sequence.stale_steps > 0
            if is_stale:
                sequence.stale_steps -= 1
            elif result.error is not None:
                updates.append(SequenceUpdate(chunk.sequence_id, [], None, "error", result.error, result.is_dead_end))
                self._finish(sequence)
            elif chunk.samples:
                sequence.pooled = result.pooled
                updates.append(self._take_tokens(sequence, chunk, result))
            elif result.prompt_logprobs:
                updates.append(SequenceUpdate(chunk.sequence_id, []))
            if self.cache.frees_early and not sequence.is_finished:
                self._free_passed_blocks(sequence, chunk, is_stale)
        return updates

    def fail(self, step: Step, error: str) -> list[SequenceUpdate]:
        """End a failed step's sequences, and all others that rely on what it should have written."""
        updates = self._end_dependents({chunk.sequence_id: chunk.start for chunk in step.chunks}, error)
        for chunk in step.chunks:
            self._drain(chunk.sequence_id)
        return updates

    def _preempt_for_fairness(self) -> Sequence | None:
        """Preempt sequences in favour of a smaller call. Returns one that must pause until its steps complete."""
        while self._waiting and not self._draining:
            promote_smaller_call(self._waiting, self._running, self._capacity, self.token_budget)
            if self.cache.is_better_hit_coming(self._waiting.first()):
                # It would not take the room yet, and the victim would start again.
                break
            victim = choose_victim(self._waiting, self._running, self._capacity, self.token_budget)
            if victim is None or victim.steps_in_flight:
                return victim
            self._preempt(victim)
        return None

    def _continue_running(
        self, step: Step, budget: StepBudget, paused: Container[int], victim: Sequence | None
    ) -> bool:
        """Schedule the running sequences. Returns whether they all got their blocks, so that new ones may start."""
        is_crowded = False
        for sequence in list(self._running):
            if is_crowded and sequence.sequence_id not in self._running.by_id:
                break
            known_count = len(sequence.token_ids) + sequence.placeholder_count
            if known_count >= sequence.max_length or sequence.sequence_id in paused or sequence is victim:
                budget.spare_tokens += 1
                continue
            count = known_count - sequence.computed_count
            if count > 1 or sequence.inputs.images:
                count = self._size_chunk(sequence, budget) if count > 1 else self._limit_chunk(sequence, 1, budget)
                if not count:
                    budget.spare_tokens += 1
                    continue
            end = sequence.computed_count + count
            if end > sequence.allocated_end and not self.cache.has_room(sequence, end):
                is_crowded = True
                if not self._preempt_for_room(sequence, end):
                    # Those of lower rank pause too, so that their steps complete and they can be preempted.
                    break
            if count > 1:
                budget.spend(sequence.computed_count, count - 1)
            self._add_chunk(step, sequence, count)
        return not is_crowded

    def _size_chunk(self, sequence: Sequence, budget: StepBudget) -> int:
        """For a running sequence that is in its prompt. It leaves half of what it could take to a far shorter one."""
        longest = self._longest_chunk
        if sequence.missing_count > self._block_size and (hit := self.cache.find_cached(sequence)).token_count:
            # Cached blocks can only follow a full one.
            if unfilled_count := sequence.slot_count - sequence.computed_count:
                longest = min(longest, unfilled_count)
            else:
                self.cache.adopt(sequence, hit)
        spare_tokens = budget.allow(sequence.computed_count)
        if sequence.missing_count > spare_tokens > 1 and 2 * self._shortest_prompt() < sequence.missing_count:
            spare_tokens //= 2
        return self._limit_chunk(sequence, min(sequence.missing_count, 1 + spare_tokens, longest), budget)

    def _limit_chunk(self, sequence: Sequence, count: int, budget: StepBudget) -> int:
        """What a chunk takes if `count` tokens fit. That is 0 for one that must wait at an image."""
        if sequence.inputs.images:
            count = min(count, sequence.readable_end - sequence.computed_count)
        wanted = self.cache.limit_chunk(sequence, count)
        return wanted if wanted <= count or budget.take_overrun() else 0

    def _shortest_prompt(self) -> int:
        """The fewest tokens that a prompt lacks, of the running ones and the next to start."""
        counts = [sequence.missing_count for sequence in self.running if not sequence.is_decoding]
        if self._waiting and self._capacity.is_below_limit:
            first = self._waiting.first()
            counts.append(first.missing_count - self.cache.find_cached(first).token_count)
        return min(counts)

    def _admit_waiting(self, step: Step, budget: StepBudget) -> None:
        # These wait for a prefix that a running sequence is computing. They keep their places, and hold up no other.
        passed: list[Sequence] = []
        while self._waiting and budget.spare_tokens > 0 and len(passed) < self._capacity.free_places:
            promote_smaller_call(self._waiting, self._running, self._capacity, budget.spare_tokens)
            sequence = self._waiting.first()
            if not self._capacity.meets_conditions(sequence, budget.spare_tokens):
                break
            if self.cache.is_better_hit_coming(sequence):
                self._waiting.discard(sequence)
                passed.append(sequence)
                continue
            hit = self.cache.find_cached(sequence)
            spare_tokens = budget.allow(hit.token_count)
            if not spare_tokens or not self.cache.can_start(sequence, hit):
                break
            self._waiting.discard(sequence)
            self._running.add(sequence)
            if not sequence.is_admitted:
                sequence.is_admitted = True
                sequence.token_ids = list(sequence.token_ids)
                sequence.scheduled_time = time.monotonic()
                step.admitted.append(sequence.inputs)
                if self.cache.caches_prefixes:
                    self._prefix_query_count += len(sequence.token_ids)
            self.cache.adopt(sequence, hit)
            if count := self._limit_chunk(
                sequence, min(sequence.missing_count, spare_tokens, self._longest_chunk), budget
            ):
                budget.spend(sequence.computed_count, count)
                self._add_chunk(step, sequence, count)
        for sequence in passed:
            self._waiting.add(sequence)

    def _reserve_draft_slots(self, step: Step) -> None:
        """Draft tokens get what is left of the token budget and of the pool."""
        spare_tokens, running = self.token_budget, self._running.by_id
        for chunk in step.chunks:
            spare_tokens -= len(chunk.token_ids)
            if chunk.samples and len(chunk.token_ids) == 1:
                sequence = running[chunk.sequence_id]
                end = min(sequence.computed_count + self._lookahead, sequence.max_length - 1)
                if end > sequence.slot_count:
                    self.cache.allocate_lookahead(sequence, end, len(running))
                    chunk.block_ids, end = sequence.block_ids, min(end, sequence.slot_count)
                chunk.spare_count = end - sequence.computed_count
                chunk.preemption_count, chunk.draft_scope = sequence.preemption_count, sequence.draft_scope
        step.spare_tokens = max(0, spare_tokens)

    def _add_chunk(self, step: Step, sequence: Sequence, count: int) -> None:
        start = sequence.computed_count
        end = start + count
        state = self.cache.allocate(sequence, end) if end > sequence.allocated_end else None
        sequence.computed_count = end
        token_ids = [PLACEHOLDER_TOKEN] if sequence.placeholder_count else sequence.token_ids[start:end]
        samples = end >= len(sequence.token_ids)
        step.chunks.append(Chunk(sequence.sequence_id, start, token_ids, sequence.block_ids, samples, state))
        sequence.placeholder_count += samples
        sequence.steps_in_flight += 1

    def _free_passed_blocks(self, sequence: Sequence, chunk: Chunk, is_stale: bool) -> None:
        """After `chunk` has completed. The steps that are still in flight keep the blocks that they read."""
        if not sequence.steps_in_flight:
            self.cache.free_before(sequence, sequence.computed_count)
        elif not is_stale:
            self.cache.free_before(sequence, min(chunk.start + len(chunk.token_ids), sequence.computed_count))

    def _preempt_for_room(self, sequence: Sequence, end: int) -> bool:
        """Preempt the last in rank until a chunk up to `end` fits. False if `sequence` must wait, or was preempted."""
        while not self.cache.has_room(sequence, end):
            victim = next(reversed(self._running))
            if victim.steps_in_flight or self._draining:
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        self._running.discard(sequence)
        self._waiting.add(sequence)
        sequence.preemption_count += 1
        self._preemption_count += 1

    def _take_tokens(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        if len(result.token_ids) == 1:
            sequence.placeholder_count -= 1
        else:
            # Later steps counted on exactly one token. With none, the last position is sampled again.
            sequence.stale_steps = sequence.steps_in_flight
            sequence.placeholder_count = 0
            sequence.computed_count = chunk.start + len(chunk.token_ids) - (not result.token_ids)
            sequence.computed_count += result.accepted_count

        update = SequenceUpdate(sequence.sequence_id, result.token_ids, result.logprobs)
        update.draft_count, update.accepted_count = result.draft_count, result.accepted_count
        for count, token_id in enumerate(result.token_ids, 1):
            sequence.token_ids.append(token_id)
            is_end_token = token_id in sequence.inputs.end_token_ids
            if is_end_token or len(sequence.token_ids) >= sequence.max_length:
                update.finish_reason = "stop" if is_end_token else "length"
                update.token_ids = result.token_ids[:count]
                update.logprobs = result.logprobs and result.logprobs[:count]
                self._finish(sequence)
                break
        return update

    def _end_dependents(self, invalid_from: dict[int, int], error: str) -> list[SequenceUpdate]:
        """Withdraw each sequence's blocks from that position on, and end whatever relies on them."""
        updates = []
        for sequence in self.cache.invalidate({**self._running.by_id, **self._draining}, invalid_from):
            if not sequence.is_finished:
                updates.append(SequenceUpdate(sequence.sequence_id, [], None, "error", error))
                self._finish(sequence)
        return updates

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        self._running.discard(sequence)
        self._waiting.discard(sequence)
        if sequence.steps_in_flight:
            self._draining[sequence.sequence_id] = sequence
        else:
            self._release(sequence)

    def _drain(self, sequence_id: int) -> None:
        sequence = self._draining[sequence_id]
        sequence.steps_in_flight -= 1
        if not sequence.steps_in_flight:
            self._release(self._draining.pop(sequence_id))

    def _release(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        sequence.drop_tokens()
        if sequence.is_admitted:
            self._released.append(sequence.sequence_id)
