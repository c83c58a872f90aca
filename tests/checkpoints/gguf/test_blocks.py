import gguf
import numpy as np
import pytest
import torch

from octavo.checkpoints.gguf.blocks import TYPES, UNSUPPORTED_TYPES
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.repository import Folder
from tests.support.gguf_models import K_TYPES, LEGACY_TYPES, quantize, write_file


def read_back(folder, data, type_name):
    write_file(folder / "one.gguf", "llama", {}, {"matrix": (data, type_name)})
    files, _ = GgufFiles.open(Folder(folder), ["one.gguf"])
    return files.download().read("matrix")


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", *LEGACY_TYPES, *K_TYPES])
@pytest.mark.parametrize("shape", [(1, 256), (1501, 768)], ids=["one row", "several slices"])
def test_each_type_equals_ggufs_own_and_stays_small(tmp_path, type_name, shape):
    data = quantize(np.random.default_rng(0).standard_normal(shape, np.float32), type_name)
    weight = read_back(tmp_path, data, type_name)
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]))
    assert expected.std() > 0.01
    assert torch.equal(weight.dequantize(), expected)

    sizes = []
    weight.map_tensors(lambda tensor: sizes.append(tensor.untyped_storage().nbytes()) or tensor)
    assert sum(sizes) <= 1.03 * data.nbytes


def test_the_lowest_code_of_q8_0(tmp_path):
    """gguf's quantiser never writes -128, but the format allows it."""
    data = np.concatenate([np.float16([0.5]).view(np.uint8), np.int8([-128, 127] * 16).view(np.uint8)])[None]
    assert read_back(tmp_path, data, "Q8_0").dequantize().tolist() == [[-64, 63.5] * 16]


def test_types_have_ggufs_numbers():
    names = {**UNSUPPORTED_TYPES, **{number: kind.name for number, kind in TYPES.items()}}
    known = [kind for kind in gguf.GGMLQuantizationType if kind.value <= max(names)]
    assert {kind.value: names[kind.value] for kind in known} == {kind.value: kind.name for kind in known}
