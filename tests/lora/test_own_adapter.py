"""An adapter in the model's own files, against what Transformers makes of the same folder."""

import shutil

import pytest
from transformers import AutoModel

from octavo import LLM
from octavo.errors import CheckpointError
from tests.support.hub import running_hub
from tests.support.logits import assert_matches_transformers
from tests.support.peft_adapters import SCORED, assert_matches, load_base, save_adapter
from tests.support.pooling_models import save_pooling_model
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import save_tiny_model


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2"])
def test_an_adapter_beside_the_weights_is_applied(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type)
    save_adapter(tmp_path, model, r=70, lora_alpha=100)
    assert_matches_transformers(model, length=30)


@pytest.mark.slow
def test_an_adapter_alone_runs_on_the_base_that_it_names(tiny_llama, tmp_path):
    adapter = save_adapter(tmp_path, tiny_llama, use_rslora=True)
    with LLM(adapter, tensor_parallel_size=2) as llm:
        assert_matches(llm.generate("Hello there", SCORED, use_tqdm=False)[0], load_base(adapter))


def test_on_the_hub_the_weights_beside_an_adapter_are_not_its_base(tiny_llama, tmp_path, monkeypatch):
    """They are often the merged ones, which would get the adapter twice."""
    with running_hub(tmp_path, monkeypatch) as hub:
        expected = load_base(save_adapter(tmp_path / "adapter", tiny_llama))
        shutil.copytree(tmp_path / "adapter", save_tiny_model(hub.folder, seed=1), dirs_exist_ok=True)
        assert_matches_transformers("a/b", length=30, expected_model=expected, **hub.arguments)
        assert not any("/model.safetensors" in f"/{name}" for name in hub.downloads)


def test_a_variant_is_refused_before_the_weights_are_opened(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    save_adapter(tmp_path, tiny_llama, use_dora=True)
    (tmp_path / "model.safetensors").write_text("damaged")
    with pytest.raises(CheckpointError, match=r"adapter_config\.json.*use_dora.*merge_and_unload"):
        LLM(str(tmp_path))


def test_an_encoders_adapter_is_refused(tmp_path):
    save_pooling_model(tmp_path)
    save_adapter(tmp_path, AutoModel.from_pretrained(tmp_path), target_modules=["query"])
    with pytest.raises(CheckpointError, match=r"adapter_config\.json.*merge_and_unload"):
        LLM(str(tmp_path))


def test_a_quantised_base_is_sent_to_enable_lora(tmp_path):
    source = save_tiny_model(tmp_path / "source", hidden_size=128, intermediate_size=192, num_attention_heads=4)
    save_quantized(source, tmp_path / "model", "awq", group_size=64)
    save_adapter(tmp_path / "model", source)
    with pytest.raises(CheckpointError, match=r"adapter_config\.json.*--enable-lora"):
        LLM(str(tmp_path / "model"))
