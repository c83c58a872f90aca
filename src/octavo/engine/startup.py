"""Wires the parts together."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from octavo.common.collector import pausing_collection
from octavo.config.arguments import EngineArgs
from octavo.config.machine import count_processors, usable_cores
from octavo.config.shortages import explaining_shortages
from octavo.engine.input_processor import InputProcessor
from octavo.engine.lora_store import AdapterStore
from octavo.engine.overlap import Overlap
from octavo.engine.sync_engine import SyncEngine
from octavo.errors import ConfigurationError
from octavo.lora.request import LoRARequest
from octavo.multimodal.startup import start_images
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer


@explaining_shortages()
def start_engine(
    arguments: EngineArgs, chat_template: str | None = None, lora_modules: Iterable[LoRARequest] = ()
) -> tuple[InputProcessor, SyncEngine]:
    """Load a model. Whatever can be refused is refused before its weights are read."""
    with pausing_collection():
        # Imported here because they load torch.
        from octavo.executor.in_process import InProcessExecutor
        from octavo.executor.loading.plan import plan_model
        from octavo.executor.startup import start_executors
        from octavo.models.adaptable import AdaptableModel
        from octavo.models.vision.model import VisionModelSpec

        plan = plan_model(arguments)
    tokenizer = Tokenizer.load(plan.source.tokenizer, arguments.trust_remote_code)
    template = ChatTemplate.load(tokenizer, chat_template, arguments.max_template_seconds)
    images = start_images(
        arguments,
        plan.source,
        tokenizer,
        has_tower=isinstance(plan.spec, VisionModelSpec),
        is_optional=isinstance(plan.spec, VisionModelSpec) and plan.spec.is_tower_optional,
        obstacle=plan.tower_obstacle,
    )
    adapters = AdapterStore()
    if arguments.enable_lora:
        if "generate" not in plan.tasks:
            raise ConfigurationError("Adapters are for models that generate text. Drop --enable-lora.")
        adapters = AdapterStore(
            arguments, AdaptableModel(plan.spec, arguments.max_lora_rank), plan.model.open_checkpoint
        )
    for request in lora_modules:
        adapters.load(request)
    # An overlap gains nothing unless a processor is left beside the kernels' threads. Otherwise it only adds switches.
    threads = arguments.num_threads * arguments.rank_count if arguments.num_threads else usable_cores()
    overlap = Overlap() if plan.choice.backend == "cpu" and threads < count_processors() else None
    config, executors = start_executors(plan, None if overlap is None else overlap.start)
    # A fine-tune often ends its turns with a token that only its tokenizer names.
    eos_token_id = tokenizer.eos_token_id
    if eos_token_id is not None and eos_token_id < config.vocabulary_size:
        config = dataclasses.replace(config, end_token_ids=config.end_token_ids | {eos_token_id})
    storage = executors[0].storage if isinstance(executors[0], InProcessExecutor) else None
    engine = SyncEngine(config, executors, tokenizer, overlap, storage)
    engine.on_close.callback(adapters.clear)
    return InputProcessor(config, tokenizer, template, images, adapters), engine
