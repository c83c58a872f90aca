"""One device's part of the model, with its cache and its runner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.common.logs import logger
from octavo.config.cache_layout import CacheCost
from octavo.config.cache_size import size_cache
from octavo.config.machine import release_free_memory
from octavo.executor.loading.memory import GpuBudget, HostBudget
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.loading.profile_run import decoding_step, largest_step
from octavo.executor.loading.weight_stamps import stamp_weights
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.profile import OpProfile
from octavo.executor.runners import build_runner
from octavo.executor.stage_link import StageLink
from octavo.models.builder import LayerBuilder
from octavo.ops.collectives import TensorGroup
from octavo.ops.selection import open_ops
from octavo.scheduler.step import Step


@dataclass(frozen=True)
class WorkerReport:
    block_count: int
    max_model_len: int
    cost: CacheCost
    max_num_batched_tokens: int
    description: str
    is_on_gpu: bool

    @property
    def block_bytes(self) -> int:
        """Of `block_size` tokens in every layer."""
        pools = zip(self.cost.block_bytes, self.cost.layout.pool_groups, strict=True)
        return sum(size * len(groups) for size, groups in pools)


class Worker:
    """Loads the weights. `measure` finds how many blocks would fit beside them, and `allocate` makes the cache."""

    def __init__(
        self,
        plan: ModelPlan,
        group: TensorGroup | None = None,
        link: StageLink | None = None,
        host: HostBudget | None = None,
        draft: ModelPlan | None = None,
    ) -> None:
        """`host` is this rank's budget, where several load at once. Memory is left for the weights of `draft`."""
        self.plan = plan
        self._step_count = 0
        # The worker of a draft model, which runs within this one's steps.
        self.draft: Worker | None = None
        self.ops = ops = open_ops(plan.choice, plan.arguments.num_threads, eager=plan.is_eager)
        self._profile = OpProfile(ops) if plan.arguments.profile_ops else None
        self._cost = plan.measure_cache(ops.cache_block_bytes)
        weight_bytes = plan.measure_weights() + (draft.measure_weights() if draft else 0)
        with ops.activate():
            gpu = ops.gpu_memory()
            self._budget = (
                GpuBudget(*gpu, plan.arguments.gpu_memory_utilization) if gpu else host or HostBudget.measure()
            )
            self._estimate = self._budget.estimate(plan, weight_bytes, self._cost)
            for warning in self._estimate.warnings:
                logger.warning("%s", warning)
            self._load(group, link)

    def measure(self) -> WorkerReport:
        """Unlike the loading, this waits for the other ranks."""
        plan, budget, cost = self.plan, self._budget, self._cost
        with self.ops.activate():
            if isinstance(budget, GpuBudget):
                self.spare = budget.measure_spare(self.ops, self._profile_run)
            else:
                self.spare = budget.measure_spare(self._estimate)
            description = self.ops.description
        block_count, max_model_len = size_cache(
            plan.arguments, plan.context_length, cost, self.spare, is_on_gpu=isinstance(budget, GpuBudget)
        )
        self.report = WorkerReport(
            block_count, max_model_len, cost, plan.max_num_batched_tokens, description, bool(plan.choice.gpus)
        )
        return self.report

    def allocate(self, block_count: int) -> None:
        if not self.plan.spec.layer_caches:
            return
        layout = self.plan.cache_layout
        with self.ops.activate():
            self._allocate_pools(layout.size_pools(block_count), layout.count_slots(block_count))
        for size in self.ops.warm_up_sizes(self.plan.limits):
            # The first records a graph, and the second checks its replay on other inputs.
            for position in range(min(2, self.plan.wanted_length)):
                self._run_dummy(decoding_step(size, position, layout))

    @property
    def progress(self) -> int:
        return self._step_count + self.ops.progress + (self.draft.progress if self.draft else 0)

    def release_scratch(self) -> None:
        self.ops.release_scratch()
        if self.draft is not None:
            self.draft.release_scratch()

    def run(self, model_input: ModelInput) -> ModelOutput:
        self._step_count += 1
        if self._profile is not None:
            self._profile.step_starts(model_input)
        with self.ops.activate():
            if self._adapters is not None:
                self._adapters.select(model_input.loaded_adapters, model_input.adapter_slots, model_input.batch)
            return self._runnable.runner.run(model_input)

    def _load(self, group: TensorGroup | None, link: StageLink | None) -> None:
        plan = self.plan
        checkpoint = plan.model.open_checkpoint()
        # Taken first, so that a write during the loading shows as a change.
        self.weight_stamps = stamp_weights(plan.model, checkpoint) if plan.saves_prefixes else []
        builder = LayerBuilder(
            checkpoint,
            plan.conversion,
            self.ops,
            plan.cache,
            plan.parallel_rank,
            group,
            plan.group_of_layer,
            plan.max_drafts,
        )
        self._adapters = (
            builder.enable_adapters(plan.arguments.max_loras, plan.arguments.max_lora_rank)
            if plan.arguments.enable_lora
            else None
        )
        self._runnable = build_runner(plan, builder, link)
        self.model, self.draft_head = self._runnable.model, self._runnable.draft_head
        self.attention_layers, self.state_layers = builder.attention_layers, builder.state_layers
        builder.checkpoint.finish()
        release_free_memory()

    def _allocate_pools(self, block_counts: Sequence[int], slot_count: int) -> None:
        for state_layer in self.state_layers:
            state_layer.allocate(slot_count)
        if self.draft_head is not None:
            self.draft_head.allocate(block_counts[0])
        layers = self.attention_layers
        for layer, owner, pool in zip(layers, self.plan.cache_owners, self.plan.pool_of_layer, strict=True):
            if layer is layers[owner]:
                layer.allocate(block_counts[pool])
            else:
                layer.share_memory(layers[owner])

    def _profile_run(self) -> None:
        plan = self.plan
        self._allocate_pools([1] * len(plan.cache_layout.pool_groups), 1)
        self._runnable.profile_run(plan.wanted_length)
        # Two tokens at least, so that no graph is recorded over this cache.
        token_count = max(plan.max_num_batched_tokens + plan.whole_image_tokens, 2)
        sequence_count = min(plan.arguments.max_num_seqs, token_count - 1)
        self._run_dummy(largest_step(sequence_count, token_count, plan.wanted_length, plan.cache_layout))

    def _run_dummy(self, step: Step) -> None:
        """Every rank runs the same dummy steps, so their collectives match."""
        processor = self._runnable.make_processor()
        self.run(processor.prepare_inputs(step, processor.pack(step)).model_input)
