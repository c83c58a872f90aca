"""Checks a draft model against its target, and fits both caches into the memory of one."""

from __future__ import annotations

from dataclasses import replace

from tokenizers import Tokenizer

from octavo.common.logs import logger
from octavo.config.cache_layout import CacheCost
from octavo.config.cache_size import GIB, count_blocks
from octavo.config.settings import EmbeddedTokenizer, ModelSource
from octavo.config.speculation import Speculation
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.loading.plan import ModelPlan, plan_model
from octavo.executor.speculation.draft_model import DraftModel
from octavo.executor.worker import Worker, WorkerReport

# A fine-tune may rename a few spare tokens.
_LEAST_SHARED = 0.95
_GRAPH_BYTES = GIB // 2


def plan_draft(target: ModelPlan, speculation: Speculation) -> ModelPlan | None:
    """None if the method needs no draft model. It reads no weights."""
    if "generate" not in target.tasks:
        raise ConfigurationError(f"{target.source.name} generates no text to speculate on. Drop speculative_config.")
    if speculation.model is None:
        return None
    # The device and the step's sizes carry over. What describes the large model does not.
    arguments = replace(
        target.arguments,
        model=speculation.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        tokenizer=None,
        tokenizer_revision=None,
        hf_overrides=None,
        load_format="auto",
        model_impl="auto",
        max_model_len=None,
        gpu_memory_utilization=None,
        speculation=False,
        speculative_config=None,
        enable_lora=False,
        language_model_only=True,
        profile_ops=False,
        prefix_cache_dir=None,
        prefix_cache_dir_gb=None,
    )
    try:
        plan = plan_model(arguments)
    except (CheckpointError, ConfigurationError) as error:
        raise type(error)(f"The draft model cannot be used. {error}") from error
    if "generate" not in plan.tasks:
        raise ConfigurationError(f"The draft model {plan.source.name} generates no text. Name one that does.")
    if not _shard_tokens(plan, target):
        raise ConfigurationError(
            f"The draft model {plan.source.name} has other tokens than {target.source.name}, so its drafts would "
            'be wrong. Name a smaller model of the same family, or use "method": "ngram".'
        )
    length = min(target.wanted_length, plan.spec.context_length)
    # The true count of blocks is decided once both models are loaded.
    block_count = -(-length // arguments.block_size)
    arguments = replace(arguments, max_model_len=length, num_gpu_blocks_override=block_count)
    return replace(plan, arguments=arguments, is_draft=True)


def load_draft(plan: ModelPlan, target_plan: ModelPlan, target: Worker) -> tuple[DraftModel, WorkerReport]:
    """`target` has no cache yet. The report is its own, for a cache in which each block holds both models' keys."""
    report = target.report
    if before := target.ops.gpu_memory():
        share = 0.99 * before[0] / before[1]
        plan = replace(plan, arguments=replace(plan.arguments, gpu_memory_utilization=share))
    worker = target.draft = Worker(plan)
    worker.measure()
    if before and (after := target.ops.gpu_memory()):
        spare = report.cost.measure(report.block_count) - (before[0] - after[0]) - _GRAPH_BYTES
    else:
        spare = target.spare
    arguments, cost = target_plan.arguments, add_draft(report.cost, worker.report.cost)
    fitting = count_blocks(arguments, target_plan.spec.context_length, cost, spare, is_on_gpu=report.is_on_gpu)
    block_count = min(fitting, report.block_count)
    length = min(report.max_model_len, block_count * arguments.block_size)
    if length < report.max_model_len:
        logger.warning("with the draft model's share of the KV cache, sequences are limited to %d tokens", length)
    worker.allocate(block_count)
    report = replace(report, block_count=block_count, cost=cost, max_model_len=length)
    return DraftModel(worker, plan, target_plan.spec.vocabulary_size), report


def add_draft(target: CacheCost, draft: CacheCost) -> CacheCost:
    """Both models have one cache group. The draft model's states do not grow with the cache."""
    block_bytes = (target.block_bytes[0] + draft.block_bytes[0],)
    return replace(target, block_bytes=block_bytes, draft_state_bytes=draft.measure_pools(1)[-1])


def _shard_tokens(draft: ModelPlan, target: ModelPlan) -> bool:
    ours, theirs = _vocabulary(draft.source), _vocabulary(target.source)
    if ours is None or theirs is None:
        return draft.spec.vocabulary_size == target.spec.vocabulary_size
    return len(ours.items() & theirs.items()) >= _LEAST_SHARED * min(len(ours), len(theirs))


def _vocabulary(source: ModelSource) -> dict[str, int] | None:
    if isinstance(source.tokenizer, EmbeddedTokenizer):
        return dict(source.tokenizer.backend.get_vocab())
    try:
        return dict(Tokenizer.from_file(str(source.tokenizer / "tokenizer.json")).get_vocab())
    except Exception:  # The library raises no narrower type, and a draft needs no tokenizer of its own.
        return None
