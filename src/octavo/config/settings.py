"""The engine's settings after every default is resolved."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheLayout
from octavo.config.pooling import TextSettings
from octavo.config.speculation import Speculation

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class EmbeddedTokenizer:
    """A tokenizer that came from inside a model's file."""

    backend: Tokenizer
    # In the shape of tokenizer_config.json.
    settings: dict[str, Any]


@dataclass(frozen=True)
class ModelSource:
    """A model's small files, found and parsed. Its weights may not have been downloaded yet."""

    # As the user gave it.
    name: str
    folder: Path
    # Or the folder that holds its files.
    tokenizer: EmbeddedTokenizer | Path
    # config.json or its equivalent, with `hf_overrides` applied.
    config: dict[str, Any]
    # generation_config.json; empty if there is none.
    generation_config: dict[str, Any]


@dataclass(frozen=True)
class WeightSummary:
    """For listings."""

    # "gguf" or "safetensors".
    format: str = ""
    # Such as "bfloat16" or "Q4_K + Q6_K".
    precision: str = ""
    # In memory, over all the ranks of one replica.
    byte_count: int = 0
    is_on_gpu: bool = False


@dataclass(frozen=True)
class EngineConfig:
    arguments: EngineArgs
    source: ModelSource
    vocabulary_size: int
    # The longest sequence, prompt and output together. It always fits the cache.
    max_model_len: int
    cache_layout: CacheLayout
    # Each is `block_size` tokens in every group of the main pool.
    block_count: int
    max_num_seqs: int
    max_num_batched_tokens: int
    end_token_ids: frozenset[int]
    # The model's own defaults, under the names of `SamplingParams`.
    default_sampling: dict[str, Any]
    # These are never sampled.
    suppressed_token_ids: tuple[int, ...] = ()
    # What the model can do: "generate", or some of "embed" and "score".
    tasks: tuple[str, ...] = ("generate",)
    # It has no cache, and reads a prompt whole.
    is_encoder: bool = False
    # For a model that embeds or scores.
    texts: TextSettings = field(default_factory=TextSettings)
    speculation: Speculation | None = None
    weights: WeightSummary = field(default_factory=WeightSummary)

    @property
    def block_size(self) -> int:
        return self.cache_layout.block_size
