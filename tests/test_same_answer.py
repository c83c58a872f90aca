import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo.ops.cpu import _native
from tests.support.gguf_models import save_gguf
from tests.support.quantized_models import save_quantized
from tests.support.same_answer import assert_same_answer, assert_same_answer_with_drafts
from tests.support.tiny_models import save_family, save_tiny_model


@pytest.mark.parametrize("instruction_set", _native.usable_instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tiny_model(tmp_path, monkeypatch, instruction_set, dtype):
    monkeypatch.setenv("OCTAVO_CPU_ISA", instruction_set)
    windows = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    assert_same_answer(save_tiny_model(tmp_path, "qwen2", dtype=dtype, **windows))


@pytest.mark.parametrize("instruction_set", _native.usable_instruction_sets())
@pytest.mark.parametrize("scheme", ["awq", "gptq-int4-desc-act", "compressed-mixed", "fp8-block", "nf4-double"])
@pytest.mark.slow
def test_quantised_checkpoint(tmp_path, monkeypatch, instruction_set, scheme):
    monkeypatch.setenv("OCTAVO_CPU_ISA", instruction_set)
    source = save_tiny_model(tmp_path / "source", hidden_size=128, intermediate_size=256, num_attention_heads=4)
    save_quantized(source, tmp_path / "model", scheme, group_size=64, dequantized=False)
    assert_same_answer(tmp_path / "model")


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5_text",
        "gemma4_text",
        *[pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_moe_text", "lfm2", "gpt_oss")],
    ],
)
def test_states_windows_and_shared_keys(tmp_path, model_type):
    model = save_family(tmp_path, model_type)
    assert_same_answer(model)
    assert_same_answer_with_drafts(model)


def test_gguf_of_mixed_types(tmp_path):
    source = save_tiny_model(tmp_path / "source", hidden_size=128, intermediate_size=256, num_attention_heads=4)
    save_gguf(tmp_path / "model.gguf", AutoModelForCausalLM.from_pretrained(source), ["Q8_0", "Q4_0", "Q5_1"])
    assert_same_answer(tmp_path / "model.gguf")


@pytest.mark.slow
def test_real_model(smollm2):
    assert_same_answer(smollm2, vocabulary_size=49_152)
