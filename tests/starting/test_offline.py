import json
import logging
import os
import socket
import subprocess
import sys
import threading

import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file

from octavo import LLM, SamplingParams
from octavo.checkpoints import hub as client
from octavo.lora.request import LoRARequest
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.hub import HANG
from tests.support.images import data_url
from tests.support.peft_adapters import save_adapter
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.server import PATIENCE_SECONDS, Server, connect
from tests.support.tiny_models import save_tiny_model
from tests.support.vision_models import image_question

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def generate(model, adapter=None, **arguments):
    with LLM(model, enable_lora=adapter is not None, **arguments) as llm:
        request = adapter and LoRARequest("x", 1, adapter)
        return llm.generate("Hello", GREEDY, lora_request=request, use_tqdm=False)[0].outputs[0].token_ids


def embed(model):
    with LLM(model) as llm:
        return llm.embed("Hello", use_tqdm=False)[0].outputs.embedding


def look(model):
    with LLM(model) as llm:
        return llm.chat(image_question(Image.new("RGB", (56, 56))), GREEDY, use_tqdm=False)[0].outputs[0].token_ids


USES = {
    "safetensors": lambda: generate("a/sharded"),
    "gguf": lambda: generate("a/gguf:Q4_K_M"),
    "tokenizer": lambda: generate("a/gguf:Q4_K_M", tokenizer="a/llama"),
    "vision": lambda: look("a/vision"),
    "embedder": lambda: embed("a/embedder"),
    "adapter": lambda: generate("a/llama", "a/adapter"),
    "fallback": lambda: generate("a/llama", model_impl="transformers"),
    "commit": lambda: generate("a/llama", revision="c" * 40),
}


@pytest.fixture(scope="module")
def repositories(tmp_path_factory, tiny_llama, tiny_vision_model):
    root = tmp_path_factory.mktemp("repositories")
    (root / "gguf").mkdir()
    save_gguf(
        root / "gguf" / "m-Q4_K_M.gguf",
        tiny_model(hidden_size=256, intermediate_size=256, head_dim=128, num_attention_heads=2),
        "Q4_K",
    )
    save_gguf(root / "gguf" / "m-Q8_0.gguf", tiny_model())
    save_pooling_model(root / "embedder")
    dense = {"in_features": 72, "out_features": 8, "bias": False}
    write_modules(root / "embedder", ("Pooling", {"pooling_mode_mean_tokens": True}), ("Dense", dense))
    save_file({"linear.weight": torch.eye(8, 72)}, root / "embedder" / "2_Dense" / "model.safetensors")
    save_tiny_model(root / "sharded", shard_size="200KB")
    save_adapter(root / "adapter", tiny_llama)
    return {"a/vision": tiny_vision_model("qwen2_vl")} | {f"a/{folder.name}": folder for folder in root.iterdir()}


@pytest.fixture
def hub(hub, repositories, monkeypatch):
    hub.repositories |= repositories
    # So that a start which waits for the Hub's own time limit never ends.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 3600)
    monkeypatch.setattr(client, "_CACHED_TIMEOUT_SECONDS", 0.05)
    return hub


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_a_cached_model_starts_when_the_hub_hangs_or_is_gone(hub, use, caplog):
    expected = USES[use]()
    hub.fail(HANG)
    assert USES[use]() == expected
    hub.stop()
    assert USES[use]() == expected
    assert "using the cached files of a/" in caplog.text


def test_a_hub_that_fails_or_a_name_server_that_hangs_is_passed_over(hub, monkeypatch):
    expected = generate("a/llama")
    for status in (401, 429, 500):
        hub.fail(status)
        assert generate("a/llama") == expected
    released = threading.Event()

    def never_resolve(*arguments, **options):
        released.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never_resolve)
    try:
        assert generate("a/llama") == expected
        # The first silence has told enough.
        monkeypatch.setattr(client, "_CACHED_TIMEOUT_SECONDS", 3600)
        assert generate("a/llama") == expected
    finally:
        released.set()


def test_a_slow_hub_is_awaited_for_what_the_cache_lacks(hub, monkeypatch):
    generate("a/gguf:Q4_K_M")
    has_given_up, ask = threading.Event(), client.HfApi.model_info
    monkeypatch.setattr(client.logger, "warning", lambda *arguments: has_given_up.set())
    monkeypatch.setattr(client.HfApi, "model_info", lambda *a, **k: has_given_up.wait() and ask(*a, **k))
    generate("a/gguf:Q8_0")
    assert hub.downloads == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]


def test_a_new_commit_replaces_the_cached_one_only_once_it_is_whole(hub, refusal, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(client, "_CACHED_TIMEOUT_SECONDS", PATIENCE_SECONDS)
    old = generate("a/llama")
    hub.repositories["a/llama"], hub.commit = save_tiny_model(tmp_path / "new", seed=1), "d" * 40
    hub.fail(401, "GatedRepo", on="/resolve/")
    with caplog.at_level(logging.WARNING):
        assert generate("a/llama") == old
    assert "because it is gated" in caplog.text
    hub.fail(500, on="safetensors")
    assert "answered 500" in refusal("a/llama")
    hub.fail(500)
    assert generate("a/llama") == old
    hub.failing = None
    new = generate("a/llama")
    hub.stop()
    assert generate("a/llama") == new != old


def test_a_read_only_cache_keeps_to_its_commit(hub, monkeypatch, caplog):
    monkeypatch.setattr(client, "_CACHED_TIMEOUT_SECONDS", PATIENCE_SECONDS)
    expected = generate("a/gguf:Q8_0")
    hub.commit = "d" * 40
    monkeypatch.setattr(os, "access", lambda path, mode, **options: not mode & os.W_OK)
    assert generate("a/gguf:Q8_0") == expected
    assert "cannot be written" in caplog.text and not list(hub.cache.rglob(hub.commit))


def test_an_empty_reference_is_no_cached_model(hub):
    expected = generate("a/llama")
    (hub.cache / "models--a--llama" / "refs" / "main").write_text("")
    assert generate("a/llama") == expected
    hub.stop()
    assert generate("a/llama") == expected


@pytest.mark.slow
def test_the_hub_hears_only_of_the_model(hub, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    generate("a/llama", model_impl="transformers")
    assert hub.requests
    for path, agent in hub.requests:
        assert path == "/api/models/a/llama" or path.startswith("/a/llama/resolve/")
        assert "torch" not in agent and "agent" not in agent


# The hook stops what it sees, so even a failing run sends nothing.
WATCHED = """
import json, sys

def watch(event, arguments):
    names = ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")
    if event.removeprefix("socket.") in names and (event, arguments[0]) != ("socket.getaddrinfo", "127.0.0.1"):
        print("network:", event, arguments, flush=True)
        raise OSError("No network.")

sys.addaudithook(watch)
from octavo import LLM
from octavo.cli.main import main

for model, arguments in json.loads(sys.argv[1]):
    LLM(model, **arguments).close()
main(["serve", *sys.argv[2:], "--host", "127.0.0.1", "--port", "0"])
"""


@pytest.mark.slow
def test_local_models_open_no_connection_and_resolve_no_name(hub, repositories, tiny_llama, tmp_path):
    others = [
        (f"{repositories['a/gguf']}:Q8_0", {"tokenizer": tiny_llama}),
        (str(repositories["a/embedder"]), {}),
        (save_tiny_model(tmp_path / "olmo", "olmo"), {}),
    ]
    command = [sys.executable, "-c", WATCHED, json.dumps(others), str(repositories["a/vision"])]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    server = Server(process)
    try:
        with connect(server.wait_for_log(r"serving on (\S+)")[1]) as openai:
            image = {"type": "image_url", "image_url": {"url": data_url(Image.new("RGB", (56, 56)))}}
            reply = openai.chat.completions.create(
                model=str(repositories["a/vision"]),
                messages=[{"role": "user", "content": [image]}],
                max_tokens=2,
                response_format={"type": "json_object"},
            )
        assert reply.usage.completion_tokens == 2
        process.terminate()
        server.wait_for_log(None)
    finally:
        process.kill()
        process.wait()
    assert [line for line in server.log if "network:" in line] == []
