import asyncio
import base64
import threading

import httpx2
import numpy
import openai
import pytest

from octavo import AsyncLLM, EngineArgs
from tests.support.app import answer_without_http, served_in_process
from tests.support.pooling_oracles import (
    DOCUMENTS,
    EMBEDDER,
    QUERY,
    RERANKER,
    assert_same_vectors,
    expected_embeddings,
    expected_scores,
)
from tests.support.server import running_server

# These download real models.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def embedder():
    with running_server(EMBEDDER, "--task", "embed", "--num-threads", "1") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    engine = AsyncLLM.from_engine_args(EngineArgs(RERANKER, num_threads=1))
    with served_in_process(engine) as server:
        yield server
    engine.shutdown()


def post(server, path, **body):
    return server.client.post(server.url + path, body=body, cast_to=object)


@pytest.mark.parametrize("arguments", [{}, {"encoding_format": "float"}, {"dimensions": 384, "user": "u"}])
def test_the_openai_client_gets_embeddings(embedder, arguments):
    reply = embedder.client.embeddings.create(model=EMBEDDER, input=DOCUMENTS, **arguments)
    assert_same_vectors([item.embedding for item in reply.data], expected_embeddings(DOCUMENTS))
    assert [(item.index, item.object) for item in reply.data] == [(index, "embedding") for index in range(3)]
    assert (reply.object, reply.model) == ("list", EMBEDDER)
    count = sum(post(embedder, "/tokenize", prompt=text)["count"] for text in DOCUMENTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == count


def test_every_form_of_input(embedder):
    ids = post(embedder, "/tokenize", prompt=QUERY)["tokens"]
    for given, count in ((QUERY, 1), (ids, 1), ([ids, ids], 2)):
        reply = embedder.client.embeddings.create(model=EMBEDDER, input=given)
        assert_same_vectors([item.embedding for item in reply.data], expected_embeddings([QUERY] * count))


@pytest.mark.parametrize(("fields", "dtype"), [({}, "<f4"), ({"embed_dtype": "float16", "endianness": "big"}, ">f2")])
def test_base64(embedder, fields, dtype):
    (plain,) = post(embedder, "/v1/embeddings", input=QUERY)["data"]
    (packed,) = post(embedder, "/v1/embeddings", input=QUERY, encoding_format="base64", **fields)["data"]
    assert base64.b64decode(packed["embedding"]) == numpy.array(plain["embedding"], dtype).tobytes()


@pytest.mark.parametrize(
    ("path", "first", "second"),
    [("/score", "text_1", "text_2"), ("/v1/score", "queries", "documents"), ("/score", "data_1", "data_2")],
)
def test_score(reranker, path, first, second):
    reply = post(reranker, path, **{first: QUERY, second: DOCUMENTS})
    assert reply["data"] == [
        {"index": index, "object": "score", "score": pytest.approx(score, abs=0.01)}
        for index, score in enumerate(expected_scores([QUERY] * 3, DOCUMENTS))
    ]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank(reranker, path):
    expected = expected_scores([QUERY] * 3, DOCUMENTS)
    rows = [
        {"index": at, "document": {"text": DOCUMENTS[at]}, "relevance_score": pytest.approx(expected[at], abs=0.01)}
        for at in (1, 2, 0)
    ]
    assert post(reranker, path, query=QUERY, documents=DOCUMENTS)["results"] == rows
    documents = [{"text": text} for text in DOCUMENTS]
    reply = post(reranker, path, query=QUERY, documents=documents, top_n=1, return_documents=False)
    assert reply["results"] == [{"index": 1, "relevance_score": rows[0]["relevance_score"]}]


def test_each_side_of_a_pair_has_its_own_limit(reranker, embedder):
    for server in (reranker, embedder):
        limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3}
        cut = post(server, "/rerank", query=QUERY, documents=DOCUMENTS[1:2], return_documents=False, **limits)
        short = post(server, "/rerank", query="What is", documents=["Paris is the"], return_documents=False)
        assert (cut["results"], cut["usage"]) == (short["results"], short["usage"])


def test_a_job_that_the_model_cannot_do_names_those_it_can(embedder, reranker, tiny):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    generating = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": chat, "/v1/responses": {"input": "a"}}
    embedding = {"/v1/embeddings": {"input": "a"}}
    scoring = {"/score": {"text_1": "a", "text_2": "b"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}
    for server, bodies, ability in (
        (embedder, generating | {"/v1/messages": chat}, "embed texts .*/v1/embeddings.* and score"),
        (reranker, generating | embedding, "score pairs .*/v1/rerank"),
        (tiny, embedding | scoring, "generate text .*/v1/chat/completions"),
    ):
        for path, body in bodies.items():
            with pytest.raises(openai.BadRequestError, match=f"This model cannot .* It can {ability}"):
                post(server, path, **body)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [-1]}, "input"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input"),
        ("/v1/embeddings", {"input": "a " * 600}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 32}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "priority"),
        ("/score", {"text_1": "a"}, "text_2"),
        ("/score", {"text_1": "a", "queries": "a", "text_2": "b"}, "text_1"),
        ("/score", {"queries": ["a", "b"], "items": ["c"]}, "queries"),
        ("/score", {"text_1": "a", "text_2": "b", "activation": False}, "use_activation"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction"),
    ],
)
def test_a_refusal_names_the_field(embedder, path, body, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        post(embedder, path, **body)
    assert refusal.value.param == field


def test_another_model_is_not_found(embedder):
    with pytest.raises(openai.NotFoundError):
        embedder.client.embeddings.create(model="other", input="a")


def test_a_client_that_leaves_aborts_its_requests(reranker, monkeypatch):
    aborted = threading.Event()

    async def never_answer(requests):
        try:
            yield await asyncio.Event().wait()
        finally:
            aborted.set()

    monkeypatch.setattr(reranker.engine, "run", never_answer)
    with pytest.raises(httpx2.ReadTimeout):
        httpx2.post(f"{reranker.url}/score", json={"text_1": "a", "text_2": "b"}, timeout=httpx2.Timeout(60, read=1))
    assert aborted.wait(60)


def test_a_batch_file_gets_the_routes_answer(reranker):
    body = {"query": QUERY, "documents": DOCUMENTS}
    status, reply = answer_without_http(reranker.engine, "/v1/rerank", body)
    assert (status, reply["results"]) == (200, post(reranker, "/v1/rerank", **body)["results"])
    assert answer_without_http(reranker.engine, "/v1/rerank", {})[0] == 400
