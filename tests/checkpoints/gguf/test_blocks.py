import gguf
import numpy as np
import pytest
import torch

from octavo.checkpoints.gguf.blocks import TYPES, UNSUPPORTED_TYPES
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.repository import Folder
from octavo.errors import CheckpointError
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.cpu.packing import pack
from tests.support.cuts import assert_holds
from tests.support.gguf_blocks import QUANTIZED, dequantize, random_blocks
from tests.support.gguf_models import write_file
from tests.support.ops import run

# Memory on `cpu` over the file's bytes, where it is more than 1.06.
MOST_MEMORY = {"IQ1_S": 1.16, "IQ1_M": 1.18, "IQ2_XXS": 1.13, "IQ2_XS": 1.22, "IQ2_S": 1.1, "IQ3_XXS": 1.09}
MOST_MEMORY |= {"TQ1_0": 1.23}


def open_file(folder, tensors):
    write_file(folder / "one.gguf", "llama", {}, tensors)
    files, _ = GgufFiles.open(Folder(folder), ["one.gguf"])
    files.fold_scales(lambda name: name != "kept.scale")
    files.check_types()
    return files.download()


def read_back(folder, data, type_name):
    return open_file(folder, {"matrix": (data, type_name)}).read("matrix")


def open_newer_type(folder, data, number, inputs):
    """One that the `gguf` package cannot write yet."""
    path = folder / "one.gguf"
    write_file(path, "llama", {}, {"matrix": (data.view(np.int8), "I8")})
    content = bytearray(path.read_bytes())
    start = content.index(b"matrix") + len("matrix") + 4
    content[start : start + 8] = inputs.to_bytes(8, "little")
    content[start + 16 : start + 20] = number.to_bytes(4, "little")
    path.write_bytes(content)
    files, _ = GgufFiles.open(Folder(folder), ["one.gguf"])
    files.check_types()
    return files.download()


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16"])
def test_floats_equal_ggufs_own(tmp_path, type_name):
    values = np.random.default_rng(0).standard_normal((3, 50), np.float32)
    data = gguf.quantize(values, gguf.GGMLQuantizationType[type_name])
    assert np.array_equal(read_back(tmp_path, data, type_name).dequantize(), dequantize(data, type_name))


@pytest.mark.parametrize("type_name", QUANTIZED)
def test_each_type_equals_ggufs_own_and_stays_packed(tmp_path, monkeypatch, type_name):
    # Several slices of rows, and every entry of the largest codebook.
    monkeypatch.setattr("octavo.weights.rows.row_slices.__defaults__", (1 << 17,))
    data = random_blocks((448, 768), type_name)
    files = open_file(tmp_path, {"matrix": (data, type_name)})
    weight, expected = files.read("matrix"), torch.from_numpy(dequantize(data, type_name))
    assert expected.std() > 0.01
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(files.read("matrix", rows=slice(5, 6), columns=slice(0, 32)).dequantize(), expected[5:6, :32])

    resident = pack(_native.Context("portable", 1), weight).nbytes
    assert resident == files.packed_bytes <= MOST_MEMORY.get(type_name, 1.06) * data.nbytes


@pytest.mark.parametrize("type_name", QUANTIZED)
def test_the_kernels_see_ggufs_values_in_a_stack_and_in_its_cuts(tmp_path, type_name):
    data = random_blocks((2, 45, 768), type_name)
    files, expected = open_file(tmp_path, {"stack": (data, type_name)}), torch.from_numpy(dequantize(data, type_name))
    torch.manual_seed(0)
    for instruction_set in _native.usable_instruction_sets():
        cpu = CpuOps(instruction_set, 1)
        rows = run(cpu, lambda ops: ops.embedding(ops.matrix(files.read("stack", 1))), list(range(45)))
        assert torch.equal(rows, expected[1])
        for columns in (slice(0, 768), slice(256, 512), slice(300, 555)):
            assert_holds(cpu, files.read("stack", 1, slice(3, 40), columns), expected[1, 3:40, columns])


def test_the_lowest_code_of_q8_0(tmp_path):
    """gguf's quantiser never writes -128, but the format allows it."""
    data = np.concatenate([np.float16([0.5]).view(np.uint8), np.int8([-128, 127] * 16).view(np.uint8)])[None]
    assert read_back(tmp_path, data, "Q8_0").dequantize().tolist() == [[-64, 63.5] * 16]


@pytest.mark.parametrize(("type_name", "count"), [("MXFP4", 253), ("NVFP4", 256)])
def test_every_scale_of_one_byte(tmp_path, type_name, count):
    data = random_blocks((count, 64), type_name)
    data[:, 0] = range(count)
    weight, expected = read_back(tmp_path, data, type_name), torch.from_numpy(dequantize(data, type_name))
    assert torch.equal(weight.dequantize(), expected)
    for instruction_set in _native.usable_instruction_sets():
        rows = run(CpuOps(instruction_set, 1), lambda ops: ops.embedding(ops.matrix(weight)), list(range(count)))
        # The kernels take the lowest exponent for zero.
        torch.testing.assert_close(rows, expected, rtol=0, atol=6 * 2.0**-127)


def test_types_that_are_newer_than_the_gguf_package(tmp_path):
    cpu, half = CpuOps("portable", 1), np.float16([0.5]).view(np.uint8)
    data = np.uint8([[*half, *[0b00000110] * 16]])
    q1_0 = open_newer_type(tmp_path, data, 41, 128).read("matrix")
    assert pack(cpu.context, q1_0).nbytes <= 1.12 * 32 * data.nbytes
    assert_holds(cpu, q1_0, torch.tensor([[-0.5, 0.5, 0.5, *[-0.5] * 5] * 16]))
    data[:, 2:] = 0b11100100
    assert_holds(cpu, open_newer_type(tmp_path, data, 42, 64).read("matrix"), torch.tensor([[-0.5, 0, 0.5, 1] * 16]))
    data = np.arange(256, dtype=np.uint8).reshape(2, 128)[:, :127].copy()
    f8 = open_newer_type(tmp_path, data, 43, 127).read("matrix", columns=slice(3, 127))
    assert_holds(cpu, f8, torch.from_numpy(data).view(torch.float8_e4m3fn).float()[:, 3:])


@pytest.mark.parametrize("type_name", ["NVFP4", "Q4_K", "F16"])
def test_scale_tensors_are_folded_into_their_matrices(tmp_path, type_name):
    data = np.ones((2, 8, 256), np.float16) if type_name == "F16" else random_blocks((2, 8, 256), type_name)
    scales, ones = np.float32([0.25, 4]), (np.ones(2, np.float32), "F32")
    tensors = {"stack.weight": (data, type_name), "stack.scale": (scales, "F32"), "stack.input_scale": ones}
    tensors |= {"one.weight": (data[1], type_name), "one.scale": (scales[1:], "F32")}
    files = open_file(tmp_path, tensors | {"kept.weight": (data, type_name), "kept.scale": ones})
    assert list(files.tensors) == ["stack.weight", "one.weight", "kept.weight", "kept.scale"]
    cpu, expected = CpuOps("portable", 1), torch.from_numpy(dequantize(data, type_name) * scales[:, None, None])
    assert_holds(cpu, files.read("stack.weight", 1, slice(2, 7), slice(64, 200)), expected[1, 2:7, 64:200])
    assert_holds(cpu, files.read("stack.weight", rows=slice(6, 11)), expected.flatten(0, 1)[6:11])
    assert_holds(cpu, files.read("one.weight"), expected[1])


@pytest.mark.parametrize(("scale", "problem"), [([1, 2], r"must hold .* \[1\]"), ([np.nan], "holds a value that")])
def test_a_damaged_scale_tensor_is_named(tmp_path, scale, problem):
    tensors = {"m.weight": (random_blocks((1, 64), "NVFP4"), "NVFP4"), "m.scale": (np.float32(scale), "F32")}
    with pytest.raises(CheckpointError, match=rf"one\.gguf is damaged.* m\.scale {problem}"):
        open_file(tmp_path, tensors).read("m.weight")


@pytest.mark.parametrize("type_name", [name for name in QUANTIZED if name != "NVFP4"])
def test_a_block_of_garbage_is_named(tmp_path, type_name):
    data = random_blocks((3, 256), type_name)
    data[1] = 255
    with pytest.raises(CheckpointError, match=r"one\.gguf is damaged.* matrix has a scale that is not a finite"):
        read_back(tmp_path, data, type_name)


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (77, "number 77")])
def test_other_types_are_refused_by_name(tmp_path, number, name):
    with pytest.raises(CheckpointError, match=f"the tensor matrix has the type {name}, .*IQ4_XS"):
        open_newer_type(tmp_path, np.zeros((1, 292), np.uint8), number, 256)


def test_types_have_ggufs_numbers():
    names = {**UNSUPPORTED_TYPES, **{number: kind.name for number, kind in TYPES.items()}}
    known = [kind for kind in gguf.GGMLQuantizationType if kind.value <= max(names)]
    assert {kind.value: names[kind.value] for kind in known} == {kind.value: kind.name for kind in known}
