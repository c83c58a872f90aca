"""One device's part of the model, with its cache and its runner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.config.cache_size import count_blocks, size_cache
from octavo.config.machine import available_memory, release_free_memory
from octavo.engine.step import Step
from octavo.executor.director import Director
from octavo.executor.forward import ForwardPass, prepare_pass
from octavo.executor.memory import CardBudget
from octavo.executor.plan import ModelPlan
from octavo.executor.pooling import PoolingDirector, PoolingRunner
from octavo.executor.profile import OpProfile
from octavo.executor.rehearsal import decoding_step, largest_step
from octavo.executor.runner import Runner
from octavo.executor.work import Outcome, Work
from octavo.models.builder import LayerBuilder
from octavo.models.interface import TextEncoder
from octavo.models.pooling.pooler import Pooler
from octavo.ops.collectives import TensorGroup
from octavo.ops.interface import Batch
from octavo.ops.notes import Note
from octavo.ops.selection import open_ops

if TYPE_CHECKING:
    from octavo.executor.distributed.groups import StageLink


@dataclass(frozen=True)
class WorkerReport:
    block_count: int
    max_model_len: int
    block_bytes: int
    max_num_batched_tokens: int
    description: str
    is_on_card: bool
    notes: tuple[Note, ...]


class Worker:
    """Loads the weights, and finds how many blocks would fit beside them. `allocate` then makes the cache."""

    def __init__(
        self, plan: ModelPlan, group: TensorGroup | None = None, link: StageLink | None = None, sharers: int = 1
    ) -> None:
        """`sharers` counts the ranks on this machine, this one included."""
        self._plan = plan
        self.ops = ops = open_ops(plan.choice, plan.arguments.num_threads, eager=plan.is_eager)
        self._profile = OpProfile(ops) if plan.arguments.profile_ops else None
        block_bytes = sum(ops.cache_block_bytes(layer, plan.cache) for layer in plan.attention)
        with ops.activate():
            block_count, max_model_len = self._load(block_bytes, group, link, sharers)
        self.report = WorkerReport(
            block_count,
            max_model_len,
            block_bytes,
            plan.max_num_batched_tokens,
            ops.description,
            bool(plan.choice.cards),
            plan.choice.notes,
        )

    def allocate(self, block_count: int) -> None:
        if self._plan.is_encoder:
            return
        with self.ops.activate():
            for layer in self._attention_layers:
                layer.allocate(block_count)
        for size in self.ops.warm_up_sizes(self._plan.limits):
            self._run_made_up(decoding_step(size, self._plan.cache.block_size))

    def run(self, work: Work) -> Outcome:
        if self._profile is not None:
            self._profile.step_starts(work)
        with self.ops.activate():
            if self._adapters is not None:
                self._adapters.select(work.loaded_adapters, work.adapter_slots, work.batch)
            return self._runner.run(work)

    def _load(
        self, block_bytes: int, group: TensorGroup | None, link: StageLink | None, sharers: int
    ) -> tuple[int, int]:
        plan, ops = self._plan, self.ops
        sizes = (plan.arguments, plan.context_length, block_bytes)
        checkpoint = plan.model.open_checkpoint()
        weight_bytes = plan.weight_bytes(checkpoint.stored_bytes)
        builder = LayerBuilder(checkpoint, plan.conversion, ops, plan.cache, plan.place, group)
        self._adapters = (
            builder.enable_adapters(plan.arguments.max_loras, plan.arguments.max_lora_rank)
            if plan.arguments.enable_lora
            else None
        )
        if ops.card_memory() is None:
            capacity = size_cache(*sizes, available_memory() // sharers - weight_bytes)
            self._build(builder, link)
            return capacity
        budget = CardBudget(ops, plan.arguments.gpu_memory_utilization)
        count_blocks(*sizes, budget.estimate_spare(weight_bytes), is_on_card=True)
        self._build(builder, link)
        return size_cache(*sizes, budget.measure_spare(self._rehearse), is_on_card=True)

    def _build(self, builder: LayerBuilder, link: StageLink | None) -> None:
        plan, ops = self._plan, self.ops
        self.model = model = plan.spec.build(builder)
        pooler = None if plan.pooler is None else Pooler(builder, plan.pooler)
        builder.checkpoint.finish()
        release_free_memory()
        self._attention_layers = builder.attention_layers
        self._forward: ForwardPass | None = None
        self._runner: Runner | PoolingRunner
        own_pooler = pooler if plan.place.is_last_stage and plan.place.tensor_rank == 0 else None
        if isinstance(model, TextEncoder):
            encode = ops.program(lambda types, *batch: model.encode(Batch(*batch), types), 1 + len(Batch._fields))
            self._runner = PoolingRunner(lambda work, _: encode(work.token_types, *work.batch), own_pooler)
            return
        self._forward = forward = prepare_pass(model, ops, plan, link)
        if pooler is None:
            self._runner = Runner(model, forward, ops, plan.place)
        else:
            self._runner = PoolingRunner(
                lambda work, outcome: forward.run(work.batch, work.chunks, outcome.failures), own_pooler
            )

    def _rehearse(self) -> None:
        plan = self._plan
        for layer in self._attention_layers:
            layer.allocate(1)
        if self._forward is not None:
            self._forward.rehearse(plan.wanted_length)
        # Two tokens at least, so that no graph is recorded over this cache.
        token_count = max(plan.max_num_batched_tokens, 2)
        sequence_count = min(plan.arguments.max_num_seqs, token_count - 1)
        self._run_made_up(largest_step(sequence_count, token_count, plan.wanted_length, plan.cache.block_size))

    def _run_made_up(self, step: Step) -> None:
        """Every rank makes up the same steps, so their collectives match."""
        plan = self._plan
        director: Director | PoolingDirector = (
            PoolingDirector(plan)
            if plan.pooler
            else Director(plan.spec.vocabulary_size, plan.cache.block_size, self.ops)
        )
        self.run(director.order(step, director.pack(step)).work)
