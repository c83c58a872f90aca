import pytest
import torch

from octavo import LLM, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from octavo.errors import GenerationError, InvalidRequestError
from octavo.executor.pooling import PoolingProcessor
from octavo.scheduler.step import ChunkResult
from tests.support.pooling_oracles import (
    DOCUMENTS,
    EMBEDDER,
    QUERY,
    RERANKER,
    assert_same_vectors,
    expected_embeddings,
    expected_scores,
)

# These download real models.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def embedder():
    with LLM(EMBEDDER, num_threads=1, hf_overrides={"matryoshka_dimensions": [32, 64]}) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with LLM(RERANKER, num_threads=1) as llm:
        yield llm


def vectors(results):
    return [result.outputs.embedding for result in results]


def scores(results):
    return [result.outputs.score for result in results]


def test_every_form_of_a_prompt_is_embedded(embedder):
    results = embedder.embed(DOCUMENTS)
    assert all(isinstance(result, EmbeddingRequestOutput) and result.finished for result in results)
    assert_same_vectors(vectors(results), expected_embeddings(DOCUMENTS))
    ids = [result.prompt_token_ids for result in results]
    assert vectors(embedder.embed([ids[0], {"prompt": DOCUMENTS[1]}, {"prompt_token_ids": ids[2]}])) == vectors(results)
    for one in (DOCUMENTS[0], ids[0], torch.tensor(ids[0])):
        assert vectors(embedder.embed(one)) == vectors(results[:1])
    (old,) = embedder.encode(DOCUMENTS[0])
    assert old.outputs.data.tolist() == old.outputs.embedding == results[0].outputs.embedding
    assert embedder.embed([]) == []


def test_many_texts_keep_their_order(embedder):
    texts = [str(number) for number in range(530)]
    results = embedder.embed(texts, use_tqdm=False)
    assert_same_vectors(vectors(results[::53] + results[-1:]), expected_embeddings(texts[::53] + texts[-1:]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"truncate_prompt_tokens": 7},
        {"pooling_params": PoolingParams(truncate_prompt_tokens=7)},
        {"tokenization_kwargs": {"truncation": True, "max_length": 7}},
    ],
)
def test_truncation(embedder, arguments):
    expected = expected_embeddings(DOCUMENTS, truncation=True, max_length=7)
    assert_same_vectors(vectors(embedder.embed(DOCUMENTS, **arguments)), expected)


def test_a_text_may_fill_the_context(embedder):
    limit = embedder.model_config.max_model_len
    with pytest.raises(InvalidRequestError, match=f"index 1 .* maximum context length is {limit}"):
        embedder.embed(["short", "word " * limit])
    results = embedder.embed("word " * limit, truncate_prompt_tokens=-1)
    assert_same_vectors(vectors(results), expected_embeddings(["word " * limit], truncation=True, max_length=limit))


def test_each_prompt_has_its_own_dimensions(embedder):
    results = embedder.embed([QUERY] * 3, pooling_params=[PoolingParams(dimensions=size) for size in (32, 64, 384)])
    for vector, size in zip(vectors(results), (32, 64, 384), strict=True):
        assert_same_vectors([vector], torch.nn.functional.normalize(expected_embeddings([QUERY])[:, :size]))


def test_an_embedder_scores_by_cosine(embedder):
    query, documents = expected_embeddings([QUERY])[0], expected_embeddings(DOCUMENTS)
    assert scores(embedder.score(QUERY, DOCUMENTS)) == pytest.approx((documents @ query).tolist(), abs=2e-3)
    expected = (documents * documents.roll(-1, 0)).sum(1).tolist()
    assert scores(embedder.score(DOCUMENTS, DOCUMENTS[1:] + DOCUMENTS[:1])) == pytest.approx(expected, abs=2e-3)


def test_a_cross_encoder_scores_pairs(reranker):
    results = reranker.score(QUERY, DOCUMENTS)
    assert isinstance(results[0], ScoringRequestOutput)
    assert scores(results) == pytest.approx(expected_scores([QUERY] * 3, DOCUMENTS), abs=0.01)
    queries = ["What do horses eat?", QUERY, "Where is Lyon?"]
    expected = expected_scores(queries, DOCUMENTS, truncation=True, max_length=14)
    assert scores(reranker.score(queries, DOCUMENTS, truncate_prompt_tokens=14)) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed([[]]), "empty"),
        (lambda llm: llm.embed([[1], [10**6]]), "index 1 .* outside the model's vocabulary"),
        (lambda llm: llm.embed([[1.5]]), "prompts must be a string"),
        (lambda llm: llm.embed(None), "prompts must be a string"),
        (lambda llm: llm.embed({"prompt": "a", "multi_modal_data": {"image": "b"}}), "prompts must be a string"),
        (lambda llm: llm.embed("\ud800"), "lone surrogate"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=10**4), "at most the model's limit"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=5)), r"one of \[32, 64\]"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(normalize=False)), "pooler-config"),
        (lambda llm: llm.embed("a", pooling_params=[None, None]), "one for each"),
        (lambda llm: llm.encode("a", pooling_task="token_embed"), "pooling_task"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "as many as"),
        (lambda llm: llm.score([1, 2], ["c"]), "not token ids"),
        (lambda llm: llm.generate("a"), "cannot generate text. It can embed texts"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "cannot generate text"),
    ],
)
def test_bad_calls_are_refused(embedder, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(embedder)


def test_a_request_may_normalise_what_the_engine_does_not():
    with LLM(EMBEDDER, num_threads=1, pooler_config={"normalize": False}, hf_overrides={"is_matryoshka": True}) as llm:
        settings = [{"normalize": False}, {"dimensions": 8}, {"normalize": True}]
        raw, cut, unit = vectors(llm.embed([QUERY] * 3, pooling_params=[PoolingParams(**own) for own in settings]))
        with pytest.raises(InvalidRequestError, match="at most 384"):
            llm.embed(QUERY, pooling_params=PoolingParams(dimensions=385))
    assert torch.tensor(raw).norm() > 2
    assert cut == raw[:8]
    assert_same_vectors([unit], expected_embeddings([QUERY]))


def test_a_cross_encoder_does_not_embed(reranker):
    with pytest.raises(InvalidRequestError, match=r"cannot embed texts\. It can score pairs"):
        reranker.embed("a")


def test_a_failure_is_raised_and_the_engine_goes_on(embedder, monkeypatch):
    def fail(self, prepared, model_output):
        return [ChunkResult(error="out of luck") for _ in process_outputs(self, prepared, model_output)]

    process_outputs = PoolingProcessor.process_outputs
    monkeypatch.setattr(PoolingProcessor, "process_outputs", fail)
    with pytest.raises(GenerationError, match="out of luck"):
        embedder.embed(DOCUMENTS)
    monkeypatch.undo()
    assert len(embedder.embed(DOCUMENTS)) == 3
