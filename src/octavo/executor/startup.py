"""From a plan to a running executor."""

from __future__ import annotations

import logging

from octavo.config import generation
from octavo.config.cache_size import GIB
from octavo.config.settings import EngineConfig
from octavo.engine.step import Executor
from octavo.executor.in_process import InProcessExecutor, OverlappingExecutor
from octavo.executor.plan import ModelPlan
from octavo.executor.worker import Worker
from octavo.logs import logger


def start_executor(plan: ModelPlan) -> tuple[EngineConfig, Executor]:
    arguments, source, vocabulary_size = plan.arguments, plan.source, plan.spec.vocabulary_size
    end_token_ids = generation.end_token_ids(source, vocabulary_size)
    default_sampling = generation.default_sampling(source)
    logger.info("model %s (%s, %s)", source.name, source.config["model_type"], plan.conversion.description)
    for note in plan.choice.notes:
        logger.log(logging.WARNING if note.is_warning else logging.INFO, "%s", note.text)

    worker = Worker(plan)
    worker.allocate(worker.block_count)
    logger.info("back end %s", worker.ops.description)
    logger.info(
        "KV cache of %s tokens (%s); sequences of up to %s",
        f"{worker.block_count * arguments.block_size:,}",
        ("{:.2f} GiB" if plan.choice.cards else "up to {:.2f} GiB, taken as used").format(
            worker.block_count * worker.block_bytes / GIB
        ),
        f"{worker.max_model_len:,}",
    )
    config = EngineConfig(
        arguments=arguments,
        source=source,
        vocabulary_size=vocabulary_size,
        max_model_len=worker.max_model_len,
        block_size=arguments.block_size,
        block_count=worker.block_count,
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=plan.max_num_batched_tokens,
        end_token_ids=end_token_ids,
        default_sampling=default_sampling,
    )
    return config, OverlappingExecutor(worker) if plan.choice.cards else InProcessExecutor(worker)
