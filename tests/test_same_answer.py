import pytest
import torch

from octavo.ops.cpu import _native
from tests.support.same_answer import assert_same_answer
from tests.support.tiny_models import save_tiny_model


@pytest.mark.parametrize("instruction_set", _native.usable_instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tiny_model(tmp_path, monkeypatch, instruction_set, dtype):
    monkeypatch.setenv("OCTAVO_CPU_ISA", instruction_set)
    windows = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    assert_same_answer(save_tiny_model(tmp_path, "qwen2", dtype=dtype, **windows))


def test_real_model(smollm2):
    assert_same_answer(smollm2, vocabulary_size=49_152)
