"""The engine's arguments. `LLM` takes them as keywords, and the command line as flags."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def option(default: T, description: str) -> T:
    return field(default=default, metadata={"help": description})


@dataclass
class EngineArgs:
    model: str = field(metadata={"help": "A Hugging Face name or a folder."})
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, "The branch, tag or commit on the Hub.")
    download_dir: str | None = option(None, "Where downloads go. Default: the Hugging Face cache.")
    hf_token: str | bool | None = option(None, "The token for a gated model. Default: the saved login.")
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace those of config.json.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto", "The type of unquantised weights. auto keeps the checkpoint's."
    )
    max_model_len: int | None = option(
        None, "The longest prompt plus output. Default: the model's, or as much as the cache holds."
    )
    seed: int = option(0, "Seeds the requests that bring no seed of their own.")
    backend: Literal["auto", "cpu", "reference"] = option(
        "auto", "The kernels: cpu is Octavo's C++, and reference is plain PyTorch."
    )
    num_threads: int | None = option(None, "Threads of the cpu back end. Default: one for each usable core.")
    enforce_eager: bool = option(False, "Call the kernels one by one. The results are the same.")

    kv_cache_memory_bytes: int | None = option(
        None, "The KV cache's limit. Default: VLLM_CPU_KVCACHE_SPACE, or half of the memory left."
    )
    num_gpu_blocks_override: int | None = option(None, "The KV cache's limit in blocks, on any device.")
    block_size: int = option(16, "Tokens in a cache block; a multiple of 16.")
    enable_prefix_caching: bool = option(True, "Compute a prompt prefix once for all requests that share it.")

    max_num_seqs: int = option(128, "The most sequences that run at once.")
    max_num_batched_tokens: int = option(512, "The most tokens in one step.")
    max_logprobs: int = option(20, "The most logprobs that a request may ask for; -1 for no limit.")
