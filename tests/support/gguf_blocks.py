"""Random valid blocks of each quantised GGUF type, most of which `gguf` reads but cannot write."""

import gguf
import numpy as np

# Floats, and the types that later releases of `gguf` add.
_APART = ("BF16", "F8_E4M3", "Q1_0", "Q2_0")
QUANTIZED = [kind.name for kind in gguf.quants._type_traits if kind.name not in _APART]
# Where a block's float16 scales start, if not at its first byte alone.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
_HALVES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def dequantize(data, type_name):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])


def random_blocks(shape, type_name, seed=0):
    """The bytes of a tensor of that shape, with values of about 0.05."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(np.prod(shape) // size, block_bytes), dtype=np.uint8)
    if type_name == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    elif type_name == "NVFP4":
        blocks[:, :4] %= 16
    else:
        _set_scales(blocks, type_name, np.ones(len(blocks)))
        scale = 0.05 / np.sqrt(np.mean(dequantize(blocks[:16], type_name) ** 2))
        _set_scales(blocks, type_name, scale * random.uniform(0.5, 1.5, len(blocks)))
    return blocks.reshape(*shape[:-1], -1)


def _set_scales(blocks, type_name, scales):
    halves = scales.astype(np.float16)[:, None]
    if type_name == "IQ1_M":
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    for index, start in enumerate(_HALVES.get(type_name, (0,))):
        blocks[:, start : start + 2] = (halves * np.float16(1 + index / 2)).view(np.uint8)
