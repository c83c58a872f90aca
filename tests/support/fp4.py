"""MXFP4 and NVFP4 tensors, each beside the floats that its format's own library reads."""

import torch


def mxfp4_stack(experts, outputs, inputs):
    """gpt-oss's `_blocks` and `_scales`, with values of about 0.05, and Transformers' [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).data


def fp4_scheme(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(preset, ["Linear"])


def compress_fp4(weight, preset):
    """compressed-tensors' own tensors by their suffix, and the float32 that it makes of them."""
    from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, is_nvfp4 = fp4_scheme(preset), preset.startswith("NV")
    compressor = NVFP4PackedCompressor if is_nvfp4 else MXFP4PackedCompressor
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    factor = generate_gparam(weight.min(), weight.max()) if is_nvfp4 else None
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, global_scale=factor)
    state = {"weight": weight, "weight_scale": scales} | ({"weight_global_scale": factor} if is_nvfp4 else {})
    parts = compressor.compress(state, scheme)
    # Its `decompress` does the same in bfloat16.
    codes = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
    scales = compressor.decompress(parts, scheme)["weight_scale"].data.float()
    return parts, dequantize(codes, scales, args=scheme.weights, global_scale=factor, dtype=torch.float32)
