"""One device's model, cache and runner."""

from __future__ import annotations

from octavo.config.cache_size import count_blocks, size_cache, wanted_model_length
from octavo.config.machine import available_memory, release_free_memory
from octavo.engine.step import ChunkResult, Step
from octavo.executor.forward import prepare_pass
from octavo.executor.memory import CardBudget
from octavo.executor.plan import ModelPlan
from octavo.executor.rehearsal import decoding_step, largest_step
from octavo.executor.runner import Runner
from octavo.models.builder import LayerBuilder
from octavo.ops.interface import Batch, StepLimits
from octavo.ops.selection import open_ops


class Worker:
    """Loads the weights, and finds how many blocks would fit beside them. `allocate` then makes the cache."""

    def __init__(self, plan: ModelPlan) -> None:
        self._plan = plan
        self.ops = open_ops(plan.choice, plan.arguments.num_threads, eager=plan.is_eager)
        self.block_bytes = sum(self.ops.cache_block_bytes(layer, plan.cache) for layer in plan.spec.attention)
        self._length = wanted_model_length(plan.arguments, plan.spec.context_length)
        self._limits = StepLimits(plan.arguments.max_num_seqs, -(-self._length // plan.cache.block_size))
        with self.ops.activate():
            self.block_count, self.max_model_len = self._load()

    def allocate(self, block_count: int) -> None:
        with self.ops.activate():
            for layer in self._attention_layers:
                layer.allocate(block_count)
        for size in self.ops.warm_up_sizes(self._limits):
            self.run(decoding_step(size, self._plan.cache.block_size))

    def prepare(self, step: Step) -> Batch:
        return self._runner.prepare(step)

    def run(self, step: Step, batch: Batch | None = None) -> list[ChunkResult]:
        with self.ops.activate():
            return self._runner.run(step, batch or self.prepare(step))

    def _load(self) -> tuple[int, int]:
        plan, ops = self._plan, self.ops
        sizes = (plan.arguments, plan.spec.context_length, self.block_bytes)
        checkpoint = plan.model.open_checkpoint()
        weight_bytes = plan.weight_bytes(checkpoint.stored_bytes)
        builder = LayerBuilder(checkpoint, plan.conversion, ops, plan.cache)
        if ops.card_memory() is None:
            capacity = size_cache(*sizes, available_memory() - weight_bytes)
            self._build(builder)
            return capacity
        budget = CardBudget(ops, plan.arguments.gpu_memory_utilization)
        count_blocks(*sizes, budget.estimate_spare(weight_bytes), is_on_card=True)
        self._build(builder)
        return size_cache(*sizes, budget.measure_spare(self._rehearse), is_on_card=True)

    def _build(self, builder: LayerBuilder) -> None:
        plan = self._plan
        self.model = plan.spec.build(builder)
        builder.checkpoint.finish()
        release_free_memory()
        self._attention_layers = builder.attention_layers
        self._forward = prepare_pass(self.model, self.ops, plan.arguments, self._limits)
        self._runner = Runner(self.model, self._forward, self.ops, plan.spec.vocabulary_size, plan.cache.block_size)

    def _rehearse(self) -> None:
        plan = self._plan
        for layer in self._attention_layers:
            layer.allocate(1)
        self._forward.rehearse(self._length)
        # Two tokens at least, so that no graph is recorded over this cache.
        token_count = max(plan.max_num_batched_tokens, 2)
        sequence_count = min(plan.arguments.max_num_seqs, token_count - 1)
        self.run(largest_step(sequence_count, token_count, self._length, plan.cache.block_size))
