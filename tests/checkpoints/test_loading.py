import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM
from octavo.errors import CheckpointError
from tests.support.checkpoint_files import edit_tensors
from tests.support.logits import assert_matches_transformers
from tests.support.tiny_models import edit_json, save_tiny_model


@pytest.fixture
def model(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def test_shards(tmp_path):
    model = save_tiny_model(tmp_path, shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    (tmp_path / "consolidated.safetensors").write_text("not named by the index, so never read")
    assert_matches_transformers(model)
    shards[1].unlink()
    with pytest.raises(CheckpointError, match=shards[1].name):
        LLM(model)


@pytest.mark.parametrize("stored", ["same", "different", "no head", "no embedding"])
def test_tied_embeddings(model, stored):
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    changes = {
        "same": {"lm_head.weight": embedding},
        "different": {},
        "no head": {"lm_head.weight": None},
        "no embedding": {"model.embed_tokens.weight": None},
    }
    edit_tensors(model, changes[stored])
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, r"lack the tensor lm_head\.weight"),
        ({"model.extra.weight": torch.zeros(1)}, r"model\.extra\.weight is not part of the model"),
        ({"model.norm.weight": torch.zeros(5)}, r"model\.safetensors, the tensor model\.norm\.weight .*\[5\].*\[72\]"),
        ({"model.norm.weight": torch.zeros(72, dtype=torch.int8)}, "torch.int8"),
    ],
)
def test_loading_is_strict(model, changes, message):
    edit_tensors(model, changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(model)


def test_old_checkpoints_load(model, tiny_llama):
    edit_tensors(model, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(6)})
    edit_json(model / "config.json", remove=["dtype", "head_dim", "rope_parameters"], torch_dtype="float32")
    (model / "config.json").write_bytes(b"\xef\xbb\xbf" + (model / "config.json").read_bytes())
    assert_matches_transformers(model, expected_model=tiny_llama)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_cut_off_file_is_named(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=rf"{name}.*ownload it again"):
        LLM(model)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mamba"}, "mamba.*state-space"),
        ({"architectures": ["LlamaForTokenClassification"]}, "does not generate text"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"hidden_size": "72"}, "hidden_size must be a positive integer"),
        ({"hidden_act": "unheard_of"}, "hidden_act must be one of"),
    ],
)
def test_a_bad_config_is_refused_before_the_weights_are_opened(model, values, message):
    (model / "model.safetensors").write_text("damaged")
    with pytest.raises(CheckpointError, match=message):
        LLM(model, hf_overrides=values)


def test_pickled_weights_are_refused(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="no safetensors weights"):
        LLM(model)
