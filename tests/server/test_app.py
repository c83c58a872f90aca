"""What a client cannot see from outside. The app runs under uvicorn, on an engine that the test can reach."""

import dataclasses
import http.client
import json
import math
import shutil
from contextlib import aclosing, closing
from pathlib import Path

import openai
import pytest

from octavo import AsyncLLM, EngineArgs
from octavo.errors import GenerationError
from tests.support.app import served_in_process
from tests.support.waiting import wait_until

CONTEXT = 50_000
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    folder = Path(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("served") / "model"))
    defaults = {"do_sample": True, "top_k": 1, "temperature": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    arguments = EngineArgs(
        str(folder), hf_overrides={"max_position_embeddings": CONTEXT}, max_num_seqs=3, num_threads=1
    )
    template = "{{ greeting }}{{ messages[0].content }}{% if add_generation_prompt %}!{% endif %}"
    engine = AsyncLLM.from_engine_args(arguments, chat_template=template)
    with served_in_process(engine, served_model_name=["tiny"]) as running:
        yield running
    engine.shutdown()


def change_outputs(monkeypatch, engine, change):
    run = engine.run

    async def changed_run(requests):
        async with aclosing(run(requests)) as outputs:
            async for output in outputs:
                change(output)
                yield output

    monkeypatch.setattr(engine, "run", changed_run)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_client_that_leaves_aborts_its_request_running_or_queued(served, monkeypatch, stream, n):
    def load():
        return served.client.get(f"{served.url}/load", cast_to=object)["server_load"]

    def start(choices):
        connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
        body = {"messages": HELLO, "ignore_eos": True, "stream": stream, "n": choices}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        return closing(connection)

    finished = []
    change_outputs(monkeypatch, served.engine, lambda output: finished.append(output.finished))
    with start(3):
        wait_until(lambda: load() == 3)
        with start(n):
            wait_until(lambda: load() == 3 + n)
        wait_until(lambda: load() <= 3)
    wait_until(lambda: load() == 0)
    assert not any(finished)
    assert served.engine.stats().cache_usage == 0


def test_unset_fields_take_the_models_defaults(served):
    def sample(**fields):
        reply = served.client.completions.create(
            model="tiny", prompt="Hello", n=4, seed=1, extra_body={"return_token_ids": True, **fields}
        )
        return {tuple(choice.token_ids) for choice in reply.choices}

    assert len(sample()) == len(sample(top_k=None)) == 1
    assert len(sample(top_k=0)) > 1


def test_template_options_reach_the_template(served):
    def prompt(**fields):
        body = {"return_token_ids": True, **fields}
        reply = served.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=1, extra_body=body)
        return served.engine.text_tokenizer.decode(reply.prompt_token_ids)

    assert prompt() == "Hello!"
    assert prompt(chat_template_kwargs={"greeting": "Oh, "}, add_generation_prompt=False) == "Oh, Hello"


def test_infinite_logprobs_are_valid_json(served, monkeypatch):
    def make_impossible(output):
        for position in output.outputs[0].logprobs:
            for token_id, entry in position.items():
                position[token_id] = dataclasses.replace(entry, logprob=-math.inf)

    change_outputs(monkeypatch, served.engine, make_impossible)
    fields = {"model": "tiny", "max_tokens": 1}
    reply = served.client.completions.create(prompt="a", logprobs=1, **fields)
    assert reply.choices[0].logprobs.token_logprobs == [-9999]
    *_, last = served.client.chat.completions.create(messages=HELLO, logprobs=True, stream=True, **fields)
    assert last.choices[0].logprobs.content[0].logprob == -9999


@pytest.mark.parametrize(
    ("error", "words"), [(GenerationError("NaN logits"), "NaN logits"), (KeyError("private"), "Its log")]
)
def test_failure_while_running_reaches_the_client(served, monkeypatch, error, words):
    def fail(output):
        raise error

    change_outputs(monkeypatch, served.engine, fail)
    with pytest.raises(openai.InternalServerError, match=words):
        served.client.completions.create(model="tiny", prompt="a")
    stream = served.client.completions.create(model="tiny", prompt="a", stream=True)
    with pytest.raises(openai.APIError, match=words):
        list(stream)


def test_stopped_engine_is_a_503(served, monkeypatch):
    monkeypatch.setattr(served.engine._thread, "_stop_message", "The engine has stopped.")
    with pytest.raises(openai.InternalServerError) as refusal:
        served.client.completions.create(model="tiny", prompt="a", stream=True)
    with pytest.raises(openai.InternalServerError) as health:
        served.client.get(f"{served.url}/health", cast_to=object)
    assert refusal.value.status_code == health.value.status_code == 503
