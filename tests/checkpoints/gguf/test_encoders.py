import numpy as np
import pytest
import torch

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from tests.support.gguf_families import family_model, tiny_wordpiece
from tests.support.gguf_models import save_gguf, wordpiece_keys
from tests.support.tiny_models import tiny_tokenizer

TEXT = "The quick brown fox jumps over a lazy dog"
ROW = (np.ones(96, np.float32), "F32")


@pytest.mark.parametrize(
    ("case", "keys", "pool"),
    [
        ("bert", {}, lambda states: states[0] / states[0].norm()),
        ("bert", {"pooling_type": 3, "normalize_embeddings": False}, lambda states: states[-1]),
        ("nomic-bert", {"pooling_type": 1}, lambda states: states.mean(0) / states.mean(0).norm()),
        ("modern-bert", {"pooling_type": 2}, lambda states: states[0] / states[0].norm()),
    ],
)
def test_embeddings_match_transformers(tmp_path, case, keys, pool):
    keys = {f"{case}.{key}": value for key, value in keys.items()}
    if case == "modern-bert":
        token_ids = [0, *tiny_tokenizer().encode(TEXT), 2]
    else:
        token_ids, keys = tiny_wordpiece().encode(TEXT), keys | wordpiece_keys(tiny_wordpiece())
    expected = save_gguf(tmp_path / "model.gguf", family_model(case), keys=keys)
    with LLM(tmp_path / "model.gguf", backend="reference") as llm:
        [result] = llm.embed(TEXT, use_tqdm=False)
    assert result.prompt_token_ids == token_ids
    states = expected(torch.tensor([token_ids])).last_hidden_state[0].detach()
    torch.testing.assert_close(torch.tensor(result.outputs.embedding), pool(states), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"bert.pooling_type": 4}, {}, r"bert\.pooling_type is 4"),
        ({"bert.attention.causal": True}, {}, r"bert\.attention\.causal is True"),
        ({}, {"cls.output.weight": ROW}, "holds a reranker or a classifier"),
        ({"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.unknown_token_id": None}, {}, "unknown_token_id is missing"),
    ],
)
def test_refusals(tmp_path, keys, tensors, message):
    keys = wordpiece_keys(tiny_wordpiece()) | keys
    save_gguf(tmp_path / "model.gguf", family_model("bert"), keys=keys, edit=lambda own: own.update(tensors))
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{message}"):
        plan_model(EngineArgs(tmp_path / "model.gguf"))
