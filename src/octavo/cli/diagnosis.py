"""The rows that `octavo doctor` prints. They come from the code that start-up runs."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator

from octavo.checkpoints.processor_files import PROJECTOR_KEY
from octavo.common.version import __version__
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import describe_pools
from octavo.config.machine import available_memory, describe_size
from octavo.config.placement import default_thread_count, describe_cores
from octavo.config.topology import read_cores
from octavo.executor.footprint import TYPICAL_MODEL, measure_footprint
from octavo.executor.loading.memory import GpuBudget, HostBudget
from octavo.executor.loading.plan import ModelPlan, plan_model
from octavo.models.vision.model import VisionModelSpec
from octavo.multimodal.prompts import TextOnly
from octavo.multimodal.startup import start_images
from octavo.ops import hardware
from octavo.ops.choice import FLASHINFER_RANGE, Choice, Kernel, choose
from octavo.ops.gpu_choice import gpu_obstacle
from octavo.ops.kernel_choice import KERNEL_NAMES
from octavo.ops.notes import type_name
from octavo.text.tokenizer import Tokenizer

# A label and its text. A heading has no label.
Row = tuple[str, str]


def diagnose(arguments: EngineArgs, *, has_model: bool) -> Iterator[Row]:
    """Raises what would keep the engine from starting."""
    environment = hardware.read_environment()
    yield "", "Machine"
    yield from _machine(environment)
    if not has_model:
        yield "", "Choice, for a typical bfloat16 model"
        yield from _choice(choose(arguments, environment, TYPICAL_MODEL))
        return
    plan = plan_model(arguments)
    yield "", f"Choice, for {plan.source.name} ({plan.source.config['model_type']}, {plan.conversion.description})"
    yield from _choice(plan.choice)
    yield from _images(plan)
    yield "", "Memory, estimated"
    yield from _memory(plan)


def _machine(environment: hardware.Environment) -> Iterator[Row]:
    yield "Octavo", f"{__version__}, on Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield "CPU", f"{environment.cores} usable cores, and {describe_size(available_memory())} of memory available"
    yield "threads", ", ".join(filter(None, [f"{default_thread_count()} by default", describe_cores(read_cores())]))
    yield "native kernels", ", ".join(environment.instruction_sets) or f"not loaded ({environment.native_error})"
    build = f"for CUDA {environment.cuda_version}" if environment.cuda_version else "without CUDA"
    yield "torch", f"{environment.torch_version}, built {build}"
    for gpu in environment.gpus:
        verdict = ", not usable" if gpu_obstacle(gpu, environment) else ""
        yield "GPU", f"{gpu}, {describe_size(gpu.memory_bytes)}{verdict}"
    for name in environment.unreachable_gpus:
        yield "GPU", f"{name}, which torch cannot reach"
    if not (environment.gpus or environment.unreachable_gpus):
        yield "GPU", "none found"
    yield "Triton", environment.triton_version or "not installed"
    yield "cuda-bindings", environment.bindings_version or "not installed"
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
    device = choice.gpus[0] if choice.gpus else choice.instruction_set or "the CPU"
    yield "back end", f"{choice.backend}, on {device}"
    residual = ", float32 residual stream" * choice.has_wide_residual
    yield "types", f"{type_name(choice.dtype)} activations, {type_name(choice.cache_dtype)} cache{residual}"
    kinds: dict[str, Iterable[tuple[Kernel, ...]]] = {
        "attention": choice.attention.values(),
        "vision tower": choice.tower_attention.values(),
        # A GPU multiplies floats with cuBLAS.
        "quantised" if choice.gpus else "products": [choice.products],
        "for many tokens": [(*choice.large_products, "triton")] if choice.large_products else [],
        "MoE, recurrent": [choice.experts] if choice.gpus else [],
        "norms": [choice.rowwise],
        "sampling": [choice.sampler],
    }
    for label, candidates in kinds.items():
        yield from ((label, _in_order(kernels)) for kernels in dict.fromkeys(candidates))
    yield from (("warning" if note.is_warning else "note", note.text) for note in choice.notes)


def _images(plan: ModelPlan) -> Iterator[Row]:
    if isinstance(plan.spec, VisionModelSpec):
        arguments, source = plan.arguments, plan.source
        tokenizer = Tokenizer.load(source.tokenizer, arguments.trust_remote_code)
        images = start_images(arguments, source, tokenizer, has_tower=True, is_optional=plan.spec.is_tower_optional)
        if isinstance(images, TextOnly):
            yield "images", f"no. {images.reason}"
        else:
            projector = source.config.get(PROJECTOR_KEY)
            yield "images", f"yes, with {projector['file']}" if projector else "yes"
    elif plan.tower_obstacle:
        yield "images", f"no. {plan.tower_obstacle}"


def _memory(plan: ModelPlan) -> Iterator[Row]:
    footprint = measure_footprint(plan)
    plan, draft, weight_bytes, cost = footprint.plan, footprint.draft, footprint.weight_bytes, footprint.cost
    arguments, choice = plan.arguments, plan.choice
    yield (
        "weights",
        describe_size(weight_bytes) + " for each rank" * arguments.uses_ranks + " with the draft's" * bool(draft),
    )

    budget: GpuBudget | HostBudget
    less = ""
    if choice.gpus and not choice.is_interpreted:
        # Taken to be idle, because asking a GPU for its free memory takes some.
        total = choice.gpus[0].memory_bytes
        budget, less = GpuBudget(total, total, arguments.gpu_memory_utilization), ", less what the largest step takes"
        yield "allowed", f"{describe_size(budget.limit)} of the GPU, if nothing else uses it"
    else:
        budget = HostBudget.measure(arguments.rank_count)
    estimate = budget.estimate(plan, weight_bytes, cost)
    if estimate.adapter_bytes:
        yield "adapters", f"{describe_size(estimate.adapter_bytes)} set aside"
    tokens, length = estimate.block_count * arguments.block_size, plan.wanted_length
    cache = f"up to {tokens:,} tokens in {describe_size(cost.measure(estimate.block_count))}{less}"
    yield "KV cache", cache if plan.spec.layer_caches else "none"
    yield from ((f"of it, {name}", text) for name, text in describe_pools(cost, estimate.block_count).items())
    yield from (("warning", warning) for warning in estimate.warnings)
    longest = plan.cache_layout.longest_sequence(estimate.block_count, length)
    limit = f"; the model could take {length:,}" if longest < length else ""
    yield "fits", f"yes, with sequences of up to {longest:,} tokens{limit}"


def _in_order(kernels: Iterable[Kernel]) -> str:
    return ", or else ".join(KERNEL_NAMES[kernel] for kernel in kernels)
