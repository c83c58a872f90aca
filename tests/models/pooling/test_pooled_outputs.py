import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from octavo import LLM
from octavo.errors import GenerationError
from tests.support.pooling_models import ENCODERS, MARK_SECOND_TEXT, save_pooling_model, write_modules
from tests.support.text import english_text
from tests.support.tiny_models import edit_json

_generator = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(3, 500, (length,), generator=_generator).tolist() for length in (1, 128, 17, 2, 64, 33, 100)]
# RoBERTa does not count a padding token's position.
PROMPTS[2][5] = 1
QUERY, DOCUMENTS = "What is free?", ["The software is.", "No", english_text()[:150]]
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})
backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def embed(llm, prompts=PROMPTS):
    return torch.tensor([result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)])


def score(llm, query=QUERY, documents=DOCUMENTS):
    return torch.tensor([result.outputs.score for result in llm.score(query, documents, use_tqdm=False)])


@torch.no_grad()
def pooled(model, pool):
    return torch.stack([pool(model.base_model(torch.tensor([ids])).last_hidden_state[0]) for ids in PROMPTS])


@torch.no_grad()
def logits(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    results = []
    for pair in (tokenizer.encode(QUERY, document) for document in DOCUMENTS):
        has_types = model.config.model_type in MARK_SECOND_TEXT
        types = {"token_type_ids": torch.tensor([pair.type_ids])} if has_types else {}
        results.append(model(torch.tensor([pair.ids]), **types).logits[0, 0])
    return torch.stack(results)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@backends
@pytest.mark.parametrize("model_type", ENCODERS)
def test_an_encoder_embeds_as_transformers_does(tmp_path, model_type, backend):
    model = save_pooling_model(tmp_path, model_type)
    write_modules(tmp_path, MEAN)
    assert_close(embed(LLM(str(tmp_path), backend=backend)), pooled(model, lambda x: x.mean(0)))


@backends
@pytest.mark.parametrize("model_type", [*ENCODERS, "llama"])
def test_a_cross_encoder_scores_as_transformers_does(tmp_path, model_type, backend):
    model = save_pooling_model(tmp_path, model_type, Classifier, num_labels=1)
    assert_close(score(LLM(str(tmp_path), backend=backend)), logits(model, tmp_path).sigmoid())


def test_a_cross_encoders_activation_follows_its_newest_setting(tmp_path):
    expected = logits(save_pooling_model(tmp_path, "bert", Classifier, num_labels=1), tmp_path)
    edit_json(tmp_path / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_close(score(LLM(str(tmp_path))), expected)
    edit_json(tmp_path / "config.json", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Tanh"})
    assert_close(score(LLM(str(tmp_path))), expected.tanh())
    (tmp_path / "config_sentence_transformers.json").write_text('{"activation_fn": "torch.nn.Sigmoid"}')
    assert_close(score(LLM(str(tmp_path))), expected.sigmoid())
    assert_close(score(LLM(str(tmp_path), pooler_config={"use_activation": False})), expected)


def test_a_masked_model_with_old_names_gives_its_first_token_normalised(tmp_path):
    model, file = save_pooling_model(tmp_path, "bert", AutoModelForMaskedLM), tmp_path / "model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    assert_close(embed(LLM(str(tmp_path))), normalize(pooled(model, lambda x: x[0])))


@backends
def test_joined_poolings_go_through_a_dense_module(tmp_path, backend):
    model, dense = save_pooling_model(tmp_path), torch.nn.Linear(6 * 72, 19).requires_grad_(False)
    flags = ("lasttoken", "cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
    modes = {f"pooling_mode_{flag}": True for flag in flags}
    write_modules(
        tmp_path, ("Pooling", modes), ("Dense", {"in_features": 432, "out_features": 19}), ("Normalize", None)
    )
    save_file({"linear.weight": dense.weight, "linear.bias": dense.bias}, tmp_path / "2_Dense/model.safetensors")

    def pool(x):
        weights = torch.arange(1.0, len(x) + 1)
        return torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum(), x[-1]])

    assert_close(embed(LLM(str(tmp_path), backend=backend)), normalize(dense(pooled(model, pool)).tanh()))


def test_pooler_config_replaces_the_files(tmp_path):
    model = save_pooling_model(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", None))
    llm = LLM(str(tmp_path), pooler_config={"pooling_type": "LAST", "normalize": False})
    assert_close(embed(llm), pooled(model, lambda x: x[-1]))


@pytest.mark.parametrize(("limit", "length"), [(-1, 40), (12, 12), (10**6, 40)])
def test_pooler_config_truncates_for_requests_that_do_not_say(tmp_path, limit, length):
    save_pooling_model(tmp_path)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), english_text()[:3000]
    with LLM(str(tmp_path), max_model_len=40, pooler_config={"truncate_prompt_tokens": limit}) as llm:
        for asked, kept in ((None, length), (20, 20)):
            [result] = llm.embed(text, truncate_prompt_tokens=asked, use_tqdm=False)
            assert result.prompt_token_ids == tokenizer.encode(text, truncation=True, max_length=kept)


def test_an_embedding_does_not_depend_on_its_batch(tmp_path):
    save_pooling_model(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", None))
    together = embed(LLM(str(tmp_path)))
    small_steps = LLM(str(tmp_path), max_num_batched_tokens=130, max_num_seqs=2, enforce_eager=True)
    assert torch.equal(embed(small_steps), together)
    assert torch.equal(embed(small_steps, PROMPTS[2:3])[0], together[2])


@backends
@pytest.mark.parametrize(("model_type", "kind"), [("qwen3", AutoModel), ("llama", AutoModelForCausalLM)])
def test_a_decoder_pools_its_last_token_across_chunks_and_cache_hits(tmp_path, model_type, kind, backend):
    expected = normalize(pooled(save_pooling_model(tmp_path, model_type, kind), lambda x: x[-1]))
    runner = "auto" if kind is AutoModel else "pooling"
    llm = LLM(str(tmp_path), backend=backend, runner=runner, max_num_batched_tokens=40)
    assert_close(embed(llm), expected)
    again = llm.embed(PROMPTS, use_tqdm=False)
    assert again[1].num_cached_tokens == 112
    assert_close(torch.tensor([result.outputs.embedding for result in again]), expected)


@pytest.mark.parametrize(("model_type", "split"), [("bert", "tensor"), ("modernbert", "tensor"), ("llama", "pipeline")])
@pytest.mark.slow
def test_ranks_give_the_same_scores(tmp_path, model_type, split):
    model = save_pooling_model(tmp_path, model_type, Classifier, num_labels=1)
    with LLM(str(tmp_path), **{f"{split}_parallel_size": 2}) as llm:
        assert_close(score(llm), logits(model, tmp_path).sigmoid())


def test_a_result_that_is_not_finite_fails_its_own_text(tmp_path):
    model = save_pooling_model(tmp_path)
    model.embeddings.word_embeddings.weight.data[505] = torch.nan
    model.save_pretrained(tmp_path)
    llm = LLM(str(tmp_path))
    with pytest.raises(GenerationError, match="not finite"):
        embed(llm, [[4, 505]])
    assert_close(embed(llm), normalize(pooled(model, lambda x: x[0])))


@torch.no_grad()
@pytest.mark.slow
def test_minilm_matches_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [english_text()[start : start + size] for start, size in ((0, 9), (500, 120), (900, 1000))]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    expected = normalize((AutoModel.from_pretrained(name)(**inputs)[0] * inputs.attention_mask[..., None]).sum(1))
    cosines = (embed(LLM(name), texts) * expected).sum(1)
    print(f"largest 1 - cosine {(1 - cosines).abs().max():.1e}")
    assert (1 - cosines).abs().max() < 1e-4


@torch.no_grad()
@pytest.mark.slow
def test_the_minilm_cross_encoder_matches_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = ["Berlin has about 3.7 million inhabitants.", "Berlin is known for its museums.", english_text()[:900]]
    inputs = AutoTokenizer.from_pretrained(name)([query] * 3, documents, padding=True, return_tensors="pt")
    errors = score(LLM(name), query, documents) - Classifier.from_pretrained(name)(**inputs).logits[:, 0]
    print(f"largest error {errors.abs().max():.1e}")
    assert errors.abs().max() < 0.01


@pytest.mark.parametrize(("model_type", "depth"), [("bert", 1), pytest.param("modernbert", 2, marks=pytest.mark.slow)])
def test_the_cuda_back_end_scores_alike(tmp_path, model_type, depth):
    pytest.importorskip("triton")
    model = save_pooling_model(tmp_path, model_type, Classifier, num_labels=1, num_hidden_layers=depth)
    assert_close(
        score(LLM(str(tmp_path), backend="cuda"), documents=DOCUMENTS[:2]), logits(model, tmp_path)[:2].sigmoid()
    )
