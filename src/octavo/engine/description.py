"""An engine's settings and counts, under the names by which vLLM's scripts read them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo.engine.input_processor import InputProcessor
from octavo.scheduler.scheduler import SchedulerStats


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]
    value: float


class Counter(Metric):
    """A total since the start."""


class Gauge(Metric):
    """A present value."""


def read_metrics(model_name: str, stats: SchedulerStats) -> list[Metric]:
    rows = (
        (Gauge, "num_requests_running", stats.running_count),
        (Gauge, "num_requests_waiting", stats.waiting_count),
        (Gauge, "kv_cache_usage_perc", stats.cache_usage),
        (Counter, "num_preemptions", stats.preemption_count),
        (Counter, "prefix_cache_queries", stats.prefix_query_count),
        (Counter, "prefix_cache_hits", stats.prefix_hit_count),
        (Counter, "prefix_cache_recomputed", stats.prefix_recomputed_count),
    )
    return [kind(f"vllm:{name}", {"engine": "0", "model_name": model_name}, value) for kind, name, value in rows]


@dataclass(frozen=True)
class ModelConfig:
    model: str
    tokenizer: str
    max_model_len: int
    max_logprobs: int
    seed: int
    vocab_size: int
    _config_json: dict[str, Any]

    def get_vocab_size(self) -> int:
        return self.vocab_size

    @cached_property
    def hf_config(self) -> Any:
        """The model's config as a Transformers object. The first use imports Transformers."""
        from transformers import AutoConfig

        return AutoConfig.for_model(**self._config_json)


@dataclass(frozen=True)
class CacheConfig:
    block_size: int
    num_gpu_blocks: int
    cache_dtype: str
    enable_prefix_caching: bool


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    policy: str


class EngineDescription:
    """What may be read of an engine while it runs."""

    def __init__(self, input_processor: InputProcessor) -> None:
        config, arguments = input_processor.config, input_processor.config.arguments
        self._input_processor = input_processor
        self.model_config = ModelConfig(
            model=arguments.model,
            tokenizer=arguments.tokenizer or arguments.model,
            max_model_len=config.max_model_len,
            max_logprobs=arguments.max_logprobs,
            seed=arguments.seed,
            vocab_size=config.vocabulary_size,
            _config_json=config.source.config,
        )
        self.cache_config = CacheConfig(
            config.block_size, config.block_count, arguments.kv_cache_dtype, arguments.enable_prefix_caching
        )
        self.scheduler_config = SchedulerConfig(
            config.max_num_seqs, config.max_num_batched_tokens, config.max_model_len, arguments.scheduling_policy
        )

    @property
    def vllm_config(self) -> EngineDescription:
        return self

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as Transformers loads it."""
        return self._input_processor.tokenizer.to_transformers()

    def get_model_config(self) -> ModelConfig:
        return self.model_config
