"""The engine's arguments. `LLM` takes them as keywords, and the command line as flags."""

from __future__ import annotations

import argparse
import math
import os
import re
import reprlib
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field, fields
from enum import Enum
from typing import Any, Literal, TypeVar, cast

from octavo.compat.constructors import translates_keywords
from octavo.compat.engine_args import ENGINE_NAMES, resolve
from octavo.compat.flags import add_script_flags
from octavo.config.flags import add_field_flags
from octavo.config.image_limits import images_per_prompt
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError

T = TypeVar("T")
Arguments = TypeVar("Arguments", bound="EngineArgs")
Parser = TypeVar("Parser", bound=argparse.ArgumentParser)
DEFAULT_PREFIX_CACHE_GB = 10


def option(default: T, description: str, minimum: float | None = None, aliases: tuple[str, ...] = ()) -> T:
    return field(default=default, metadata={"help": description, "minimum": minimum, "aliases": aliases})


def secret(description: str) -> Any:
    """An option that no repr and no error shows."""
    return field(default=None, repr=False, metadata={"help": description})


def _engine_keywords(keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """None selects a field's default."""
    return {name: value for name, value in resolve(keywords, known).items() if value is not None}


@translates_keywords(_engine_keywords)
@dataclass
class EngineArgs:
    """An engine's settings. None selects a default, and vLLM's old names are taken too."""

    # It is required. The default lets a missing model get a clear error.
    model: str = option(
        cast(str, None), "A Hugging Face name, a folder, a GGUF file, or NAME:Q4_K_M for a GGUF on the Hub."
    )
    _: KW_ONLY
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, "The branch, tag or commit on the Hub.")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit, if not the model's.")
    trust_remote_code: bool = option(False, "Run the model's or the tokenizer's own code, where it needs that.")
    model_impl: Literal["auto", "vllm", "transformers"] = option(
        "auto",
        "What runs the model: vllm is Octavo's own code, transformers is slower, and auto tries them in turn.",
    )
    download_dir: str | None = option(None, "Where downloads go. Default: the Hugging Face cache.")
    local_files_only: bool = option(False, "Use only what has been downloaded already, and never ask the Hub.")
    hf_token: str | bool | None = secret("The token for a gated model. Default: the saved login.")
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
    generation_config: str = option(
        "auto", "Where sampling defaults come from: auto (the model), vllm (nowhere), or a folder with such a file."
    )
    override_generation_config: dict[str, Any] | None = option(None, "Values that replace those sampling defaults.")
    device: str = option("auto", "Where to run: cpu, cuda or cuda:N. auto takes the first usable GPU, or else the CPU.")
    backend: Literal["auto", "cpu", "cuda", "reference"] = option(
        "auto", "The kernels: cpu is Octavo's C++, cuda is for NVIDIA GPUs, and reference is plain PyTorch on the CPU."
    )
    attention_backend: str | None = option(
        None,
        "The attention to prefer on a GPU: TRITON_ATTN, FLASHINFER or TORCH_SDPA. Default: VLLM_ATTENTION_BACKEND.",
    )
    mm_encoder_attn_backend: str | None = option(None, "The same for a vision tower. Default: attention_backend.")
    num_threads: int | None = option(
        None, "Threads of the cpu back end. Default: one for each usable core, but for low-power ones.", minimum=1
    )
    enforce_eager: bool = option(
        False, "Call the kernels one by one, with no CUDA graphs. On a CPU the results are the same."
    )
    profile_ops: bool = option(False, "Log the time that each op takes in a step, on the cpu back end.")

    tensor_parallel_size: int = option(1, "Shard each layer across this many GPUs or processes.", 1, ("-tp",))
    pipeline_parallel_size: int = option(1, "Divide the layers among this many pipeline stages.", 1, ("-pp",))
    data_parallel_size: int = option(1, "Run this many replicas of the model, each split as above.", 1, ("-dp",))
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = option(
        None,
        "Where ranks run: mp is this machine, and ray a cluster. Default: mp for several, and else uni, this process.",
    )
    distributed_timeout_seconds: int | None = option(
        None, "How long ranks wait for one that makes no progress, before the engine fails. Default: 600.", minimum=1
    )

    gpu_memory_utilization: float | None = option(None, "The fraction of a GPU's memory to use. Default: 0.9.")
    kv_cache_memory_bytes: int | None = option(
        None,
        "The KV cache's limit. Default: what gpu_memory_utilization leaves on a GPU. "
        "On a CPU, VLLM_CPU_KVCACHE_SPACE or half of the memory left.",
        minimum=1,
    )
    num_gpu_blocks_override: int | None = option(None, "The KV cache's limit in blocks, on any device.", minimum=1)
    kv_cache_dtype: Literal["auto", "float16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "The cache's type. auto is the model's, but 16 bits with scales on a CPU; fp8 is fp8_e4m3."
    )
    block_size: int = option(16, "Tokens in a cache block; a multiple of 16.", minimum=1)
    enable_prefix_caching: bool = option(True, "Compute a prompt prefix once for all requests that share it.")
    prefix_cache_dir: str | None = option(
        None, "Also keep the prefix cache in this folder, so that it survives a restart. It holds what users wrote."
    )
    prefix_cache_dir_gb: float | None = option(
        None, f"The most GiB that all models together keep in that folder. Default: {DEFAULT_PREFIX_CACHE_GB}."
    )

    max_num_seqs: int = option(128, "The most sequences that run at once.", minimum=1)
    max_num_batched_tokens: int | None = option(
        None, "The most tokens in one step. Default: 512 on a CPU, and 4096 on a GPU.", minimum=1
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "The order of requests: by arrival, or by priority (lowest first) and then arrival."
    )
    long_prefill_token_threshold: int = option(0, "The most tokens of one prompt in a step; 0 for no limit.", minimum=0)
    target_token_gap_ms: float = option(
        200.0, "While answers are streamed, size the chunks of prompts so that a step takes this long; 0 for any.", 0
    )
    max_stall_seconds: float | None = option(
        None,
        "How long a step may make no progress before the health check fails. Default: 30, and 300 on a GPU.",
        minimum=1,
    )
    max_logprobs: int = option(20, "The most logprobs that a request may ask for; -1 for no limit.", minimum=-1)
    max_prompt_chars: int | None = option(
        None,
        "The most characters of one text that are tokenised. Default: 4 million, or 16 for each token of the context.",
        minimum=1,
    )
    max_template_seconds: float = option(8.0, "The processor time for rendering a chat template.", minimum=0.001)
    allow_special_tokens_in_messages: bool = option(
        False, "Read a control token that a message spells out as that token, as vLLM does. It can then forge a turn."
    )
    max_schema_depth: int = option(64, "The deepest nesting of a JSON schema that constrains an output.", minimum=1)
    max_grammar_ms_per_token: float = option(
        20.0, "The processor time that a constraint may take for a token, on average.", minimum=0.001
    )
    disable_log_stats: bool = option(False, "Turn off the throughput log, which only the server writes.")

    enable_lora: bool = option(False, "Let requests name a LoRA adapter.")
    max_loras: int = option(8, "The most adapters in one step. Requests for others wait.", minimum=1)
    max_lora_rank: int = option(64, "The highest rank of an adapter.", minimum=1)
    max_cpu_loras: int | None = option(None, "The most adapters kept in memory. Default: 4 times max_loras.", minimum=1)
    speculation: bool | None = option(
        None, "Verify several guessed tokens in a step. Default: on for Octavo's own models on the cpu back end."
    )
    speculative_config: dict[str, Any] | None = option(
        None, 'Speculative decoding: {"method": "ngram"}, or {"model": NAME} for a draft model.', aliases=("-sc",)
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "The model's job: pooling embeds or scores. auto tells by its files."
    )
    pooler_config: dict[str, Any] | None = option(
        None, 'Replaces what the model\'s files say, as in {"pooling_type": "MEAN", "normalize": true}.'
    )

    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, 'The most images in a prompt, as {"image": 2}. Default: 64.'
    )
    language_model_only: bool = option(False, "Read only text, and leave the vision tower unloaded.")
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, "Settings of the image processor, such as max_pixels. A request cannot ask for larger images."
    )
    mm_processor_cache_gb: float = option(
        1.0, "GiB of preprocessed images to keep, and as much of their encodings; 0 for none.", minimum=0
    )
    allowed_local_media_path: str | None = option(None, "The folder under which file: URLs may name images.")
    allowed_media_domains: list[str] | None = option(
        None, "Fetch images only from these hosts, which may be private. Default: any public host."
    )
    max_image_bytes: int = option(32 * 2**20, "The largest image file.", minimum=1)
    max_image_pixels: int = option(8192 * 8192, "The most pixels in an image.", minimum=1)
    image_fetch_timeout: float = option(20.0, "Seconds in which to fetch all of a prompt's images.", minimum=0.001)
    max_image_redirects: int = option(3, "The most redirects to follow for an image.", minimum=0)

    def __post_init__(self) -> None:
        if self.model is None:
            raise ConfigurationError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
        folders = ("download_dir", "generation_config", "allowed_local_media_path", "prefix_cache_dir")
        for name in ("model", "tokenizer", *folders):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        if self.allowed_local_media_path == "":
            self.allowed_local_media_path = None
        if self.max_model_len in (-1, "auto"):
            self.max_model_len = None
        if type(self.dtype).__module__ == "torch":
            self.dtype = str(self.dtype).removeprefix("torch.")  # type: ignore[assignment]
        if type(self.device).__module__ == "torch":
            self.device = str(self.device)
        for name in ("attention_backend", "mm_encoder_attn_backend"):
            if isinstance(getattr(self, name), Enum):
                setattr(self, name, getattr(self, name).name)
        check_fields(self)
        if isinstance(self.hf_token, str):
            # The HTTP client would quote it in its refusal.
            self.hf_token = self.hf_token.strip()
            if not re.fullmatch(r"[!-~]*", self.hf_token):
                raise ConfigurationError("hf_token has a space or a character that no token has. Copy it again.")
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", self.device):
            raise ConfigurationError(f"device must be auto, cpu, cuda or cuda:N, but is {reprlib.repr(self.device)}.")
        images_per_prompt(self.limit_mm_per_prompt)
        if self.distributed_executor_backend == "uni" and self.rank_count > 1:
            raise ConfigurationError(f"The split has {self.rank_count} ranks, and uni runs one. Use mp or ray.")
        if self.speculation is False and self.speculative_config:
            raise ConfigurationError("--no-speculation turns off what speculative_config asks for. Drop one of them.")
        if self.block_size % 16:
            raise ConfigurationError(f"block_size must be a multiple of 16, but is {self.block_size}.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigurationError(
                f"gpu_memory_utilization must be above 0 and at most 1, but is {self.gpu_memory_utilization}."
            )
        self._check_prefix_cache_dir()

    def _check_prefix_cache_dir(self) -> None:
        if self.prefix_cache_dir == "":
            raise ConfigurationError("prefix_cache_dir is empty. Name a folder, or leave it out.")
        if self.prefix_cache_dir is not None and not self.enable_prefix_caching:
            raise ConfigurationError("--no-enable-prefix-caching leaves --prefix-cache-dir nothing to save. Drop one.")
        if (size := self.prefix_cache_dir_gb) is not None:
            if self.prefix_cache_dir is None:
                raise ConfigurationError("prefix_cache_dir_gb limits a folder. Name one with --prefix-cache-dir.")
            if not 0 < size < math.inf:
                raise ConfigurationError(f"prefix_cache_dir_gb must be a number above 0, but is {size}.")

    @property
    def reads_images(self) -> bool:
        return not self.language_model_only and images_per_prompt(self.limit_mm_per_prompt) > 0

    @property
    def rank_count(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def uses_ranks(self) -> bool:
        """Whether the model runs in other processes."""
        return self.rank_count > 1 or self.distributed_executor_backend in ("mp", "ray")

    @classmethod
    def add_cli_args(cls, parser: Parser) -> Parser:
        """Add a flag for each argument to a script's own parser. Each has a value in the parsed namespace."""
        # Defaults that the script has set stay.
        defaults = {entry.name: entry.default for entry in fields(cls)}
        defaults |= {name: own for name in defaults if (own := parser.get_default(name)) is not None}
        add_field_flags(parser, cls, "engine")
        parser.set_defaults(**defaults)
        add_script_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls: type[Arguments], args: argparse.Namespace) -> Arguments:
        """Takes the engine's arguments from a namespace, and ignores a script's own flags."""
        names = {entry.name for entry in fields(cls)} | ENGINE_NAMES
        return cls(**{name: value for name, value in vars(args).items() if name in names})


class AsyncEngineArgs(EngineArgs):
    """The same settings, under the name that vLLM gives them for its asynchronous engine."""
