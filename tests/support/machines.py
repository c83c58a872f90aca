"""Machines that are not here, and the configs of real models."""

import json
from dataclasses import replace

from octavo.ops.hardware import Environment, Gpu

GIB = 1 << 30
T4 = Gpu(0, "Tesla T4", 75, 15 * GIB, 64 << 10, 40)
RTX_2080_TI = Gpu(0, "NVIDIA GeForce RTX 2080 Ti", 75, 11 * GIB, 64 << 10, 68)
A100 = Gpu(0, "NVIDIA A100-SXM4-40GB", 80, 40 * GIB, 163 << 10, 108)
RTX_4090 = Gpu(0, "NVIDIA GeForce RTX 4090", 89, 24 * GIB, 99 << 10, 128)
H100 = Gpu(0, "NVIDIA H100 80GB HBM3", 90, 80 * GIB, 227 << 10, 132)


def machine(*gpus, **changes):
    """Linux with a CUDA build of torch and its Triton, and the CUDA toolkit."""
    environment = Environment(
        instruction_sets=("avx2", "portable"),
        native_head_limit=512,
        torch_version="2.9.0+cu128",
        cuda_version="12.8",
        torch_architectures=("sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
        gpus=tuple(replace(gpu, index=index) for index, gpu in enumerate(gpus)),
        triton_version="3.5.0",
        bindings_version="12.9.4",
        has_nvcc=True,
        has_ninja=True,
    )
    return replace(environment, **changes)


GEMMA_2_9B = {
    "model_type": "gemma2",
    "torch_dtype": "bfloat16",
    "vocab_size": 256000,
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 8192,
}
_QWEN_7B = {
    "torch_dtype": "bfloat16",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1000000.0,
    "max_position_embeddings": 32768,
}
_THREE_AXES = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
QWEN2_VL_7B_FP8 = {
    **_QWEN_7B,
    **_THREE_AXES,
    "model_type": "qwen2_vl",
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 3584},
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
}
QWEN2_5_VL_7B_NF4 = {
    **_QWEN_7B,
    **_THREE_AXES,
    "model_type": "qwen2_5_vl",
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}
QWEN2_5_7B_AWQ = {
    **_QWEN_7B,
    "model_type": "qwen2",
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
}


def save_headers(folder, config, weight_bytes):
    """A model's folder with no weights in it: only a header that promises so many bytes."""
    header = json.dumps({"weights": {"dtype": "U8", "shape": [weight_bytes], "data_offsets": [0, weight_bytes]}})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    return str(folder)
