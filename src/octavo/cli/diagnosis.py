"""The rows that `octavo doctor` prints. They come from the code that start-up runs."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator

import torch

from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import GIB, count_blocks, wanted_model_length
from octavo.config.machine import available_memory
from octavo.errors import ConfigurationError
from octavo.executor.memory import CardBudget
from octavo.executor.plan import ModelPlan, plan_model
from octavo.ops import hardware
from octavo.ops.card_choice import card_obstacle
from octavo.ops.choice import FLASHINFER_RANGE, Choice, Kernel, ModelNeeds, choose
from octavo.ops.interface import AttentionSpec
from octavo.ops.kernel_choice import KERNEL_NAMES
from octavo.ops.notes import type_name
from octavo.ops.reference.backend import ReferenceOps
from octavo.version import __version__

# A label and its text. A heading has no label.
Row = tuple[str, str]

_TYPICAL_MODEL = ModelNeeds([AttentionSpec(32, 8, 128, 128**-0.5)], [], torch.bfloat16, False, False)


def diagnose(arguments: EngineArgs, *, has_model: bool) -> Iterator[Row]:
    """Raises what would keep the engine from starting."""
    environment = hardware.read_environment()
    yield "", "Machine"
    yield from _machine(environment)
    if not has_model:
        yield "", "Choice, for a typical bfloat16 model"
        yield from _choice(choose(arguments, environment, _TYPICAL_MODEL))
        return
    plan = plan_model(arguments)
    yield "", f"Choice, for {plan.source.name} ({plan.source.config['model_type']}, {plan.conversion.description})"
    yield from _choice(plan.choice)
    yield "", "Memory, estimated"
    yield from _memory(plan)


def _machine(environment: hardware.Environment) -> Iterator[Row]:
    yield "Octavo", f"{__version__}, on Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield "CPU", f"{environment.cores} usable cores, and {_size(available_memory())} of memory available"
    yield "native kernels", ", ".join(environment.instruction_sets) or f"not loaded ({environment.native_error})"
    build = f"for CUDA {environment.cuda_version}" if environment.cuda_version else "without CUDA"
    yield "torch", f"{environment.torch_version}, built {build}"
    for card in environment.cards:
        verdict = ", not usable" if card_obstacle(card, environment) else ""
        yield "GPU", f"{card}, {_size(card.memory_bytes)}{verdict}"
    for name in environment.unreachable_cards:
        yield "GPU", f"{name}, which torch cannot reach"
    if not (environment.cards or environment.unreachable_cards):
        yield "GPU", "none found"
    yield "Triton", environment.triton_version or "not installed"
    yield "FlashInfer", f"{environment.flashinfer_version or 'not installed'} (supported: {FLASHINFER_RANGE})"
    variables = {
        "CUDA_VISIBLE_DEVICES": environment.visible_devices,
        "TRITON_INTERPRET": "1" if environment.interprets_triton else None,
        hardware.INSTRUCTION_SET_VARIABLE: environment.asked_instruction_set,
        hardware.ATTENTION_VARIABLE: environment.asked_attention,
        hardware.SAMPLER_VARIABLE: environment.asked_flashinfer_sampler,
    }
    yield from (("variable", f"{name}={value}") for name, value in variables.items() if value is not None)


def _choice(choice: Choice) -> Iterator[Row]:
    place = choice.cards[0] if choice.cards else choice.instruction_set or "the CPU"
    yield "back end", f"{choice.backend}, on {place}"
    yield "types", f"{type_name(choice.dtype)} activations, {type_name(choice.cache_dtype)} cache"
    kinds = {
        "attention": choice.attention.values(),
        "vision tower": choice.tower_attention.values(),
        # A card multiplies floats with cuBLAS.
        "quantised, MoE" if choice.cards else "products": [choice.products],
        "norms": [choice.rowwise],
        "sampling": [choice.sampler],
    }
    for label, candidates in kinds.items():
        yield from ((label, _in_order(kernels)) for kernels in dict.fromkeys(candidates))
    yield from (("warning" if note.is_warning else "note", note.text) for note in choice.notes)


def _memory(plan: ModelPlan) -> Iterator[Row]:
    arguments, choice = plan.arguments, plan.choice
    is_on_card = bool(choice.cards) and not choice.is_interpreted
    weight_bytes = plan.weight_bytes(plan.model.measure_weights())
    block_bytes = sum(ReferenceOps().cache_block_bytes(layer, plan.cache) for layer in plan.attention)
    yield "weights", _size(weight_bytes) + " for each rank" * arguments.uses_ranks

    if is_on_card:
        budget = CardBudget(_IdleCard(choice.cards[0].memory_bytes), arguments.gpu_memory_utilization)
        yield "allowed", f"{_size(budget.limit)} of the card, if nothing else uses it"
        spare = budget.estimate_spare(weight_bytes)
    else:
        spare = available_memory() // arguments.rank_count - weight_bytes
        if spare <= 0:
            raise ConfigurationError(
                f"The weights need {_size(weight_bytes)}, and {_size(spare + weight_bytes)} of memory is available. "
                "Quantise them (--quantization int8 or int4), or take a smaller model."
            )
    blocks = count_blocks(arguments, plan.spec.context_length, block_bytes, spare, is_on_card=is_on_card)
    tokens, length = blocks * arguments.block_size, wanted_model_length(arguments, plan.spec.context_length)
    less = ", less what the largest step takes" if is_on_card else ""
    yield "KV cache", f"up to {tokens:,} tokens in {_size(blocks * block_bytes)}{less}"
    if blocks * block_bytes > spare:
        excess = f"The cache was given {_size(blocks * block_bytes)}, but {_size(spare)} is left beside the weights"
        if is_on_card:
            raise ConfigurationError(f"{excess}. Lower --kv-cache-memory-bytes or --num-gpu-blocks-override.")
        yield "fits", f"until the cache fills. {excess}"
    elif tokens < length:
        yield "fits", f"yes, with sequences of up to {tokens:,} tokens; the model could take {length:,}"
    else:
        yield "fits", f"yes, with sequences of up to {length:,} tokens"


class _IdleCard(ReferenceOps):
    """Stands in for a card, because asking one for its free memory takes some."""

    def __init__(self, memory_bytes: int) -> None:
        super().__init__()
        self._memory_bytes = memory_bytes

    def card_memory(self) -> tuple[int, int]:
        return self._memory_bytes, self._memory_bytes


def _in_order(kernels: Iterable[Kernel]) -> str:
    return ", or else ".join(KERNEL_NAMES[kernel] for kernel in kernels)


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
