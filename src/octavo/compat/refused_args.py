"""vLLM's arguments that ask for what Octavo lacks. They are refused, unless the value is a neutral one."""

from dataclasses import replace

from octavo.compat.old_name import OldName, each

_ONLY_RAY = OldName(refusal="It reaches other machines through Ray. Pass --distributed-executor-backend ray.")
_ONLY_LORA = OldName(refusal="Its only adapters are LoRA's, through --enable-lora.")
_NO_PLUGINS = OldName(refusal="It loads no plugins.")
_WHOLE_ADAPTER = OldName(refusal="It applies the whole of the adapter that a request names, to the language model.")
_ONE_SERVER = OldName(refusal="One server does all of a request, over HTTP.")
_PRECISION = OldName(refusal="Its only settings of precision are dtype, quantization and kv_cache_dtype.")
_NO_OUTPUT = OldName(refusal="Its outputs cannot hold what this asks for.")

REFUSED: dict[str, OldName] = {
    **each(
        OldName(refusal="Its KV cache stays in its own ranks."),
        "ec_events_config ec_manager_config ec_transfer_config kv_events_config kv_transfer_config",
    ),
    **each(
        _ONLY_RAY,
        """data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank master_addr master_port""",
        "data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb headless",
        nnodes=1,
        node_rank=0,
    ),
    **each(replace(_ONLY_RAY, is_server_only=True), "headless_client_handshake_address"),
    **each(OldName(refusal="It runs on CPUs and NVIDIA GPUs."), "override_neuron_config"),
    **each(_ONLY_LORA, "qlora_adapter_name_or_path", "enable_prompt_adapter"),
    **each(replace(_ONLY_LORA, is_server_only=True, takes_many=True), "prompt_adapters"),
    **each(
        OldName(refusal="It reads Hugging Face's files. Name a repository that has them."),
        "hf_config_path",
        tokenizer_mode=("auto", "hf", "slow"),
        config_format=("auto", "hf"),
    ),
    **each(OldName(refusal="Its logprobs are the model's own, before any penalty."), logprobs_mode="raw_logprobs"),
    **each(
        OldName(refusal="It takes a cache's scales from the checkpoint."),
        "quantization_param_path",
        "calculate_kv_scales",
    ),
    **each(
        OldName(refusal="It runs a model as its files describe it. To change that, use hf_overrides."),
        "diffusion_config engram_config",
        "disable_sliding_window",
    ),
    **each(OldName(refusal="Its prompts are text or token ids."), switches="enable_mm_embeds enable_prompt_embeds"),
    **each(
        OldName(refusal="Give logits processors to each request, in SamplingParams."),
        "logits_processor_pattern",
        logits_processors=([],),
    ),
    **each(
        OldName(refusal="Set it for each request, in its structured outputs."),
        switches="guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace",
    ),
    **each(OldName(refusal="Only its server parses reasoning."), reasoning_parser=""),
    **each(
        OldName(refusal="Its server limits the queue with --max-num-queued-reqs and --max-queued-bytes."),
        "max_num_queued_tokens",
    ),
    **each(OldName(refusal="It exports no traces."), "collect_detailed_traces otlp_traces_endpoint profiler_config"),
    **each(
        _NO_PLUGINS,
        "io_processor_plugin scheduler_cls worker_extension_cls",
        worker_cls="auto",
        model_loader_extra_config=({},),
        additional_config=({},),
        model_class_overrides=({},),
    ),
    **each(
        replace(_NO_PLUGINS, is_server_only=True), "middleware reasoning_parser_plugin tool_parser_plugin tool_server"
    ),
    **each(
        OldName(refusal="It splits a model by tensors, stages and replicas. Use -tp, -pp or -dp."),
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    ),
    **each(OldName(refusal="Choose GPUs with --device or CUDA_VISIBLE_DEVICES.", takes_many=True), "device_ids"),
    **each(
        OldName(refusal="Its ranks are fixed, and read their weights once, from the model's files."),
        "fault_tolerance_config model_share_config weight_transfer_config",
        "checkpoint_prepare_on_startup enable_elastic_ep enable_fault_tolerance",
        model_weights="",
    ),
    **each(
        OldName(refusal="Give each request logit_bias or allowed_token_ids.", takes_many=True), masked_token_ids=([],)
    ),
    **each(_WHOLE_ADAPTER, "default_mm_loras max_lora_cls_labels", "enable_tower_connector_lora"),
    **each(replace(_WHOLE_ADAPTER, takes_many=True), "lora_target_modules"),
    **each(_ONE_SERVER, switches="mm_encoder_only tokens_only"),
    **each(
        replace(_ONE_SERVER, is_server_only=True),
        "grpc_port mm_tensor_refs_config",
        "enable_prompt_token_ids enable_scale_out grpc",
    ),
    **each(_PRECISION, "mm_encoder_attn_dtype quantization_config"),
    **each(replace(_PRECISION, takes_many=True), kv_cache_dtype_skip_layers=([],)),
    **each(
        _NO_OUTPUT,
        "aux_output_config watermark_config",
        "enable_return_routed_experts enable_trace_replay return_sampling_mask",
        per_request_spec_decode_metrics="none",
    ),
    **each(replace(_NO_OUTPUT, is_server_only=True), "fingerprint_value", "enable_per_request_metrics"),
    **each(
        OldName(refusal="Set it in each request.", is_server_only=True),
        "reasoning_effort_map",
        "enable_force_include_usage exclude_tools_when_tool_choice_none",
        anthropic_disabled_thinking_effort="auto",
        tool_strict_level="auto",
    ),
    **each(
        OldName(refusal="The chat template decides it. Give chat_template, or a request's chat_template_kwargs."),
        "chat_template_config reasoning_config",
        "interleave_mm_strings",
    ),
    **each(
        OldName(refusal="It reads its certificate once. Restart the server to change it.", is_server_only=True),
        switches="enable_ssl_refresh",
    ),
    **each(OldName(refusal="It limits a text with --max-prompt-chars.", is_server_only=True), "max_tokenize_tokens"),
    **each(
        OldName(refusal="Only `octavo serve` has /metrics, and it always does.", is_server_only=True),
        switches="enable_metrics",
    ),
}
