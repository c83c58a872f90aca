"""vLLM's arguments that change no result in Octavo. They are accepted, and a line in the log says why."""

from dataclasses import replace

from octavo.compat.old_name import OldName, each

INTERNAL = OldName(note="it tunes a part of vLLM that Octavo does not have")
_ALWAYS_ON = OldName(note="it is always on")
_NO_LOG_SETTING = OldName(note="Octavo's logs and metrics have no such setting")

NOTED: dict[str, OldName] = {
    **each(
        INTERNAL,
        """all2all_backend all2all_timeout_seconds async_scheduling_depth cache_aware_admission_threshold
        cache_aware_admission_window code_revision cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
        cuda_graph_sizes cudagraph_capture_sizes data_parallel_coordinator_startup_timeout_seconds
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
        dcp_kv_cache_interleave_size dp_sync_interval elastic_ep_max_dp_size
        encoder_cache_size eplb_config expert_placement_strategy gdn_prefill_backend ignore_patterns
        ir_op_priority kda_decode_backend kda_prefill_backend kernel_config kv_cache_metrics_sample
        kv_offloading_backend kv_offloading_size linear_backend long_lora_scaling_factors mamba_backend
        mamba_block_size mamba_cache_mode mamba_cache_philox_rounds mamba_config mamba_prefill_backend
        mamba_ssu_algorithm max_async_kv_loads_per_step max_context_len_to_capture max_cudagraph_capture_size
        max_long_partial_prefills max_num_active_seqs max_num_inflight_kv_loads max_num_partial_prefills
        max_num_scheduled_tokens max_parallel_loading_workers max_seq_len_to_capture mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm
        mm_ipc_gpu_memory_gb mm_processor_cache_type mm_processor_device mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc moe_backend num_lookahead_slots num_scheduler_steps
        offload_backend offload_num_in_group offload_prefetch_step optimization_level performance_mode
        pp_microbatch_min_tokens preemption_mode prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
        pt_load_map_location renderer_num_workers replayssm_buffer_len safetensors_load_strategy
        safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_delay_factor
        sleep_mode_backend sparse_indexer_topk_backend swap_space tokenizer_pool_extra_config tokenizer_pool_size
        tokenizer_pool_type ubatch_size watchdog_config watermark""",
        """allow_deprecated_quantization async_scheduling dcp_q_replicate disable_async_output_proc
        disable_cascade_attn disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager
        disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_cumem_allocator enable_dbo
        enable_ep_weight_filter enable_eplb enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_nccl_comm_suspend
        enable_prefill_hold enable_shm_tensor_arena enable_sleep_mode engine_use_ray fail_on_environ_validation
        kv_sharing_fast_prefill long_prefill_token_threshold_adaptive mm_device_do_normalize
        mm_encoder_fp8_scale_save_every_wrap monokernel multi_step_stream_outputs numa_bind
        ray_workers_use_nsight release_weight_page_cache scheduler_reserve_full_isl shuffle_safetensors_files
        skip_mm_profiling sleep_mode_offload_cudagraph swa_bounded_replay use_fp64_gumbel use_replayssm
        use_tqdm_on_load use_v2_block_manager""",
        cpu_offload_gb=0,
        stream_interval=1,
        offload_group_size=0,
    ),
    **each(replace(INTERNAL, aliases=("-cc", "-O")), "compilation_config"),
    **each(
        replace(INTERNAL, is_server_only=True),
        """cohere_format data_parallel_supervisor_port dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s endpoint_plugin_stop_timeout
        fingerprint_mode h11_max_header_count h11_max_incomplete_event_size max_inflight output_tmp_dir""",
        """cohere_is_reasoning_model disable_frontend_multiprocessing enable_flash_late_interaction
        enable_offline_docs trust_request_mm_kwargs""",
        api_server_count=1,
    ),
    **each(
        replace(INTERNAL, takes_many=True),
        "cpu_offload_params numa_bind_cpus numa_bind_nodes offload_params sleep_preserve_parameter_names",
    ),
    **each(OldName(note="long prompts are always read in chunks, with the same results"), enable_chunked_prefill=True),
    **each(OldName(note="the tokenizer is always loaded, and outputs have text"), switches="skip_tokenizer_init"),
    **each(
        OldName(note="only the server logs requests, and only with --enable-log-requests"),
        "max_log_len",
        "disable_log_requests enable_log_requests",
    ),
    **each(OldName(note="only the server limits its queue"), "max_num_queued_reqs"),
    **each(OldName(note="only the server has names for a model"), "served_model_name"),
    **each(OldName(note="--reasoning-parser is enough", is_server_only=True), switches="enable_reasoning"),
    **each(
        OldName(note="llguidance enforces every constraint"),
        switches="guided_decoding_disable_fallback",
        guided_decoding_backend=("auto", "guidance"),
    ),
    **each(
        OldName(note="Octavo measures what a draft token gains, and never lets one change the answer"),
        """spec_decoding_acceptance_method speculative_draft_tensor_parallel_size
        typical_acceptance_sampler_posterior_alpha typical_acceptance_sampler_posterior_threshold""",
        "disable_logprobs_during_spec_decoding speculative_disable_mqa_scorer",
    ),
    **each(
        OldName(note="it tunes a part of vLLM's adapters that Octavo does not have"),
        """lora_dtype lora_extra_vocab_size lora_split_k_reduction max_expert_lora_rank max_prompt_adapter_token
        max_prompt_adapters""",
        """enable_lora_bias enable_mixed_moe_lora_format enable_moe_shared_loras fully_sharded_loras
        specialize_active_lora""",
    ),
    **each(
        OldName(note="Octavo reads no video, and lays transparent images on white"),
        "media_io_kwargs video_pruning_method video_pruning_rate",
    ),
    **each(
        OldName(note="every rank holds a slice of each expert", aliases=("-ep",)), switches="enable_expert_parallel"
    ),
    **each(_ALWAYS_ON, switches="enable_lora_embedding_modules"),
    **each(replace(_ALWAYS_ON, is_server_only=True), switches="enable_server_load_tracking"),
    **each(OldName(note="streams always get keep-alives", is_server_only=True), "sse_keep_alive_interval"),
    **each(
        OldName(note="Octavo chooses the type of recurrent states itself"),
        mamba_cache_dtype="auto",
        mamba_ssm_cache_dtype="auto",
    ),
    **each(
        _NO_LOG_SETTING,
        "custom_histogram_buckets jit_monitor_mode logging_config show_hidden_metrics_for_version",
        """aggregate_engine_logging cudagraph_metrics enable_layerwise_nvtx_tracing enable_logging_iteration_details
        enable_mfu_metrics enable_mm_processor_stats jit_monitor_verbose kv_cache_metrics""",
    ),
    **each(
        replace(_NO_LOG_SETTING, is_server_only=True),
        "log_config_file",
        "enable_log_deltas enable_log_outputs log_error_stack",
    ),
}
