"""Everything that is decided, or refused, before a weight is read or a GPU is used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.conversion import Conversion, plan_conversion
from octavo.checkpoints.discovery import find_model
from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheCost, CacheLayout
from octavo.config.cache_size import wanted_model_length
from octavo.config.rank import ParallelRank, parallel_ranks
from octavo.config.settings import ModelSource, WeightSummary
from octavo.config.speculation import Speculation, resolve_speculation
from octavo.errors import ConfigurationError
from octavo.executor.loading.draft_heads import FoundDraftHead
from octavo.executor.loading.implementation import choose_implementation
from octavo.executor.loading.layer_groups import LayerGroups, find_owners, group_layers
from octavo.executor.loading.override_check import check_overrides
from octavo.executor.loading.pool_shares import DRAFT_STATES, add_pools, count_draft_room
from octavo.executor.loading.pooling_plan import plan_pooling, require_whole_prompts
from octavo.executor.loading.towers import choose_tower, with_tower
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.interface import LayerCache, ModelSpec, ReadsSettings
from octavo.models.own_adapter import merge_own_adapter
from octavo.models.pooling.description import describe_body
from octavo.models.pooling.encoder import TextEncoderSpec
from octavo.models.pooling.pooler import PoolerSpec
from octavo.models.registry import describe_model
from octavo.models.shards import shard_heads, shard_layers, shard_states
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.choice import Choice, ModelNeeds, choose
from octavo.ops.hardware import Gpu, read_environment
from octavo.ops.interface import AttentionSpec, CacheSpec, StepLimits

# The starts of the types of models that were trained in bfloat16, and are reported to overflow in float16.
_GEMMAS = ("gemma2", "gemma3", "gemma4")
_UNSAFE_IN_FLOAT16 = (*_GEMMAS, "glm4", "gpt_oss")
# A CPU is busy with few tokens, and a longer step only holds up the streams.
_BATCHED_TOKENS_ON_CPU, _BATCHED_TOKENS_ON_GPU = 512, 4096
# An encoder has no streams, and a text that does not fit what is left of a step waits for the next.
_ENCODED_TOKENS_ON_CPU, _ENCODED_TOKENS_ON_GPU = 1024, 16_384


class NoDiskCacheError(ConfigurationError):
    """The model could start, but for `prefix_cache_dir`."""


@dataclass(frozen=True)
class ModelPlan:
    arguments: EngineArgs
    model: FoundModel
    spec: ModelSpec
    conversion: Conversion
    choice: Choice
    is_eager: bool
    parallel_rank: ParallelRank
    # None for a model that generates.
    pooler: PoolerSpec | None = None
    is_draft: bool = False
    # Why a model that might read images does not.
    tower_obstacle: str | None = None
    speculation: Speculation | None = None
    # The model's own, if the engine drafts with it.
    draft_head: FoundDraftHead | None = None

    @property
    def source(self) -> ModelSource:
        return self.model.source

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.choice.cache_dtype, self.arguments.block_size)

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """This rank's shard of the layers that have a cache."""
        return _own_attention(self.spec, self.parallel_rank)

    @property
    def max_drafts(self) -> int:
        return 0 if self.speculation is None else self.speculation.num_speculative_tokens

    @property
    def whole_image_tokens(self) -> int:
        """The longest image that must be read in one step, because its tokens see each other. 0 if none must."""
        return self.spec.whole_image_tokens if isinstance(self.spec, VisionModelSpec) else 0

    @cached_property
    def layer_groups(self) -> LayerGroups:
        """Of the whole model. Every rank and the driver must agree, so this does not depend on the device."""
        arguments, layers, speculation = self.arguments, self.spec.attention, self.speculation
        # A draft model uses its target's block table, and may have to read a sequence from the start at any time.
        if not layers or self.is_draft or (speculation is not None and speculation.model is not None):
            return LayerGroups.single(len(layers))
        stages = [_kv_layers(self.spec, rank) for rank in parallel_ranks(1, self.parallel_rank.stage_count)]
        single = CacheLayout(arguments.block_size, arguments.max_num_batched_tokens or _BATCHED_TOKENS_ON_CPU)
        return group_layers(layers, stages, single, self.wanted_length)

    @property
    def group_of_layer(self) -> Sequence[int]:
        """The cache group of each layer in `attention`."""
        return self.layer_groups.of_layer[_kv_layers(self.spec, self.parallel_rank)]

    @property
    def pool_of_layer(self) -> Sequence[int]:
        return [self.layer_groups.find_pool(group) for group in self.group_of_layer]

    @property
    def cache_owners(self) -> Sequence[int]:
        """For each layer in `attention`, the index of the layer whose cache memory it uses."""
        return find_owners(self.attention, self.group_of_layer, self.layer_groups.find_pool)

    @property
    def group_count(self) -> int:
        return len(self.layer_groups.groups)

    @cached_property
    def cache_layout(self) -> CacheLayout:
        chunk_size = self.max_num_batched_tokens
        if self.layer_groups.window_group_count:
            # Their pool must hold a window and a chunk. For a GPU's chunk, that could take most of the memory.
            chunk_size = min(chunk_size, _BATCHED_TOKENS_ON_CPU)
        layout = CacheLayout(
            self.arguments.block_size,
            max(chunk_size, self.whole_image_tokens),
            self.layer_groups.groups,
            keeps_images_whole=self.whole_image_tokens > 0,
        )
        state_bytes = _measure_states(self.spec.layer_caches, ParallelRank(), self.max_drafts)
        if self.is_draft:
            return replace(layout, states=DRAFT_STATES) if state_bytes else layout
        return add_pools(
            layout, self.arguments, self.wanted_length, self.spec.attention, self.layer_groups, state_bytes
        )

    def measure_cache(self, measure_layer: Callable[[AttentionSpec, CacheSpec], int]) -> CacheCost:
        layers, pools, block_bytes = self.attention, self.pool_of_layer, [0] * len(self.cache_layout.pool_groups)
        for index in set(self.cache_owners):
            block_bytes[pools[index]] += measure_layer(layers[index], self.cache)
        if self.draft_head is not None:
            block_bytes[0] += self.draft_head.measure_block(measure_layer, self.cache)
        own = self.spec.layer_caches[_stage_layers(self.spec, self.parallel_rank)]
        return CacheCost(
            self.cache_layout, tuple(block_bytes), _measure_states(own, self.parallel_rank, self.max_drafts)
        )

    @property
    def tasks(self) -> tuple[str, ...]:
        if self.pooler is None:
            return ("generate",)
        # An embedder scores a pair by comparing its two vectors.
        return ("score",) if self.pooler.is_cross_encoder else ("embed", "score")

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.spec, TextEncoderSpec)

    @property
    def saves_prefixes(self) -> bool:
        """An encoder has no cache, and so nothing to save."""
        return self.arguments.prefix_cache_dir is not None and not self.is_encoder

    @property
    def context_length(self) -> int:
        """The length that an embedder was tuned for is only its default."""
        tuned = None if self.pooler is None or self.arguments.max_model_len else self.pooler.length
        return min(self.spec.context_length, tuned or self.spec.context_length)

    @property
    def wanted_length(self) -> int:
        return wanted_model_length(self.arguments, self.context_length)

    @property
    def limits(self) -> StepLimits:
        row_count = -(-self.wanted_length // self.arguments.block_size)
        return StepLimits(self.arguments.max_num_seqs, row_count, self.group_count)

    @property
    def max_num_batched_tokens(self) -> int:
        default = _BATCHED_TOKENS_ON_GPU if self.choice.gpus else _BATCHED_TOKENS_ON_CPU
        if self.is_encoder:
            default = max(self.wanted_length, _ENCODED_TOKENS_ON_GPU if self.choice.gpus else _ENCODED_TOKENS_ON_CPU)
        return self.arguments.max_num_batched_tokens or default

    def measure_weights(self) -> int:
        """This rank's, in memory, from the files' headers. On a GPU, floats take the type of the activations."""
        decoder = self.spec.decoder if isinstance(self.spec, VisionModelSpec) else self.spec
        unread: tuple[str, ...] = ()
        vocabulary_values = 0
        if isinstance(decoder, DecoderSpec):
            # Some checkpoints hold a tied matrix twice.
            copies = [f"{head}." for head in decoder.names.heads] if decoder.ties_embedding else []
            unread = (*decoder.names.ignored, *copies)
            vocabulary_values = decoder.vocabulary_values
        stored_bytes = self.model.measure_weights(unread)
        stored_bytes += 0 if self.draft_head is None else self.draft_head.stored.stored_bytes
        conversion = replace(self.conversion, asked_dtype=self.choice.dtype) if self.choice.gpus else self.conversion
        return conversion.estimate_bytes(stored_bytes, vocabulary_values) // (
            self.parallel_rank.tensor_size * self.parallel_rank.stage_count
        )

    def summarize_weights(self) -> WeightSummary:
        return WeightSummary(
            "gguf" if "gguf" in self.model.scheme_names else "safetensors",
            self.conversion.description.removeprefix("GGUF "),
            replace(self, parallel_rank=ParallelRank()).measure_weights(),
            bool(self.choice.gpus),
        )

    def on_gpu(self, index: int, oldest: Gpu) -> ModelPlan:
        """The kernels depend on the rank's GPU, and the types on the oldest of all the ranks'. Nothing else does."""
        arguments = replace(self.arguments, device=f"cuda:{index}")
        needs = model_needs(self.spec, self.conversion, self.source.config, self.parallel_rank)
        return replace(self, arguments=arguments, choice=choose(arguments, read_environment(), needs, oldest))


def plan_model(arguments: EngineArgs, parallel_rank: ParallelRank | None = None) -> ModelPlan:
    """Without a rank, this is the driver's plan: that of the first rank, with the split checked as a whole."""
    model = find_model(arguments)
    if pooling := plan_pooling(arguments, model):
        (spec, pooler), is_fallback, obstacle = pooling, False, None
    else:
        (spec, is_fallback), pooler = choose_implementation(arguments, model.source), None
        spec, obstacle = choose_tower(arguments, model, spec)
    check_overrides(arguments.hf_overrides or {}, model, pooler, partial(_describe_again, arguments, spec, pooler))
    conversion = plan_conversion(arguments, model)
    model = merge_own_adapter(model, spec, conversion, has_head=pooler is None)
    wanted_model_length(arguments, spec.context_length)
    is_driver = parallel_rank is None
    parallel_rank = parallel_rank or parallel_ranks(arguments.tensor_parallel_size, arguments.pipeline_parallel_size)[0]
    if is_fallback and not parallel_rank.is_alone:
        raise ConfigurationError(
            "A model that runs through its Transformers module cannot be split. "
            "Drop --tensor-parallel-size and --pipeline-parallel-size; --data-parallel-size works."
        )
    # These refuse a split that is too fine, whichever stage has the layers.
    if isinstance(decoder := spec.decoder if isinstance(spec, VisionModelSpec) else spec, DecoderSpec):
        decoder.check_stages(parallel_rank.stage_count)
    _measure_states(spec.layer_caches, parallel_rank, 0)
    for layer in spec.attention:
        shard_heads(layer, parallel_rank)
    # Ray's ranks may be on other machines, and choose for themselves.
    is_remote = is_driver and arguments.distributed_executor_backend == "ray"
    local = replace(arguments, device="cpu", backend="auto") if is_remote else arguments
    choice = choose(local, read_environment(), model_needs(spec, conversion, model.source.config, parallel_rank))
    if arguments.profile_ops and choice.backend != "cpu":
        raise ConfigurationError(f"profile_ops times the cpu back end, and not {choice.backend}. Use torch.profiler.")
    if is_driver and not choice.is_interpreted and 0 < len(choice.gpus) < arguments.rank_count:
        raise ConfigurationError(
            f"The split needs {arguments.rank_count} GPUs, and this machine has {len(choice.gpus)} usable. Lower the "
            "parallel sizes, reach other machines with --distributed-executor-backend ray, or pass --device cpu."
        )
    is_eager = arguments.enforce_eager or is_fallback
    # Elsewhere drafts would change the rounding. The driver cannot know the back end of Ray's ranks.
    is_exact = choice.backend == "cpu" and not is_fallback and arguments.distributed_executor_backend != "ray"
    speculation = resolve_speculation(
        arguments,
        is_default=is_exact and pooler is None,
        draft_room=count_draft_room(spec.attention, partial(_measure_states, spec.layer_caches, ParallelRank())),
    )
    plan = ModelPlan(
        arguments,
        model,
        spec,
        conversion,
        choice,
        is_eager,
        parallel_rank,
        pooler,
        tower_obstacle=obstacle,
        speculation=speculation,
    )
    if plan.is_encoder:
        require_whole_prompts(arguments, plan.wanted_length)
    if plan.saves_prefixes:
        _require_exact_cache(arguments, choice, is_fallback)
    return plan


def model_needs(
    spec: ModelSpec, conversion: Conversion, config: dict[str, Any], parallel_rank: ParallelRank | None = None
) -> ModelNeeds:
    parallel_rank = parallel_rank or ParallelRank()
    towers = [spec.tower.encoder.attention] if isinstance(spec, VisionModelSpec) and spec.tower.encoder else []
    # An encoder's attention is a tower's: packed, and with no cache.
    towers += spec.packed_attention if isinstance(spec, TextEncoderSpec) else []
    model_type = str(config.get("model_type"))
    # In Qwen2.5-VL, it is that of the tower's last blocks.
    has_large_residual = (isinstance(spec, DecoderSpec | VisionModelSpec) and model_type.startswith(_GEMMAS)) or (
        isinstance(spec, VisionModelSpec) and model_type == "qwen2_5_vl"
    )
    return ModelNeeds(
        attention=_own_attention(spec, parallel_rank),
        tower_attention=[shard_heads(tower, parallel_rank).spec for tower in towers],
        stored_dtype=conversion.stored_dtype,
        is_quantized=bool(conversion.stored_scheme or conversion.asked_scheme),
        is_unsafe_in_float16=has_large_residual or model_type.startswith(_UNSAFE_IN_FLOAT16),
        overflows_only_in_residual=has_large_residual,
    )


def _require_exact_cache(arguments: EngineArgs, choice: Choice, is_fallback: bool) -> None:
    """Saved blocks must be in this process's memory, and bitwise what a new computation would give."""
    if arguments.uses_ranks:
        obstacle = "a model in the engine's own process, and this one runs in ranks. Drop the parallel flags"
    elif choice.backend != "cpu":
        obstacle = f"the cpu back end, and this model runs on {choice.backend}. Pass --backend cpu"
    elif is_fallback:
        obstacle = "Octavo's own code for the model, and this one runs through Transformers. Use a native model"
    else:
        return
    raise NoDiskCacheError(f"The prefix cache on disk needs {obstacle}, or drop --prefix-cache-dir.")


def _describe_again(
    arguments: EngineArgs, spec: ModelSpec, pooler: PoolerSpec | None, config: dict[str, Any]
) -> object:
    """By the code that gave `spec`."""
    if isinstance(spec, ReadsSettings):
        return spec.read_settings(config)
    if pooler is not None:
        return describe_body(ConfigReader(config, arguments.max_model_len))
    described = describe_model(config, arguments.max_model_len)
    return with_tower(config, arguments.max_model_len, described) if isinstance(spec, VisionModelSpec) else described


def _stage_layers(spec: ModelSpec, parallel_rank: ParallelRank) -> slice:
    """A stage's part of `spec.layer_caches`."""
    return shard_layers(len(spec.layer_caches), parallel_rank) if spec.layer_caches else slice(0, 0)


def _kv_layers(spec: ModelSpec, parallel_rank: ParallelRank) -> slice:
    """A stage's part of `spec.attention`, which may be empty."""
    own, has_kv = _stage_layers(spec, parallel_rank), [layer.kv is not None for layer in spec.layer_caches]
    return slice(sum(has_kv[: own.start]), sum(has_kv[: own.stop]))


def _own_attention(spec: ModelSpec, parallel_rank: ParallelRank) -> Sequence[AttentionSpec]:
    return [shard_heads(layer, parallel_rank).spec for layer in spec.attention[_kv_layers(spec, parallel_rank)]]


def _measure_states(layers: Sequence[LayerCache], parallel_rank: ParallelRank, max_drafts: int) -> int:
    """The bytes of one slot."""
    return sum(state.state_bytes(max_drafts) for layer in layers for state in shard_states(layer.states, parallel_rank))
