"""The settings in sentence-transformers' files, against Transformers' results for the text that they lead to."""

import json

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoTokenizer

from octavo import LLM
from octavo.errors import CheckpointError
from tests.support.pooling_models import save_pooling_model, write_modules

TEXTS = ["What is free?", "No", "The software is, and so is all that comes with it."]
PROMPT = {"prompts": {"query": "Look this up: ", "document": "Text: "}, "default_prompt_name": "query"}
MODEL, MODULE = "config_sentence_transformers.json", "sentence_bert_config.json"
MEAN = ("Pooling", {"pooling_mode": "mean"})
POOLS = {
    "cls": lambda x, positions: x[0],
    "max": lambda x, positions: x.amax(0),
    "mean": lambda x, positions: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, positions: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, positions: positions @ x / positions.sum(),
    "lasttoken": lambda x, positions: x[-1],
}


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


@torch.no_grad()
def expected(model, folder, texts, modes=("mean",), skipped=0):
    tokenizer, vectors = AutoTokenizer.from_pretrained(folder), []
    for text in texts:
        x = model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]
        positions = torch.arange(1.0, len(x) + 1)
        vectors.append(torch.cat([POOLS[mode](x[skipped:], positions[skipped:]) for mode in modes]))
    return torch.stack(vectors)


def assert_embeds(folder, inputs, vectors):
    with LLM(str(folder)) as llm:
        actual = [result.outputs.embedding for result in llm.embed(inputs, use_tqdm=False)]
    torch.testing.assert_close(torch.tensor(actual), vectors, atol=1e-4, rtol=1e-4)


def assert_scores(folder, query, documents, scores):
    with LLM(str(folder)) as llm:
        actual = [result.outputs.score for result in llm.score(query, documents, use_tqdm=False)]
    torch.testing.assert_close(torch.tensor(actual), scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("includes_prompt", [True, False])
@pytest.mark.parametrize("modes", [["cls"], ["lasttoken"], list(POOLS)], ids="+".join)
def test_the_default_prompt_goes_before_each_text(tmp_path, modes, includes_prompt):
    model = save_pooling_model(tmp_path)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": includes_prompt}))
    write(tmp_path, MODEL, PROMPT)
    tokenizer, prompt = AutoTokenizer.from_pretrained(tmp_path), PROMPT["prompts"]["query"]
    skipped = 0 if includes_prompt else len(tokenizer.encode(prompt)) - 1
    assert_embeds(tmp_path, TEXTS, expected(model, tmp_path, [prompt + text for text in TEXTS], modes, skipped))
    # Token ids are taken as they are.
    assert_embeds(tmp_path, [tokenizer.encode(TEXTS[0])], expected(model, tmp_path, TEXTS[:1], modes))


def test_truncate_dim_cuts_the_normalised_vector(tmp_path):
    model = save_pooling_model(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", None))
    write(tmp_path, MODEL, {"truncate_dim": 20})
    assert_embeds(tmp_path, TEXTS, normalize(expected(model, tmp_path, TEXTS))[:, :20])


def test_a_pooling_flag_that_is_left_out_is_off(tmp_path):
    model = save_pooling_model(tmp_path)
    write_modules(tmp_path, ("Pooling", {"pooling_mode_cls_token": True}))
    assert_embeds(tmp_path, TEXTS, expected(model, tmp_path, TEXTS, ["cls"]))


def test_lower_case_covers_the_prompt_under_an_early_file_name(tmp_path):
    model = save_pooling_model(tmp_path)
    write_modules(tmp_path, MEAN)
    write(tmp_path, MODEL, PROMPT)
    write(tmp_path, "sentence_roberta_config.json", {"do_lower_case": True})
    assert_embeds(tmp_path, ["FREE ΦΩΣ"], expected(model, tmp_path, ["look this up: free φωσ"]))


@pytest.mark.parametrize(
    ("name", "compare"),
    [
        ("dot", lambda query, documents: documents @ query),
        ("euclidean", lambda query, documents: -(documents - query).norm(dim=1)),
        ("manhattan", lambda query, documents: -(documents - query).norm(1, dim=1)),
    ],
)
def test_an_embedder_scores_by_its_own_similarity(tmp_path, name, compare):
    vectors = expected(save_pooling_model(tmp_path), tmp_path, TEXTS)
    write_modules(tmp_path, MEAN)
    write(tmp_path, MODEL, {"similarity_fn_name": name})
    assert_scores(tmp_path, TEXTS[0], TEXTS[1:], compare(vectors[0], vectors[1:]))


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "padding_id"), [("roberta", 1), ("llama", 2)])
def test_a_cross_encoder_has_the_prompt_before_its_query(tmp_path, model_type, padding_id):
    """Each pair ends with token 2, which a decoder's head passes over if it is the padding."""
    model = save_pooling_model(tmp_path, model_type, Classifier, num_labels=1, pad_token_id=padding_id)
    write_modules(tmp_path)
    write(tmp_path, MODEL, {"model_type": "CrossEncoder", **PROMPT})
    tokenizer, query = AutoTokenizer.from_pretrained(tmp_path), PROMPT["prompts"]["query"] + TEXTS[0]
    logits = [model(torch.tensor([tokenizer.encode(query, text)])).logits[0, 0] for text in TEXTS[1:]]
    assert_scores(tmp_path, TEXTS[0], TEXTS[1:], torch.stack(logits).sigmoid())


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (MODEL, "default_prompt_name", "passage"),
        (MODULE, "transformer_task", "fill-mask"),
        (MODULE, "modality_config", {"text": {"method": "forward", "method_output_name": "pooler_output"}}),
        (MODULE, "modality_config", {"message": {"method": "forward", "method_output_name": "last_hidden_state"}}),
        (MODULE, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        (MODULE, "tokenizer_args", {"add_eos_token": True}),
        (MODULE, "config_args", {"num_hidden_layers": 1}),
        (MODULE, "tokenizer_name_or_path", "other"),
        ("2_Normalize/config.json", "module_input_name", "token_embeddings"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, file, key, value):
    save_pooling_model(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", None))
    write(tmp_path, file, {key: value})
    (tmp_path / "model.safetensors").write_text("damaged")
    with pytest.raises(CheckpointError, match=f"{file}, {key} must be"):
        LLM(str(tmp_path))
