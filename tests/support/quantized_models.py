"""Writes any float checkpoint in each quantised safetensors format, by rounding to the nearest code."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional

from octavo.checkpoints.repository import open_repository
from octavo.config.arguments import EngineArgs
from tests.support.checkpoint_files import edit_tensors


@dataclass(frozen=True)
class Scheme:
    # (group size, names of the linear modules left as floats) -> quantization_config
    config: Callable
    # (module, weight, group size) -> (tensors by their suffix, a function that gives the float32 weight)
    quantize: Callable
    quantizes_head: bool = False


def save_quantized(source_model, folder, scheme, *, group_size=128, keep=None, dequantized=True):
    """Returns Transformers' float32 model on the dequantised weights, or None without `dequantized`.

    `source_model` is a folder or a Hub name, and `scheme` a key of `SCHEMES`. Modules in whose name the pattern
    `keep` is found stay floats. bitsandbytes always has blocks of 64, and block FP8 of 128 by 128.
    """
    scheme, folder = SCHEMES[scheme], Path(folder)
    repository = open_repository(str(source_model), EngineArgs(str(source_model)), None)
    names = [name for name in repository.files if re.fullmatch(r"[^/]*\.(json|jinja|txt|model|safetensors)", name)]
    source = repository.fetch(names)
    folder.mkdir(parents=True, exist_ok=True)
    model = None
    if dequantized:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")

    tensors, kept = {}, [] if scheme.quantizes_head else ["lm_head"]
    for name, tensor in _source_tensors(source / name for name in names if name.endswith(".safetensors")):
        module = name.removesuffix(".weight")
        is_linear = tensor.ndim == 2 and "embed" not in module
        if is_linear and module not in kept and keep and re.search(keep, module):
            kept.append(module)
        if not is_linear or module in kept:
            tensors[name] = tensor
            continue
        parts, dequantize = scheme.quantize(module, tensor, group_size)
        tensors |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        if model is not None:
            model.get_parameter(name).data = dequantize().contiguous()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    for name in names:
        if "safetensors" not in name:
            shutil.copyfile(source / name, folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": scheme.config(group_size, kept)}))
    return model


def quantize_in_place(floats, folder, scheme, *, group_size=128, keep=None):
    """Saves a model of any kind in `folder`, and gives `floats` the values that its codes stand for."""
    save_quantized(floats, folder, scheme, group_size=group_size, keep=keep, dequantized=False)
    stored, changes = load_file(folder / "model.safetensors"), {}
    for name, weight in load_file(Path(floats, "model.safetensors")).items():
        if name not in stored or stored[name].dtype != weight.dtype:
            changes[name] = SCHEMES[scheme].quantize(name.removesuffix(".weight"), weight, group_size)[1]().contiguous()
    assert changes and not any(keep and keep in name for name in changes)
    edit_tensors(floats, changes)
    return folder


def _source_tensors(paths):
    for path in paths:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 (not a dict)


def _round_to_integers(weight, bits, size, symmetric, scale_type, reordered=False):
    """Unsigned codes, scales, zero points, each input's group, and a function that gives the float32 weight."""
    inputs, top = weight.shape[1], 2**bits - 1
    size = inputs if size == -1 else size
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(weight.numel())) if reordered else None
    values = weight[:, order] if reordered else weight
    groups = functional.pad(values, (0, -inputs % size)).float().unflatten(1, (-1, size))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / top).clamp(min=1e-6).to(scale_type)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8)

    def restore(grouped):
        flat = grouped.flatten(1)[:, :inputs]
        return flat[:, order.argsort()] if reordered else flat

    group_of_input = restore((torch.arange(inputs, dtype=torch.int32) // size)[None])[0]
    stored = restore(codes), scales[..., 0], zeros[..., 0].to(torch.uint8), group_of_input
    return *stored, lambda: restore((codes - zeros) * scales)


def _pack(codes, bits):
    """Along each row, the first code in the lowest bits of an int32."""
    codes = functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    octets = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return octets.flatten().view(torch.int32).view(len(codes), -1)


def _round_to_float8(weight, rows, columns, scale_type):
    """A scale for each tile of that size; None spans the matrix."""
    outputs, inputs = weight.shape
    rows, columns = rows or outputs, columns or inputs
    padded = functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows)).float()
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = (tiles.abs().amax((1, 3), keepdim=True) / 448).clamp(min=1e-9).to(scale_type)
    codes = (tiles / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def restore(tiled):
        return tiled.reshape(padded.shape)[:outputs, :inputs]

    return restore(codes), scales[:, 0, :, 0], lambda: restore(codes.float() * scales)


def _awq():
    def pack(codes):
        return _pack(codes.unflatten(0, (-1, 8))[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(0, 1).T.contiguous(), 4)

    def quantize(module, weight, size):
        codes, scales, zeros, _, dequantize = _round_to_integers(weight, 4, size, False, torch.float16)
        return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, dequantize

    fixed = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
    return Scheme(lambda size, kept: {**fixed, "group_size": size, "modules_to_not_convert": kept}, quantize)


def _gptq(bits, *, sym=True, desc_act=False, version="gptq", per_row=False, lm_head=False, eight_bit=None):
    """Modules that match `eight_bit` get 8 bits in groups of 32."""

    def quantize(module, weight, size):
        width, size = (8, 32) if eight_bit and re.match(eight_bit, module) else (bits, -1 if per_row else size)
        codes, scales, zeros, groups, dequantize = _round_to_integers(weight, width, size, sym, torch.float16, desc_act)
        zeros = _pack(zeros.T, width) - ({4: 0x11111111, 8: 0x01010101}[width] if version == "gptq" else 0)
        return {"qweight": _pack(codes, width).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, dequantize

    def config(size, kept):
        dynamic = {f"-:{re.escape(module)}$": {} for module in kept if module != "lm_head"}
        return {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": -1 if per_row else size,
            "sym": sym,
            "desc_act": desc_act,
            "checkpoint_format": version,
            "lm_head": lm_head,
            "dynamic": dynamic | ({f"+:{eight_bit}": {"bits": 8, "group_size": 32}} if eight_bit else {}),
        }

    return Scheme(config, quantize, lm_head)


def _fp8(rows, columns, *, method="fp8", static=False):
    def quantize(module, weight, size):
        codes, scales, dequantize = _round_to_float8(weight, rows, columns, torch.float32)
        parts = {"weight": codes, "weight_scale_inv" if columns else "weight_scale": scales if rows else scales[0, 0]}
        return parts | ({"input_scale": torch.tensor(0.02)} if static else {}), dequantize

    fixed = {"quant_method": method, "activation_scheme": "static" if static else "dynamic"}
    fixed |= {"weight_block_size": [rows, columns]} if columns else {}
    return Scheme(lambda size, kept: {**fixed, "modules_to_not_convert": kept}, quantize)


def _compressed_group(storage, bits, strategy, *, symmetric=True, actorder=None, static=False):
    """`config` gives one of the `config_groups`, less its targets."""
    kind = "float" if storage == "float" else "int"

    def quantize(module, weight, size):
        parts = {"input_scale": torch.tensor([0.02], dtype=weight.dtype)} if static else {}
        if storage == "float":
            tile = {"tensor": (None, None), "channel": (1, None), "block": (128, 128)}[strategy]
            codes, scales, dequantize = _round_to_float8(weight, *tile, weight.dtype)
            return parts | {"weight": codes, "weight_scale": scales[0] if strategy == "tensor" else scales}, dequantize
        size = size if strategy == "group" else -1
        codes, scales, zeros, groups, dequantize = _round_to_integers(
            weight, bits, size, symmetric, weight.dtype, bool(actorder)
        )
        if storage == "int":
            return parts | {"weight": (codes - 2 ** (bits - 1)).view(torch.int8), "weight_scale": scales}, dequantize
        parts |= {"weight_packed": _pack(codes, bits), "weight_scale": scales}
        parts |= {"weight_shape": torch.tensor(weight.shape)}
        parts |= {} if symmetric else {"weight_zero_point": _pack(zeros.T, bits).T}
        return parts | ({"weight_g_idx": groups} if actorder else {}), dequantize

    def config(size, kept):
        weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": symmetric, "actorder": actorder}
        weights |= {"group": {"group_size": size}, "block": {"block_structure": [128, 128]}}.get(strategy, {})
        inputs = {"type": kind, "num_bits": 8, "strategy": "tensor" if static else "token", "dynamic": not static}
        return {
            "format": f"{storage}-quantized",
            "weights": weights,
            "input_activations": None if storage == "pack" else inputs,
        }

    return Scheme(config, quantize)


def _compressed(linear, by_pattern=None):
    by_pattern = by_pattern or {}
    targets = {"Linear": linear} | {f"re:{pattern}": group for pattern, group in by_pattern.items()}

    def quantize(module, weight, size):
        group = next((group for pattern, group in by_pattern.items() if re.match(pattern, module)), linear)
        return group.quantize(module, weight, size)

    def config(size, kept):
        groups = [{**group.config(size, kept), "targets": [target]} for target, group in targets.items()]
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "mixed-precision" if by_pattern else groups[0]["format"],
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": kept,
        }

    return Scheme(config, quantize)


def _bitsandbytes(kind, *, double):
    def quantize(module, weight, size):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        codes, state = quantize_4bit(weight.float(), blocksize=64, quant_type=kind, compress_statistics=double)
        parts = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
        # As one row, since its kernel takes each row to start a block.
        state.shape = torch.Size([1, weight.numel()])
        return {"weight": codes, **parts}, lambda: dequantize_4bit(codes, state).view(weight.shape)

    fixed = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    fixed |= {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    return Scheme(lambda size, kept: {**fixed, "llm_int8_skip_modules": kept}, quantize)


SCHEMES = {
    "awq": _awq(),
    "gptq-int4": _gptq(4),
    "gptq-int4-asymmetric": _gptq(4, sym=False),
    "gptq-int4-desc-act": _gptq(4, sym=False, desc_act=True),
    "gptq-int4-v2-per-row": _gptq(4, sym=False, version="gptq_v2", per_row=True),
    "gptq-int8": _gptq(8),
    "gptq-int8-v2-desc-act": _gptq(8, sym=False, version="gptq_v2", desc_act=True),
    "gptq-mixed": _gptq(4, lm_head=True, eight_bit=r".*\.(k|up)_proj"),
    "fp8-dynamic": _compressed(_compressed_group("float", 8, "channel")),
    "fp8-static": _compressed(_compressed_group("float", 8, "tensor", static=True)),
    "fp8-compressed-block": _compressed(_compressed_group("float", 8, "block")),
    "w8a8": _compressed(_compressed_group("int", 8, "channel")),
    "w8a16": _compressed(_compressed_group("pack", 8, "channel")),
    "w4a16": _compressed(_compressed_group("pack", 4, "group")),
    "w4a16-asymmetric": _compressed(_compressed_group("pack", 4, "group", symmetric=False)),
    "w4a16-channel": _compressed(_compressed_group("pack", 4, "channel")),
    "w4a16-actorder": _compressed(_compressed_group("pack", 4, "group", actorder="group")),
    "compressed-mixed": _compressed(
        _compressed_group("pack", 4, "group"),
        {r".*\.(k|up)_proj": _compressed_group("float", 8, "channel"), ".*v_p": _compressed_group("int", 8, "channel")},
    ),
    "fp8-tensor": _fp8(None, None, static=True),
    "fp8-block": _fp8(128, 128),
    "fbgemm-fp8": _fp8(1, None, method="fbgemm_fp8"),
    "nf4": _bitsandbytes("nf4", double=False),
    "nf4-double": _bitsandbytes("nf4", double=True),
    "fp4-double": _bitsandbytes("fp4", double=True),
}
