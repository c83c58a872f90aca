"""Checks a model without loading it, and gives its cache a size that does not depend on what else is loaded."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import GIB, count_blocks, is_size_given
from octavo.config.machine import available_memory
from octavo.engine.async_llm import AsyncLLM
from octavo.engine.time_slices import TimeSlices
from octavo.executor.footprint import TYPICAL_MODEL, Footprint, measure_footprint
from octavo.executor.loading.memory import DEFAULT_UTILIZATION, most_adapter_bytes
from octavo.executor.loading.plan import ModelPlan, NoDiskCacheError, plan_model
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.choice import choose
from octavo.ops.hardware import read_environment
from octavo.server.models.entry import ModelEntry
from octavo.server.models.facts import ModelFacts, list_capabilities
from octavo.server.models.options import ModelSettings
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.served_model import ServedModel
from octavo.text.reply_plan import ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

MIB = 2**20
# Python and PyTorch, in the server and in each rank.
PROCESS_BYTES = 512 * MIB
# Beside its weights and its cache, a model has a tokenizer, an index for grammars, logits and a step's activations.
_WORKING_BYTES, _WORKING_BYTES_A_TOKEN_ID, _WORKING_SHARE = 48 * MIB, 1536, 1 / 32
# A GPU also holds the graphs and a larger step.
_WORKING_BYTES_ON_GPU = 2 * GIB
# What a coding agent needs, and below which a model is not worth offering.
_AMPLE_TOKENS, _FEWEST_TOKENS = 32_768, 2048
# Past that ample length, a cache takes at most this share of the memory, and this many times the context.
_CACHE_SHARE, _MOST_CONTEXTS = 1 / 4, 4


def default_memory_limit(arguments: EngineArgs) -> int:
    """Of the device that models go to."""
    choice = choose(arguments, read_environment(), TYPICAL_MODEL)
    is_on_gpu = choice.gpus and not choice.is_interpreted
    return int(DEFAULT_UTILIZATION * (choice.gpus[0].memory_bytes if is_on_gpu else available_memory()))


class Planner:
    def __init__(self, memory_limit: int, *, is_alone: bool = False) -> None:
        """`is_alone` says that the server has only one model, which need leave no memory to others."""
        self.memory_limit = memory_limit
        # For all models together.
        self.memory_bytes = memory_limit - PROCESS_BYTES
        self._is_alone = is_alone
        self._slices = TimeSlices()

    def plan(self, settings: ModelSettings) -> tuple[ModelEntry, Footprint]:
        """Raises what would keep the model from starting. Its entry may need more than `memory_bytes`."""
        arguments, serving, limit = settings.arguments, settings.serving, settings.length_limit
        adapters = serving.adapters(arguments)
        try:
            plan = plan_model(arguments)
        except NoDiskCacheError as error:
            if self._is_alone:
                raise
            # The flag is still of use to the server's other models.
            logger.warning("%s saves no prefixes. %s", serving.model_names(arguments)[0], error)
            plan = plan_model(arguments := replace(arguments, prefix_cache_dir=None, prefix_cache_dir_gb=None))
        if limit and arguments.max_model_len is None and limit < plan.wanted_length:
            plan = plan_model(arguments := replace(arguments, max_model_len=limit))
        tokenizer = Tokenizer.load(plan.source.tokenizer, arguments.trust_remote_code)
        template = ChatTemplate.load(tokenizer, serving.chat_template)
        parsers = ParserChoice(template, tokenizer, serving.tool_call_parser, serving.reasoning_parser)
        block_count = self._count_blocks(measure_footprint(plan))
        arguments = replace(arguments, num_gpu_blocks_override=block_count)
        footprint = measure_footprint(replace(plan, arguments=arguments))
        facts = ModelFacts(
            arguments.model,
            str(plan.source.config["model_type"]),
            plan.source.config.get("hidden_size"),
            plan.summarize_weights(),
            plan.cache_layout.longest_sequence(block_count, plan.wanted_length),
            list_capabilities(plan.tasks, tokenizer, template, parsers, isinstance(plan.spec, VisionModelSpec)),
            int(time.time()),
        )
        memory_bytes = (_fixed_bytes(footprint) + footprint.cost.measure(block_count)) * arguments.rank_count
        slices = None if plan.choice.gpus else self._slices
        load = partial(_load, replace(arguments, local_files_only=True), serving, slices)
        names, unlisted = serving.model_names(arguments), serving.unlisted_names(arguments)
        return ModelEntry(names, unlisted, arguments, serving, facts, adapters, load, memory_bytes), footprint

    def _count_blocks(self, footprint: Footprint) -> int:
        plan, cost = footprint.plan, footprint.cost
        arguments, length, needed = plan.arguments, plan.wanted_length, cost.layout.count_blocks
        spare = self.memory_bytes // arguments.rank_count - _fixed_bytes(footprint)
        if is_size_given(arguments) or not cost.measure(1):
            return count_blocks(arguments, plan.context_length, cost, spare)
        fewest = needed(length if arguments.max_model_len else min(length, _FEWEST_TOKENS))
        contexts = arguments.max_num_seqs if self._is_alone else min(_MOST_CONTEXTS, arguments.max_num_seqs)
        share = cost.count_fitting(int(spare * (1 / 2 if self._is_alone else _CACHE_SHARE)), contexts * needed(length))
        return max(fewest, cost.count_fitting(spare, needed(min(length, _AMPLE_TOKENS))), share)


def _fixed_bytes(footprint: Footprint) -> int:
    """All that a rank takes but its KV cache."""
    plan, weight_bytes = footprint.plan, footprint.weight_bytes
    working = _WORKING_BYTES_ON_GPU if plan.choice.gpus else _WORKING_BYTES
    working += _WORKING_BYTES_A_TOKEN_ID * plan.spec.vocabulary_size + int(_WORKING_SHARE * weight_bytes)
    process = PROCESS_BYTES if plan.arguments.uses_ranks and not plan.choice.gpus else 0
    return weight_bytes + working + process + most_adapter_bytes(plan) + _image_cache_bytes(plan)


def _image_cache_bytes(plan: ModelPlan) -> int:
    """Of pixels, and as much of encodings."""
    return int(2 * GIB * plan.arguments.mm_processor_cache_gb) if isinstance(plan.spec, VisionModelSpec) else 0


def _load(arguments: EngineArgs, serving: ServerOptions, slices: TimeSlices | None) -> ServedModel:
    model = ServedModel.start(arguments, serving, AsyncLLM)
    if slices is not None:
        model.engine.share_cores(slices)
    return model
