"""Several models behind one app."""

import json
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import AsyncLLM, EngineArgs
from octavo.errors import ConfigurationError
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.served_model import ServedModel
from tests.support.admission import GENERATING, TOKENIZING, Hold, ask, assert_refused, finish, start
from tests.support.app import answer_without_http, registry_of, served_in_process
from tests.support.peft_adapters import save_adapter
from tests.support.pooling_models import save_pooling_model
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until

COMPLETIONS = "/v1/completions"
SCORED = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def engines(tiny_llama, tmp_path_factory):
    second, embedder = save_tiny_model(tmp_path_factory.mktemp("second"), seed=1), tmp_path_factory.mktemp("embedder")
    save_pooling_model(embedder)
    arguments = {
        "first": EngineArgs(tiny_llama, num_threads=1),
        "second": EngineArgs(second, num_threads=1, max_model_len=100, enable_lora=True),
        "embedder": EngineArgs(str(embedder), num_threads=1, runner="pooling"),
    }
    with ExitStack() as stack:
        engines = {name: AsyncLLM.from_engine_args(each) for name, each in arguments.items()}
        for engine in engines.values():
            stack.callback(engine.shutdown)
        yield engines


@pytest.fixture(scope="module")
def adapter(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, engines["second"].config.arguments.model)
    return f"tuned={folder}"


@pytest.fixture
def served(engines, adapter):
    second = ServedModel(engines["second"], ServerOptions(served_model_name=["second", "2"], lora_modules=[adapter]))
    embedder = ServedModel(engines["embedder"], ServerOptions(served_model_name=["embedder"]))
    with served_in_process(
        engines["first"], second, embedder, served_model_name=["first"], max_num_queued_reqs=1
    ) as running:
        yield running


def ask_json(served, path, body=None):
    reply = ask(served, path, body)
    assert reply.status == 200, reply.text
    return json.loads(reply.text)


def test_each_model_answers_as_it_does_alone(served, engines):
    alone = {
        name: answer_without_http(engines[name], COMPLETIONS, SCORED)[1]["choices"] for name in ("first", "second")
    }
    assert alone["first"] != alone["second"]
    for name, owner in [("first", "first"), ("second", "second"), ("2", "second"), (None, "first")]:
        reply = ask_json(served, COMPLETIONS, {**SCORED, "model": name})
        assert (reply["model"], reply["choices"]) == (owner, alone[owner])
    tuned = ask_json(served, COMPLETIONS, {**SCORED, "model": "tuned"})
    assert tuned["model"] == "tuned" and tuned["choices"] not in alone.values()
    body = {"input": "Hello", "model": "embedder"}
    _, embedded = answer_without_http(engines["embedder"], "/v1/embeddings", {"input": "Hello"})
    assert ask_json(served, "/v1/embeddings", body)["data"] == embedded["data"]


def test_every_route_uses_the_model_that_the_request_names(served, engines, monkeypatch):
    for path, body in GENERATING.items():
        assert ask_json(served, path, {**body, "model": "2"})["model"] == "second"
    assert ask_json(served, "/tokenize", {"prompt": "a", "model": "second"})["max_model_len"] == 100
    # The tiny models have one vocabulary, so this tokenizer is made to differ.
    monkeypatch.setattr(engines["second"].text_tokenizer, "decode", str)
    assert ask_json(served, "/detokenize", {"tokens": [90], "model": "second"}) == {"prompt": "[90]"}
    for path, body in {**GENERATING, **TOKENIZING, "/v1/embeddings": {"input": "a"}}.items():
        assert_refused(ask(served, path, {**body, "model": "third"}), path, 404, "first, second, 2, tuned, embedder.")


def test_the_list_and_the_metrics_cover_every_model(served):
    listed = {model.id: model.parent for model in served.client.models.list()}
    assert listed == {"first": None, "second": None, "2": None, "tuned": "second", "embedder": None}
    assert served.client.models.retrieve("tuned").max_model_len == 100
    ask_json(served, COMPLETIONS, {**SCORED, "model": "second", "ignore_eos": True})

    def generated():
        families = text_string_to_metric_families(ask(served, "/metrics").text)
        [family] = [family for family in families if family.name == "vllm:generation_tokens"]
        return {sample.labels["model_name"]: sample.value for sample in family.samples}

    wait_until(lambda: generated() == {"first": 0, "second": 4, "embedder": 0})


def test_the_models_have_one_queue(served, monkeypatch):
    with Hold(monkeypatch, served.engine, "prepare") as hold:
        held = start(served, COMPLETIONS, SCORED)
        wait_until(lambda: hold.calls)
        assert_refused(ask(served, COMPLETIONS, {**SCORED, "model": "second"}), COMPLETIONS, 503, "queue is full")
    assert finish(held).status == 200


def test_the_health_check_covers_every_model(served, engines, monkeypatch):
    assert ask(served, "/health").status == 200
    monkeypatch.setattr(engines["second"]._thread, "_stop_message", "The engine has stopped.")
    assert ask(served, "/health").status == 503


def test_two_models_cannot_have_one_name(engines):
    second = ServedModel(engines["second"], ServerOptions(served_model_name=["b", "a"]))
    with pytest.raises(ConfigurationError, match="Two models have the name 'a'"):
        registry_of(engines["first"], second, served_model_name=["a"])
