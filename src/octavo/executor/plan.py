"""All that is settled, or refused, before a weight is read or a card is touched."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.conversion import Conversion, plan_conversion
from octavo.checkpoints.discovery import find_model
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import wanted_model_length
from octavo.config.settings import ModelSource
from octavo.executor.implementation import choose_implementation
from octavo.models.interface import ModelSpec
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.choice import Choice, ModelNeeds, choose
from octavo.ops.hardware import read_environment
from octavo.ops.interface import CacheSpec

# Trained in bfloat16, and reported to overflow in float16.
_UNSAFE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# A CPU is busy with few tokens, and a longer step only holds up the streams.
_BATCHED_TOKENS_ON_CPU, _BATCHED_TOKENS_ON_CARD = 512, 4096


@dataclass(frozen=True)
class ModelPlan:
    arguments: EngineArgs
    model: FoundModel
    spec: ModelSpec
    conversion: Conversion
    choice: Choice
    is_eager: bool

    @property
    def source(self) -> ModelSource:
        return self.model.source

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.choice.cache_dtype, self.arguments.block_size)

    @property
    def max_num_batched_tokens(self) -> int:
        default = _BATCHED_TOKENS_ON_CARD if self.choice.cards else _BATCHED_TOKENS_ON_CPU
        return self.arguments.max_num_batched_tokens or default

    def weight_bytes(self, stored_bytes: int) -> int:
        """In memory. On a card, floats take the type of the activations."""
        conversion = replace(self.conversion, asked_dtype=self.choice.dtype) if self.choice.cards else self.conversion
        return conversion.estimate_bytes(stored_bytes)


def plan_model(arguments: EngineArgs) -> ModelPlan:
    model = find_model(arguments)
    spec, needs_eager_ops = choose_implementation(arguments, model.source)
    conversion = plan_conversion(arguments, model)
    wanted_model_length(arguments, spec.context_length)
    choice = choose(arguments, read_environment(), model_needs(spec, conversion, model.source.config))
    return ModelPlan(arguments, model, spec, conversion, choice, arguments.enforce_eager or needs_eager_ops)


def model_needs(spec: ModelSpec, conversion: Conversion, config: dict[str, Any]) -> ModelNeeds:
    return ModelNeeds(
        attention=spec.attention,
        tower_attention=[spec.tower.encoder.attention] if isinstance(spec, VisionModelSpec) else [],
        stored_dtype=conversion.stored_dtype,
        is_quantized=bool(conversion.stored_scheme or conversion.asked_scheme),
        is_unsafe_in_float16=config.get("model_type") in _UNSAFE_IN_FLOAT16,
    )
