"""From a plan to a running executor."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from octavo.config import generation
from octavo.config.cache_size import GIB
from octavo.config.settings import EngineConfig
from octavo.engine.step import Executor
from octavo.executor.director import Director
from octavo.executor.in_process import InProcessExecutor, OverlappingExecutor
from octavo.executor.plan import ModelPlan
from octavo.executor.worker import Worker, WorkerReport
from octavo.logs import logger
from octavo.ops.notes import Note


def start_executors(plan: ModelPlan) -> tuple[EngineConfig, Sequence[Executor]]:
    """One for each replica."""
    arguments, source, vocabulary_size = plan.arguments, plan.source, plan.spec.vocabulary_size
    end_token_ids = generation.end_token_ids(source, vocabulary_size)
    default_sampling = generation.default_sampling(source)
    logger.info("model %s (%s, %s)", source.name, source.config["model_type"], plan.conversion.description)
    report, executors = _start_ranks(plan) if arguments.uses_ranks else _start_here(plan)
    logger.info("back end %s", report.description)
    size = f"{report.block_count * report.block_bytes / GIB:.2f} GiB"
    logger.info(
        "KV cache of %s tokens (%s); sequences of up to %s",
        f"{report.block_count * arguments.block_size:,}",
        size if report.is_on_card else f"up to {size}, taken as used",
        f"{report.max_model_len:,}",
    )
    config = EngineConfig(
        arguments=arguments,
        source=source,
        vocabulary_size=vocabulary_size,
        max_model_len=report.max_model_len,
        block_size=arguments.block_size,
        block_count=report.block_count,
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=report.max_num_batched_tokens,
        end_token_ids=end_token_ids,
        default_sampling=default_sampling,
    )
    return config, executors


def _start_here(plan: ModelPlan) -> tuple[WorkerReport, Sequence[Executor]]:
    _log(plan.choice.notes)
    worker = Worker(plan)
    worker.allocate(worker.report.block_count)
    director = Director(plan.spec.vocabulary_size, plan.cache.block_size, worker.ops)
    return worker.report, [(OverlappingExecutor if plan.choice.cards else InProcessExecutor)(worker, director)]


def _start_ranks(plan: ModelPlan) -> tuple[WorkerReport, Sequence[Executor]]:
    from octavo.executor.distributed.executor import start_ranks

    arguments = plan.arguments
    sizes = (arguments.data_parallel_size, arguments.pipeline_parallel_size, arguments.tensor_parallel_size)
    logger.info("starting ranks: %d (data) x %d (pipeline) x %d (tensor)", *sizes)
    report, executors = start_ranks(plan)
    _log(report.notes)
    return report, executors


def _log(notes: Sequence[Note]) -> None:
    for note in notes:
        logger.log(logging.WARNING if note.is_warning else logging.INFO, "%s", note.text)
