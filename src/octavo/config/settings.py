"""The engine's settings after every default is resolved."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.config.arguments import EngineArgs


@dataclass(frozen=True)
class ModelSource:
    """A model's small files, found and parsed. Its weights may not have been downloaded yet."""

    # As the user gave it.
    name: str
    folder: Path
    tokenizer_folder: Path
    # config.json, with `hf_overrides` applied.
    config: dict[str, Any]
    # generation_config.json; empty if there is none.
    generation_config: dict[str, Any]


@dataclass(frozen=True)
class EngineConfig:
    arguments: EngineArgs
    source: ModelSource
    vocabulary_size: int
    # The longest sequence, prompt and output together. It always fits the cache.
    max_model_len: int
    block_size: int
    block_count: int
    max_num_seqs: int
    max_num_batched_tokens: int
    end_token_ids: frozenset[int]
    # The model's own defaults, under the names of `SamplingParams`.
    default_sampling: dict[str, Any]
