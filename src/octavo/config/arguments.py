"""The engine's arguments. `LLM` takes them as keywords, and the command line as flags."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeVar

from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError

T = TypeVar("T")


def option(default: T, description: str, minimum: float | None = None, aliases: tuple[str, ...] = ()) -> T:
    return field(default=default, metadata={"help": description, "minimum": minimum, "aliases": aliases})


@dataclass
class EngineArgs:
    model: str = field(
        metadata={"help": "A Hugging Face name, a folder, a GGUF file, or NAME:Q4_K_M for a GGUF on the Hub."}
    )
    _: KW_ONLY
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, "The branch, tag or commit on the Hub.")
    download_dir: str | None = option(None, "Where downloads go. Default: the Hugging Face cache.")
    hf_token: str | bool | None = option(None, "The token for a gated model. Default: the saved login.")
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace those of config.json.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto", "The type of unquantised weights. auto keeps the checkpoint's."
    )
    quantization: str | None = option(
        None, "Quantise floats while loading: bitsandbytes (NF4), fp8, int8 or int4.", aliases=("-q",)
    )
    load_format: Literal["auto", "safetensors", "hf", "gguf", "bitsandbytes"] = option(
        "auto", "The kind of files to read, where a repository has several. bitsandbytes implies that quantization."
    )
    max_model_len: int | None = option(
        None,
        "The longest prompt plus output. Default: the model's, or as much as the cache holds.",
        minimum=2,
    )
    seed: int = option(0, "Seeds the requests that bring no seed of their own.")
    backend: Literal["auto", "cpu", "reference"] = option(
        "auto", "The kernels: cpu is Octavo's C++, and reference is plain PyTorch."
    )
    num_threads: int | None = option(None, "Threads of the cpu back end. Default: one for each usable core.", minimum=1)
    enforce_eager: bool = option(False, "Call the kernels one by one. The results are the same.")

    kv_cache_memory_bytes: int | None = option(
        None, "The KV cache's limit. Default: VLLM_CPU_KVCACHE_SPACE, or half of the memory left.", minimum=1
    )
    num_gpu_blocks_override: int | None = option(None, "The KV cache's limit in blocks, on any device.", minimum=1)
    kv_cache_dtype: Literal["auto", "float16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "The cache's type. auto is float16, or float32 for a float32 model; fp8 is fp8_e4m3."
    )
    block_size: int = option(16, "Tokens in a cache block; a multiple of 16.", minimum=1)
    enable_prefix_caching: bool = option(True, "Compute a prompt prefix once for all requests that share it.")

    max_num_seqs: int = option(128, "The most sequences that run at once.", minimum=1)
    max_num_batched_tokens: int = option(512, "The most tokens in one step.", minimum=1)
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "The order of requests: by arrival, or by priority (lowest first) and then arrival."
    )
    long_prefill_token_threshold: int = option(0, "The most tokens of one prompt in a step; 0 for no limit.", minimum=0)
    max_logprobs: int = option(20, "The most logprobs that a request may ask for; -1 for no limit.", minimum=-1)

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer", "download_dir"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        if self.max_model_len == -1:
            self.max_model_len = None
        check_fields(self)
        if self.block_size % 16:
            raise ConfigurationError(f"block_size must be a multiple of 16, but is {self.block_size}.")
