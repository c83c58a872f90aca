"""Weights that `cpu` decodes straight from their files."""

import os

import gguf
import numpy as np
import pytest
import torch

from octavo.checkpoints.gguf.blocks import TYPES
from octavo.errors import CheckpointError
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.weights.stored import StoredWeight
from tests.checkpoints.gguf.test_blocks import open_file, open_newer_type
from tests.support.checkpoint_files import open_tensors
from tests.support.gguf_blocks import QUANTIZED, dequantize, random_blocks
from tests.support.ops import run

STORED = [kind.name for kind in TYPES.values() if kind.name in QUANTIZED and not kind.needs_arithmetic]
CPU = CpuOps(_native.usable_instruction_sets()[0], 2)
GATES = {"mlp.experts.gate_up_proj": torch.ones(1, 2, 2)}


def packed_rows(weight):
    """As the kernels see them, with no help from the checkpoint's own reader."""
    assert isinstance(weight, StoredWeight)
    rows = run(CPU, lambda ops: ops.embedding(ops.matrix(weight)), list(range(weight.shape[0])))
    assert "loaded" not in vars(weight)
    return rows


@pytest.mark.parametrize("type_name", [*STORED, "F32", "F16", "BF16"])
def test_each_gguf_type_in_parts_and_in_any_order(tmp_path, type_name):
    if type_name in STORED:
        data = random_blocks((2, 150, 768), type_name)
    else:
        data = gguf.quantize(torch.randn(2, 150, 768).numpy(), gguf.GGMLQuantizationType[type_name])
    files, expected = open_file(tmp_path, {"stack": (data, type_name)}), torch.from_numpy(dequantize(data, type_name))
    whole = files.locate("stack", 1)
    assert torch.equal(packed_rows(whole), expected[1])
    assert CPU.matrix(whole).nbytes == CPU.matrix(files.read("stack", 1)).nbytes
    for columns in (slice(256, 768), slice(512, 768)):
        assert torch.equal(packed_rows(files.locate("stack", 0, slice(3, 40), columns)), expected[0, 3:40, columns])
    for order in (slice(1, None, 2), torch.randperm(150, generator=torch.manual_seed(0))):
        picked = whole.select_rows(order).select_rows(slice(5, 70))
        assert torch.equal(packed_rows(picked), expected[1, order][5:70])
        assert torch.equal(picked.dequantize(), expected[1, order][5:70])


def test_q2_0(tmp_path):
    data = np.random.default_rng(0).integers(0, 64, (5, 18), np.uint8) * np.uint8([1, 1, *[5] * 16])
    files = open_newer_type(tmp_path, data, 42, 64)
    assert torch.equal(packed_rows(files.locate("matrix")), files.read("matrix").dequantize())


@pytest.mark.parametrize("type_name", STORED)
def test_a_block_of_garbage_is_named(tmp_path, type_name):
    data = random_blocks((70, 256), type_name)
    data[66] = 255
    with pytest.raises(CheckpointError, match=r"one\.gguf is damaged.* matrix has a scale that is not a finite"):
        CPU.matrix(open_file(tmp_path, {"matrix": (data, type_name)}).locate("matrix"))


def test_gpt_oss_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.manual_seed(0)
    blocks = torch.randint(256, (2, 90, 3, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 130, (2, 90, 3), dtype=torch.uint8, generator=generator)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T
    scales[0, 1, 2] = 255
    tensors = {"mlp.experts.gate_up_proj_blocks": blocks, "mlp.experts.gate_up_proj_scales": scales}
    checkpoint = open_tensors(tmp_path, {"quant_method": "mxfp4"}, tensors)
    checkpoint._interleaves_gates = True
    assert torch.equal(packed_rows(checkpoint.matrix("mlp.experts.1.up_proj", 45, 96)), expected[1::2])
    cut = checkpoint.matrix("mlp.experts.1.gate_proj", 45, 96, rows=slice(3, 44), columns=slice(32, 96))
    assert torch.equal(packed_rows(cut), expected[::2][3:44, 32:])
    with pytest.raises(CheckpointError, match="gate_up_proj_scales holds a value that is not finite"):
        CPU.matrix(checkpoint.matrix("mlp.experts.0.up_proj", 45, 96))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    before = path.stat().st_mtime_ns
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(before, before + 10**10))


@pytest.mark.parametrize("use", [CPU.matrix, StoredWeight.dequantize], ids=["packed", "read"])
@pytest.mark.parametrize("change", [cut_short, overwrite, os.remove])
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_file_that_changes_while_it_is_read(tmp_path, suffix, change, use):
    if suffix == "gguf":
        weight = open_file(tmp_path, {"matrix": (random_blocks((300, 256), "Q4_K"), "Q4_K")}).locate("matrix")
    else:
        checkpoint = open_tensors(tmp_path, None, {"mlp.experts.down_proj": torch.ones(1, 300, 256)} | GATES)
        weight = checkpoint.matrix("mlp.experts.0.down_proj", 300, 256)
    (path,) = tmp_path.glob(f"*.{suffix}")
    change(path)
    with pytest.raises(CheckpointError, match=f"{path.name}(: No such file| changed while it was being read)"):
        use(weight)
