import json

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from octavo.checkpoints.tensor_files import TensorFiles
from octavo.errors import CheckpointError

TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"


def write(path, header, size):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(size)))
    return path


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_tensors_equal_the_librarys(tmp_path):
    torch.manual_seed(0)
    shapes, path = [(), (0, 3), (5,), (3, 1, 7)], tmp_path / "model.safetensors"
    tensors = {f"{name}{s}": (9 * torch.rand(s)).to(getattr(torch, name)) for name in TYPES.split() for s in shapes}
    save_file(tensors, path, {"format": "pt"})
    files = TensorFiles([path])
    for name, expected in load_file(path).items():
        found = files.read(name, expected.shape, [expected.dtype])
        assert torch.equal(found.double(), expected.double())
    assert not files.unread


@pytest.mark.parametrize(
    ("header", "size"),
    [
        ({"a": entry()}, 7),
        ({"a": entry()}, 9),
        ({"a": entry(shape=(3,))}, 8),
        ({"a": entry(shape=(-1, -2))}, 8),
        ({"a": entry(shape=(2.0,))}, 8),
        ({"a": entry(offsets=(4, 12))}, 12),
        ({"a": entry(), "b": entry(offsets=(4, 12))}, 12),
        ({"a": entry(offsets=(0,))}, 8),
        ({"a": entry(dtype=["F32"])}, 8),
        ({"a": 1}, 0),
        ([1], 0),
    ],
)
def test_what_the_library_refuses_is_refused(tmp_path, header, size):
    path = write(tmp_path / "model.safetensors", header, size)
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged or cut off"):
        TensorFiles([path])


def test_an_unknown_type_is_refused_when_it_is_read(tmp_path):
    files = TensorFiles([write(tmp_path / "model.safetensors", {"a": entry((16,), dtype="F4")}, 8)])
    with pytest.raises(CheckpointError, match="the tensor a has the type F4"):
        files.read("a")
