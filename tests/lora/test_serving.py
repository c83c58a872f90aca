import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import openai
import pytest

from octavo import AsyncLLM, EngineArgs, SamplingParams
from octavo.cli import serve
from octavo.cli.command_line import CommandParser
from octavo.cli.loading import running_models
from octavo.cli.main import main
from octavo.errors import OctavoError
from octavo.executor import startup
from octavo.lora.request import LoRARequest
from octavo.server.serving.options import ServerOptions
from tests.support import admission
from tests.support.app import served_in_process
from tests.support.logits import random_token_ids, transformers_logprobs
from tests.support.waiting import wait_until

SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
PROMPT = random_token_ids(40)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama, enable_lora=True, num_threads=1))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def server(engine, adapters):
    as_json = json.dumps({"name": "org/patterned", "path": adapters["patterned"].path, "base_model_name": "org/base"})
    modules = [f"plain={adapters['plain'].path}", as_json]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWITCH, "True")
        with served_in_process(engine, served_model_name=["base"], lora_modules=modules) as running:
            yield running


def post(server, route, **body):
    return httpx2.post(server.url + route, content=json.dumps(body), headers={"content-type": "application/json"})


def assert_serves(server, name, oracle):
    reply = server.client.completions.create(
        model=name, prompt=PROMPT, max_tokens=4, temperature=0, logprobs=0, extra_body={"return_token_ids": True}
    )
    (choice,) = reply.choices
    best = transformers_logprobs(oracle, PROMPT + choice.token_ids)[len(PROMPT) - 1 : -1].max(1)
    assert (reply.model, choice.token_ids) == (name, best.indices.tolist())
    assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_the_model_of_a_request_picks_its_adapter(server, oracles):
    served = {"base": oracles[None], "plain": oracles["plain"], "org/patterned": oracles["patterned"]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: assert_serves(server, name, served[name]), served))
    with pytest.raises(openai.NotFoundError, match="base, plain, org/patterned"):
        server.client.completions.create(model="absent", prompt="a")


def test_every_route_takes_an_adapter(server, llm, adapters):
    client, shared = server.client, {"model": "plain", "temperature": 0}
    outputs = llm.chat([HELLO] * 2, SamplingParams(temperature=0, max_tokens=16), False, [adapters["plain"], None])
    text, base_text = (output.outputs[0].text for output in outputs)
    assert text != base_text
    chat = client.chat.completions.create(messages=HELLO, max_tokens=16, **shared)
    assert (chat.model, chat.choices[0].message.content) == ("plain", text)
    chunks = list(client.chat.completions.create(messages=HELLO, max_tokens=16, stream=True, **shared))
    assert {chunk.model for chunk in chunks} == {"plain"}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    response = client.responses.create(input="Hello", max_output_tokens=16, **shared)
    assert (response.model, response.output_text) == ("plain", text)
    message = post(server, "/v1/messages", messages=HELLO, max_tokens=16, **shared).json()
    assert (message["model"], message["content"][0]["text"]) == ("plain", text)
    tokens = post(server, "/tokenize", model="plain", prompt="Hello").json()["tokens"]
    assert post(server, "/detokenize", model="plain", tokens=tokens).json() == {"prompt": "Hello"}


def test_the_list_of_models(server, adapters):
    gpus = server.client.models.list().data
    assert [(gpu.id, gpu.parent) for gpu in gpus] == [
        ("base", None),
        ("plain", "base"),
        ("org/patterned", "org/base"),
    ]
    assert server.client.models.retrieve("plain").root == gpus[1].root == adapters["plain"].path


def test_a_load_that_has_begun_outlives_its_client(server, adapters, monkeypatch):
    body = {"lora_name": "left", "lora_path": adapters["plain"].path}
    with admission.Hold(monkeypatch, server.engine.adapters, "load") as hold:
        client = admission.start(server, "/v1/load_lora_adapter", body)
        wait_until(lambda: hold.calls)
        client.close()
        wait_until(lambda: admission.is_idle(server))
    assert post(server, "/v1/unload_lora_adapter", lora_name="left").status_code == 200


def test_loading_replacing_and_unloading(server, adapters, oracles, tmp_path):
    def load(path, name="new", **more):
        return post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)

    folder = Path(shutil.copytree(adapters["attention"].path, tmp_path / "adapter"))
    assert load(folder).text == "Success: LoRA adapter 'new' added successfully."
    assert_serves(server, "new", oracles["attention"])
    shutil.copytree(adapters["stabilized"].path, folder, dirs_exist_ok=True)
    assert_serves(server, "new", oracles["stabilized"])

    (folder / "adapter_config.json").write_text("{")
    with pytest.raises(openai.BadRequestError, match="adapter_config") as refusal:
        server.client.completions.create(model="new", prompt="a")
    assert refusal.value.param == "model"
    plain = adapters["plain"].path
    assert load(plain, load_inplace=True).status_code == 200
    for reply, status, field in [
        (load(plain), 400, "lora_name"),
        (load(plain, "base"), 400, "lora_name"),
        (load(plain, ""), 400, "lora_name"),
        (load(plain, "\ud800"), 400, "lora_name"),
        (load(folder, load_inplace=True), 400, "lora_path"),
        (load(tmp_path / "absent", "other"), 404, "lora_path"),
        (post(server, "/v1/unload_lora_adapter", lora_name="base"), 404, "lora_name"),
    ]:
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, field)
    assert_serves(server, "new", oracles["plain"])

    with server.client.completions.create(
        model="new", prompt=PROMPT, max_tokens=300, stream=True, extra_body={"ignore_eos": True}
    ) as running:
        next(running)
        assert post(server, "/v1/unload_lora_adapter", lora_name="new").status_code == 200
        assert list(running)[-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="new", prompt="a")
    assert [gpu.id for gpu in server.client.models.list()] == ["base", "plain", "org/patterned"]


def test_the_routes_are_off_by_default(engine, adapters, monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    with served_in_process(engine) as server:
        for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
            reply = post(server, route, lora_name="new", lora_path=adapters["plain"].path)
            assert reply.status_code == 404
            assert SWITCH in reply.text
        assert len(server.client.models.list().data) == 1


def test_the_forms_of_the_flag(tmp_path):
    def read(*flags):
        options = CommandParser("serve", "", serve.GROUPS).read(["model", "--enable-lora", *flags])
        return list(options.build(ServerOptions).adapters(options.build(EngineArgs)).values())

    expected = [LoRARequest("a", 1, "/x=y"), LoRARequest("b", 2, "/z", "c")]
    assert read("--lora-modules", "a=/x=y", '{"name": "b", "path": "/z", "base_model_name": "c"}') == expected
    config = tmp_path / "config.yaml"
    config.write_text("lora-modules:\n- {name: a, path: /x=y}\n- {name: b, path: /z, base_model_name: c}")
    assert read("--config", str(config)) == expected


@pytest.mark.parametrize(
    ("modules", "enable_lora", "message"),
    [
        (["a=/absent"], False, "needs --enable-lora"),
        (["a=/absent"], True, "no such folder"),
        (["base=/absent"], True, "the model's name"),
        (["a=/x", "a=/y"], True, "twice"),
        (["/x"], True, "name=path"),
        (['{"name": "a"'], True, "not JSON"),
        (['{"name": "a", "path": "/x", "rank": "4"}'], True, "only other key"),
    ],
)
def test_a_faulty_flag_is_refused_before_the_weights_load(tiny_llama, monkeypatch, modules, enable_lora, message):
    monkeypatch.setattr(startup, "start_executors", lambda plan: pytest.fail("the weights were loaded"))
    arguments = EngineArgs(tiny_llama, enable_lora=enable_lora)
    with (
        pytest.raises(OctavoError, match=message),
        running_models(arguments, ServerOptions(served_model_name=["base"], lora_modules=modules)),
    ):
        pass


def test_a_batch_file_names_adapters_and_can_be_resumed(tiny_llama, adapters, oracles, tmp_path):
    body = {"model": "plain", "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body})
    )
    flags = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--enable-lora"]
    for _ in range(2):
        assert not main(["run-batch", tiny_llama, *flags, "--lora-modules", f"plain={adapters['plain'].path}"])
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    expected = transformers_logprobs(oracles["plain"], PROMPT)[-1].max()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([float(expected)], abs=1e-4)
