"""From a plan to a running executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from octavo.checkpoints.processor_files import PROJECTOR_KEY
from octavo.common.logs import logger
from octavo.config import generation
from octavo.config.arguments import DEFAULT_PREFIX_CACHE_GB
from octavo.config.cache_size import GIB, describe_pools
from octavo.config.pooling import TextSettings
from octavo.config.settings import EngineConfig
from octavo.executor.cache_identity import identify_cache
from octavo.executor.cache_memory import HostCacheMemory
from octavo.executor.in_process import InProcessExecutor, OverlappingExecutor
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.processors import make_processor
from octavo.executor.speculation.fitting import fit_speculation
from octavo.executor.speculation.head_proposer import HeadProposer
from octavo.executor.speculation.loading import load_draft, plan_draft
from octavo.executor.speculation.proposer import Proposer
from octavo.executor.worker import Worker, WorkerReport
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.notes import log_notes
from octavo.scheduler.disk.entry_files import EntryFiles
from octavo.scheduler.disk.folder import CacheFolder, open_folder
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.step import Executor


def start_executors(
    plan: ModelPlan, before_kernels: Callable[[], None] | None = None
) -> tuple[EngineConfig, Sequence[Executor]]:
    """One for each replica. One that runs a step on the caller's thread calls `before_kernels` in it."""
    plan = fit_speculation(plan)
    arguments, source, vocabulary_size = plan.arguments, plan.source, plan.spec.vocabulary_size
    end_token_ids = generation.end_token_ids(source, vocabulary_size)
    suppressed_token_ids = generation.suppressed_token_ids(source, vocabulary_size)
    default_sampling = generation.default_sampling(source)
    logger.info("model %s (%s, %s)", source.name, source.config["model_type"], plan.conversion.description)
    if isinstance(plan.spec, VisionModelSpec) and PROJECTOR_KEY in source.config:
        logger.info("vision tower from %s", source.config[PROJECTOR_KEY]["file"])
    if plan.model.adapter is not None:
        logger.info("merging the adapter in %s into the weights", plan.model.adapter.folder)
    speculation = plan.speculation
    draft_plan = None if speculation is None else plan_draft(plan, speculation)
    report, executors = _start_ranks(plan) if arguments.uses_ranks else _start_here(plan, draft_plan, before_kernels)
    if speculation is not None:
        origin = "the draft head" if speculation.method == "mtp" else speculation.model or "n-grams"
        logger.info("speculating up to %d tokens with %s", speculation.num_speculative_tokens, origin)
    logger.info("back end %s", report.description)
    size = f"{report.cost.measure(report.block_count) / GIB:.2f} GiB"
    size = size if report.is_on_gpu else f"up to {size}, taken as used"
    cache = f"KV cache of {report.block_count * arguments.block_size:,} tokens ({size})"
    logger.info("%s; sequences of up to %s", "no KV cache" if plan.is_encoder else cache, f"{report.max_model_len:,}")
    for name, text in describe_pools(report.cost, report.block_count).items():
        logger.info("%s within that cache: %s", name, text)
    config = EngineConfig(
        arguments=arguments,
        source=source,
        vocabulary_size=vocabulary_size,
        max_model_len=report.max_model_len,
        cache_layout=report.cost.layout,
        block_count=report.block_count,
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=report.max_num_batched_tokens,
        end_token_ids=end_token_ids,
        default_sampling=default_sampling,
        suppressed_token_ids=suppressed_token_ids,
        tasks=plan.tasks,
        is_encoder=plan.is_encoder,
        texts=plan.pooler.texts if plan.pooler else TextSettings(),
        speculation=speculation,
        weights=plan.summarize_weights(),
    )
    return config, executors


def _start_here(
    plan: ModelPlan, draft_plan: ModelPlan | None, before_kernels: Callable[[], None] | None
) -> tuple[WorkerReport, Sequence[Executor]]:
    log_notes(plan.choice.notes)
    folder = _open_cache_folder(plan)
    worker = Worker(plan, draft=draft_plan)
    worker.measure()
    draft: Proposer | None = None
    if draft_plan is not None:
        draft, worker.report = load_draft(draft_plan, plan, worker)
    worker.allocate(worker.report.block_count)
    if worker.draft_head is not None:
        logger.info("drafting with the model's own head (MTP)")
        draft = HeadProposer(worker.draft_head, plan.arguments.block_size, worker.report.block_count)
    processor = make_processor(plan, worker.ops, draft)
    if not plan.choice.gpus:
        storage = None if folder is None else _open_storage(worker, draft, folder)
        return worker.report, [
            InProcessExecutor(worker, processor, before_kernels, drafts_with_kernels=draft is not None, storage=storage)
        ]
    # With draft tokens, a step's length is known only once the step before has completed.
    return worker.report, [OverlappingExecutor(worker, processor, runs_ahead=plan.speculation is None)]


def _open_cache_folder(plan: ModelPlan) -> CacheFolder | None:
    arguments = plan.arguments
    if arguments.prefix_cache_dir is None or not plan.saves_prefixes:
        return None
    size = arguments.prefix_cache_dir_gb or DEFAULT_PREFIX_CACHE_GB
    if folder := open_folder(arguments.prefix_cache_dir, int(size * GIB)):
        logger.info("saving prefixes in %s, up to %g GiB", folder.path, size)
    return folder


def _open_storage(worker: Worker, draft: Proposer | None, folder: CacheFolder) -> Storage:
    # A draft model needs no word of a restored block, since it knows its own blocks by their tokens.
    memory = HostCacheMemory(worker, draft.cache.forget_block if isinstance(draft, HeadProposer) else None)
    identity = identify_cache(worker.plan, worker.weight_stamps, memory.piece_sizes, folder)
    return Storage(EntryFiles(folder, identity), memory)


def _start_ranks(plan: ModelPlan) -> tuple[WorkerReport, Sequence[Executor]]:
    from octavo.executor.distributed.executor import start_ranks

    arguments = plan.arguments
    sizes = (arguments.data_parallel_size, arguments.pipeline_parallel_size, arguments.tensor_parallel_size)
    logger.info("starting ranks: %d (data) x %d (pipeline) x %d (tensor)", *sizes)
    return start_ranks(plan)
