"""Runs sequences through a scheduler, and checks their answers."""

from collections import defaultdict

from octavo.config.cache_layout import CacheLayout
from octavo.sampling_params import SamplingParams
from octavo.scheduler.core import EngineCore
from octavo.scheduler.replicas import Replicas
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NewSequence
from tests.scheduler.fake_executor import FULL_ATTENTION, FakeExecutor, HashModel


class Rig:
    """A scheduler and its loop over the fake executor, with what each sequence has been given."""

    def __init__(
        self,
        blocks=64,
        block_size=4,
        seqs=8,
        budget=64,
        depth=2,
        caching=True,
        vocabulary=50,
        chunk=0,
        runs_ahead=True,
        gap=0,
        start_conditions=(),
        groups=FULL_ATTENTION,
        lookahead=0,
        sure_chunk=0,
        **pools,
    ):
        layout = CacheLayout(block_size, sure_chunk or budget, groups, **pools)
        self.scheduler = Scheduler(
            layout=layout,
            block_count=blocks,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            enable_prefix_caching=caching,
            long_prefill_token_threshold=chunk,
            token_gap_seconds=gap,
            start_conditions=start_conditions,
            lookahead=lookahead,
        )
        self.pool = self.scheduler.cache.pools[0]
        self.executor = FakeExecutor(HashModel(range(vocabulary), groups), blocks, layout, depth, runs_ahead)
        # Only a test moves this clock.
        self.time = 0.0
        self.core = Replicas([EngineCore(self.scheduler, self.executor, lambda: self.time)])
        self.sequences = []
        self.tokens = defaultdict(list)
        self.endings = {}

    def add(
        self, prompt, max_tokens, end_tokens=(), seed=0, priority=0, call=None, salt=b"", images=(), hints=(), **params
    ):
        call = 100 + len(self.sequences) if call is None else call
        new_sequence = NewSequence(
            len(self.sequences), list(prompt), SamplingParams(**params), seed, frozenset(end_tokens), images=images
        )
        self.sequences.append(Sequence(new_sequence, len(prompt) + max_tokens, salt, priority, call, call))
        self.sequences[-1].branch_points = hints
        self.scheduler.add(self.sequences[-1])
        return self.sequences[-1]

    def abort(self, sequence_id):
        self.scheduler.abort(sequence_id)
        self.endings.setdefault(sequence_id, "abort")

    def step(self):
        for update in self.core.step():
            assert update.sequence_id not in self.endings
            self.tokens[update.sequence_id] += update.token_ids
            if update.finish_reason:
                self.endings[update.sequence_id] = update.finish_reason

    def fail_next_step(self):
        def fail(step):
            self.executor.before_step = lambda step: None
            raise RuntimeError("out of memory")

        self.executor.before_step = fail

    def finish(self):
        """Run to the end, and check everything that must hold then."""
        for _ in range(5000):
            if not self.core.has_work:
                break
            self.step()
        assert not self.core.has_work
        for sequence in self.sequences:
            expected = self.executor.model.generate(sequence.inputs, sequence.max_length)
            tokens, ending = self.tokens[sequence.sequence_id], self.endings[sequence.sequence_id]
            if ending in ("abort", "error"):
                assert tokens == expected[: len(tokens)]
            else:
                assert tokens == expected
                assert (ending == "stop") == (tokens[-1] in sequence.inputs.end_token_ids)
        assert not self.executor.admissions
        assert self.scheduler.stats().cache_usage == 0
