import pytest
from transformers import AutoTokenizer

from tests.support.logits import mean_kl, octavo_logprobs, transformers_logprobs
from tests.support.text import english_text


@pytest.mark.slow
def test_smollm2_matches_transformers(smollm2):
    token_ids = AutoTokenizer.from_pretrained(smollm2).encode(english_text())[:2000]
    assert len(token_ids) == 2000
    actual = octavo_logprobs(smollm2, token_ids, decoded=100, backend="cpu")
    divergence = mean_kl(transformers_logprobs(smollm2, token_ids), actual)
    print(f"mean KL {divergence:.2e}")
    assert divergence < 5e-6


@pytest.mark.slow
def test_gpt2_matches_transformers():
    model = "openai-community/gpt2"
    token_ids = AutoTokenizer.from_pretrained(model).encode(english_text()[:4000])[:300]
    divergence = mean_kl(transformers_logprobs(model, token_ids), octavo_logprobs(model, token_ids, backend="cpu"))
    print(f"mean KL {divergence:.2e}")
    assert divergence < 1e-5
