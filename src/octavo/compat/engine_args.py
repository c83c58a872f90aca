"""vLLM's arguments and flags, from 0.5 on, that are not Octavo's own: one table, and what becomes of each."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from octavo.common.logs import logger
from octavo.common.suggestions import did_you_mean
from octavo.errors import ConfigurationError


@dataclass(frozen=True)
class OldName:
    """With `rename` it works, with `note` it is accepted and has no effect, and with `refusal` it is refused."""

    # From its value to the arguments that say the same.
    rename: Callable[[Any], dict[str, Any]] | None = None
    note: str = ""
    refusal: str = ""
    # Values that ask for what Octavo does anyway. They pass in silence, as None does.
    neutral: tuple[Any, ...] = ()
    # False for a switch.
    takes_value: bool = True
    takes_many: bool = False
    is_server_only: bool = False
    aliases: tuple[str, ...] = ()


def _each(entry: OldName, values: str = "", switches: str = "", **neutral: Any) -> dict[str, OldName]:
    """An entry for several names: those that take a value, switches that are off, and those with neutral values."""
    entries = dict.fromkeys(values.split(), entry)
    entries |= dict.fromkeys(switches.split(), replace(entry, takes_value=False, neutral=(False,)))
    for name, value in neutral.items():
        accepted = value if isinstance(value, tuple) else (value,)
        entries[name] = replace(entry, neutral=accepted, takes_value=not isinstance(value, bool))
    return entries


def _rope_scaling(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigurationError(f"rope_scaling must be a dict, but is {reprlib.repr(value)}.")
    return {"hf_overrides": {"rope_scaling": value}}


def _rope_theta(value: Any) -> dict[str, Any]:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigurationError(f"rope_theta must be a number above 0, but is {reprlib.repr(value)}.")
    return {"hf_overrides": {"rope_theta": value}}


def _settings(name: str, value: Any) -> Mapping[str, Any]:
    settings = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    if settings is None:
        raise ConfigurationError(f"{name} must be a dict, but is {reprlib.repr(value)}.")
    return settings


def _attention_config(value: Any) -> dict[str, Any]:
    settings = dict(_settings("attention_config", value))
    backend = settings.pop("backend", None)
    if others := [key for key, item in settings.items() if item is not None]:
        logger.info("of attention_config, %s has no effect: %s", reprlib.repr(others), _INTERNAL.note)
    return {} if backend is None else {"attention_backend": backend}


def _speculative(key: str, value: Any) -> dict[str, Any]:
    return {"speculative_config": {key: value}}


def _runner(name: str, value: Any) -> dict[str, Any]:
    if value not in ("generate", "embed", "embedding", "score", "classify"):
        raise ConfigurationError(
            f"Octavo does not support {name}={reprlib.repr(value)}. It generates, embeds and scores."
        )
    return {"runner": "generate" if value == "generate" else "pooling"}


def _structured_outputs_config(value: Any) -> dict[str, Any]:
    settings = _settings("structured_outputs_config", value)
    return {key if key == "reasoning_parser" else f"guided_decoding_{key}": item for key, item in settings.items()}


_INTERNAL = OldName(note="it tunes a part of vLLM that Octavo does not have")
_SERVER_INTERNAL = replace(_INTERNAL, is_server_only=True)
_ONLY_LORA = "Its only adapters are LoRA's, through --enable-lora."
_SPECULATIVE_KEYS = {
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_max_model_len": "max_model_len",
    "speculative_model": "model",
    "speculative_model_quantization": "quantization",
}

OLD_NAMES: dict[str, OldName] = {
    # Renamed.
    "attention_config": OldName(rename=_attention_config, aliases=("-ac",)),
    "device_memory_utilization": OldName(rename=lambda value: {"gpu_memory_utilization": value}),
    "kv_cache_memory": OldName(rename=lambda value: {"kv_cache_memory_bytes": value}),
    "disable_mm_preprocessor_cache": OldName(
        rename=lambda value: {"mm_processor_cache_gb": 0}, neutral=(False,), takes_value=False
    ),
    "worker_use_ray": OldName(
        rename=lambda value: {"distributed_executor_backend": "ray"}, neutral=(False,), takes_value=False
    ),
    "data_parallel_backend": OldName(rename=lambda value: {"distributed_executor_backend": value}, neutral=("mp",)),
    **{name: OldName(rename=partial(_speculative, key)) for name, key in _SPECULATIVE_KEYS.items()},
    "task": OldName(rename=partial(_runner, "task"), neutral=("auto",)),
    "convert": OldName(rename=partial(_runner, "convert"), neutral=("auto", "none")),
    "override_pooler_config": OldName(rename=lambda value: {"pooler_config": value}),
    "rope_scaling": OldName(rename=_rope_scaling),
    "rope_theta": OldName(rename=_rope_theta),
    "structured_outputs_config": OldName(rename=_structured_outputs_config),
    # Accepted with a note.
    **_each(
        _INTERNAL,
        """code_revision cuda_graph_sizes cudagraph_capture_sizes ignore_patterns
        kv_cache_metrics_sample long_lora_scaling_factors max_context_len_to_capture max_cudagraph_capture_size
        max_long_partial_prefills max_num_partial_prefills max_parallel_loading_workers max_seq_len_to_capture
        num_lookahead_slots num_scheduler_steps optimization_level preemption_mode prefix_caching_hash_algo
        safetensors_load_strategy scheduler_delay_factor swap_space tokenizer_pool_extra_config tokenizer_pool_size
        tokenizer_pool_type""",
        """async_scheduling disable_async_output_proc disable_cascade_attn disable_custom_all_reduce
        disable_hybrid_kv_cache_manager enable_sleep_mode engine_use_ray multi_step_stream_outputs
        ray_workers_use_nsight use_tqdm_on_load use_v2_block_manager""",
        cpu_offload_gb=0,
        stream_interval=1,
    ),
    "compilation_config": replace(_INTERNAL, aliases=("-cc", "-O")),
    **_each(
        _SERVER_INTERNAL,
        "h11_max_header_count h11_max_incomplete_event_size",
        "disable_frontend_multiprocessing",
        api_server_count=1,
    ),
    **_each(OldName(note="long prompts are always read in chunks, with the same results"), enable_chunked_prefill=True),
    **_each(OldName(note="the tokenizer is always loaded, and outputs have text"), skip_tokenizer_init=False),
    **_each(
        OldName(note="only the server logs requests, and only with --enable-log-requests"),
        "max_log_len",
        "disable_log_requests enable_log_requests",
    ),
    **_each(OldName(note="only the server limits its queue"), "max_num_queued_reqs"),
    **_each(OldName(note="only the server has names for a model"), "served_model_name"),
    **_each(OldName(note="--reasoning-parser is enough", is_server_only=True), switches="enable_reasoning"),
    **_each(
        OldName(note="llguidance enforces every constraint"),
        switches="guided_decoding_disable_fallback",
        guided_decoding_backend=("auto", "guidance"),
    ),
    **_each(
        OldName(note="Octavo measures what a draft token gains, and never lets one change the answer"),
        """spec_decoding_acceptance_method speculative_draft_tensor_parallel_size
        typical_acceptance_sampler_posterior_alpha typical_acceptance_sampler_posterior_threshold""",
        "disable_logprobs_during_spec_decoding speculative_disable_mqa_scorer",
    ),
    **_each(
        OldName(note="it tunes a part of vLLM's adapters that Octavo does not have"),
        "lora_dtype lora_extra_vocab_size max_prompt_adapter_token max_prompt_adapters",
        "enable_lora_bias fully_sharded_loras",
    ),
    **_each(OldName(note="Octavo reads no video, and lays transparent images on white"), "media_io_kwargs"),
    "enable_expert_parallel": OldName(
        note="every rank holds a slice of each expert", neutral=(False,), takes_value=False, aliases=("-ep",)
    ),
    # Refused, unless the value is a neutral one.
    **_each(OldName(refusal="Its KV cache stays in its own ranks."), "kv_events_config kv_transfer_config"),
    **_each(
        OldName(refusal="It reaches other machines through Ray. Pass --distributed-executor-backend ray."),
        """data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank master_addr master_port""",
        "headless",
        nnodes=1,
        node_rank=0,
    ),
    **_each(OldName(refusal="It runs on CPUs and NVIDIA GPUs."), "override_neuron_config"),
    **_each(OldName(refusal=_ONLY_LORA), "qlora_adapter_name_or_path", "enable_prompt_adapter"),
    **_each(OldName(refusal=_ONLY_LORA, takes_many=True, is_server_only=True), "prompt_adapters"),
    **_each(
        OldName(refusal="It reads Hugging Face's files. Name a repository that has them."),
        "hf_config_path",
        tokenizer_mode=("auto", "hf", "slow"),
        config_format=("auto", "hf"),
    ),
    **_each(OldName(refusal="Its logprobs are the model's own, before any penalty."), logprobs_mode="raw_logprobs"),
    **_each(
        OldName(refusal="It takes a cache's scales from the checkpoint."),
        "quantization_param_path",
        "calculate_kv_scales",
    ),
    **_each(
        OldName(refusal="It runs a model as its files describe it. To change that, use hf_overrides."),
        switches="disable_sliding_window",
    ),
    **_each(OldName(refusal="Its prompts are text or token ids."), switches="enable_prompt_embeds"),
    **_each(
        OldName(refusal="Give logits processors to each request, in SamplingParams."),
        "logits_processor_pattern",
        logits_processors=([],),
    ),
    **_each(
        OldName(refusal="Set it for each request, in its structured outputs."),
        switches="guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace",
    ),
    **_each(OldName(refusal="Only its server parses reasoning."), reasoning_parser=""),
    **_each(
        OldName(refusal="Its server limits the queue with --max-num-queued-reqs and --max-queued-bytes."),
        "max_num_queued_tokens",
    ),
    **_each(OldName(refusal="It exports no traces."), "collect_detailed_traces otlp_traces_endpoint"),
    **_each(
        OldName(refusal="It loads no plugins."),
        "scheduler_cls worker_extension_cls",
        worker_cls="auto",
        model_loader_extra_config=({},),
        additional_config=({},),
    ),
    **_each(
        OldName(refusal="It loads no plugins.", is_server_only=True),
        "middleware reasoning_parser_plugin tool_parser_plugin tool_server",
    ),
}
# The names that a script's own namespace may give to `EngineArgs`.
ENGINE_NAMES = frozenset(name for name, entry in OLD_NAMES.items() if not entry.is_server_only)
_POOLER_KEYS = {"seq_pooling_type": "pooling_type", "activation": "use_activation", "softmax": "use_activation"}


def resolve(values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The same settings under `known` names alone. Logs the notes, and raises `ConfigurationError`."""
    resolved = {name: value for name, value in values.items() if name in known}
    for name, value in values.items():
        if name in known:
            continue
        entry = OLD_NAMES.get(name)
        if entry is None:
            raise ConfigurationError(f"There is no argument {name}.{did_you_mean(name, [*known, *OLD_NAMES])}")
        if value is None or value in entry.neutral:
            continue
        if entry.rename is not None:
            for new_name, new_value in resolve(entry.rename(value), known).items():
                resolved[new_name] = _merge(resolved.get(new_name), new_value, name, new_name)
        elif entry.note:
            logger.info("%s has no effect: %s", name, entry.note)
        else:
            raise ConfigurationError(f"Octavo does not support {name}={reprlib.repr(value)}. {entry.refusal}")
    if isinstance(speculation := resolved.get("speculative_config"), dict):
        resolved["speculative_config"] = _current_speculative_config(speculation)
    return resolved


def current_pooler_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings with one key for each. Keys whose value is None are left out."""
    given = {key: value for key, value in config.items() if value is not None}
    for synonym, key in _POOLER_KEYS.items():
        if synonym in given:
            value = given.pop(synonym)
            if str(given.setdefault(key, value)).upper() != str(value).upper():
                raise ConfigurationError(f"In pooler_config, {key} and {synonym} mean the same, but differ. Give one.")
    return given


def _current_speculative_config(config: dict[str, Any]) -> dict[str, Any]:
    """Old versions chose n-gram look-up by naming it as the draft model, in brackets."""
    if config.get("model") in ("ngram", "[ngram]"):
        config = config | {"model": None, "method": config.get("method") or "ngram"}
    return config | {"method": "ngram"} if config.get("method") == "[ngram]" else config


def _merge(present: Any, added: Any, old_name: str, new_name: str) -> Any:
    if present is None or present == added:
        return added
    are_dicts = isinstance(present, dict) and isinstance(added, dict)
    if are_dicts and all(present.get(key, value) == value for key, value in added.items()):
        return present | added
    raise ConfigurationError(f"{old_name} and {new_name} set the same thing, and disagree. Give only {new_name}.")
