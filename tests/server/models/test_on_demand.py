"""Real models in a folder and in the Hugging Face cache, as `octavo serve`, `list` and `pull` find them."""

import gc
import json
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import ollama
import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import AsyncLLM, EngineArgs
from octavo.cli.loading import make_catalog, make_planner, models_on_demand
from octavo.cli.main import main, parse
from octavo.cli.model_settings import ServerModels
from octavo.errors import ConfigurationError
from octavo.executor.worker import Worker
from octavo.server.models.planning import PROCESS_BYTES
from tests.support.admission import ask, assert_refused
from tests.support.app import answer_without_http, serving
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.hub import running_hub
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.tiny_models import save_tiny_model, tiny_tokenizer
from tests.support.waiting import wait_until

COMPLETIONS = "/v1/completions"
SCORED = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_llama, folder / "chat")
    (folder / "maker" / "coder-GGUF").mkdir(parents=True)
    save_gguf(folder / "maker" / "coder-GGUF" / "coder-Q8_0.gguf", tiny_model(), tokenizer=tiny_tokenizer())
    save_pooling_model(folder / "embedder")
    write_modules(folder / "embedder", ("Pooling", {"pooling_mode_mean_tokens": True}))
    return folder


CODER = "maker/coder-GGUF/coder-Q8_0"
PATHS = {"chat": "chat", "embedder": "embedder", CODER: f"{CODER}.gguf"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    with running_hub(tmp_path, monkeypatch) as hub:
        yield hub


def offer(*flags, is_private=True):
    return ServerModels.read(parse(["serve", "--num-threads", "1", *map(str, flags)]), is_private=is_private)


@contextmanager
def started(*flags):
    with models_on_demand(offer(*flags)) as registry, serving(registry) as served:
        served.registry = registry
        yield served


def ask_json(served, path, body=None):
    reply = ask(served, path, body)
    assert reply.status == 200, reply.text
    return json.loads(reply.text)


def cards(served, key):
    return {card["id"]: card[key] for card in ask_json(served, "/v1/models")["data"]}


def metric(served, name):
    families = text_string_to_metric_families(ask(served, "/metrics").text)
    return {s.labels["model_name"]: s.value for family in families for s in family.samples if s.name == name}


def request_for(name, number=0):
    if name == "embedder":
        return "/v1/embeddings", {"input": f"Snow is white {number}"}
    return COMPLETIONS, {**SCORED, "prompt": f"Hello {number}", "temperature": number % 2, "seed": number}


@pytest.mark.slow
def test_with_memory_for_two_of_three_every_answer_is_that_of_a_server_with_one(folder, monkeypatch):
    asked = [(name, number) for number in range(20) for name in PATHS]
    expected = {}
    for name, path in PATHS.items():
        engine = AsyncLLM.from_engine_args(EngineArgs(folder / path, num_threads=1))
        for number in range(20):
            _, body = answer_without_http(engine, *request_for(name, number))
            expected[name, number] = body.get("choices") or body["data"]
        engine.shutdown()
    models = offer("--models-dir", folder)
    sizes = sorted(model.entry.memory_bytes for model in make_catalog(models, make_planner(models), ()).check())
    running, most_running, run = set(), [0], Worker.run

    def counted_run(worker, model_input):
        running.add(worker)
        most_running[0] = max(most_running[0], len(running))
        try:
            return run(worker, model_input)
        finally:
            running.discard(worker)

    monkeypatch.setattr(Worker, "run", counted_run)
    monkeypatch.setattr("octavo.server.models.manager._free_memory", lambda: None)
    with started("--models-dir", folder, "--memory-limit", PROCESS_BYTES + sum(sizes[1:])) as served:

        def answer(case):
            path, body = request_for(*case)
            reply = ask_json(served, path, {**body, "model": case[0]})
            assert reply["model"] == case[0] and len(served.registry.loaded()) <= 2
            return reply.get("choices") or reply["data"]

        with ThreadPoolExecutor(8) as clients:
            assert dict(zip(asked, clients.map(answer, asked), strict=True)) == expected
        assert sum(metric(served, "octavo:model_loads_total").values()) > 3
        wait_until(lambda: metric(served, "vllm:request_params_n_count") == dict.fromkeys(PATHS, 20))
    assert most_running == [1]


def test_a_model_loads_on_demand_and_leaves_nothing_behind(folder):
    with started("--models-dir", folder) as served, ollama.Client(served.url) as client:
        assert cards(served, "status") == dict.fromkeys(PATHS, "unloaded")
        assert cards(served, "capabilities")["embedder"] == ["embedding", "rerank"]
        assert str(folder) not in ask(served, "/v1/models").text + ask(served, "/api/tags").text
        assert client.show(CODER).details.format == "gguf" and not client.ps().models
        threads = set(threading.enumerate())
        assert client.generate("CHAT:latest", keep_alive="1h").done_reason == "load"
        ask_json(served, COMPLETIONS, {**SCORED, "model": "chat"})
        engine = served.registry.get("chat").model.engine
        assert engine.config.max_model_len == cards(served, "max_model_len")["chat"]
        parts = [weakref.ref(engine), weakref.ref(engine.text_tokenizer), weakref.ref(engine._thread._engine)]
        del engine
        (running,) = client.ps().models
        assert running.model == "chat" and 3500 < running.expires_at.timestamp() - time.time() <= 3600
        assert metric(served, "octavo:model_loaded") == {"chat": 1}
        assert client.generate("chat", keep_alive=0).done_reason == "unload"
        wait_until(lambda: gc.collect() is not None and not any(part() for part in parts))
        left = {thread.name for thread in set(threading.enumerate()) - threads}
        assert not left & {"octavo-engine", "octavo-watchdog", "octavo-outputs"}
        assert ask(served, "/health").status == 200 and not client.ps().models


def test_prefixes_on_disk_outlast_an_unload_and_keep_no_model_out(folder, tmp_path):
    flags = ("--models-dir", folder, "--prefix-cache-dir", tmp_path / "prefixes")
    body = {**SCORED, "model": "chat", "prompt": list(range(3, 103))}
    with started(*flags, "--idle-timeout", "0") as served:
        first = ask_json(served, COMPLETIONS, body)
        wait_until(lambda: not served.registry.loaded())
        second = ask_json(served, COMPLETIONS, body)
    assert first["choices"] == second["choices"] and second["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    with started(*flags, "--backend", "reference") as served:
        ask_json(served, COMPLETIONS, body)


def test_a_name_reads_no_path_and_downloads_nothing(folder, hub, tiny_llama):
    hub.repositories["a/llama"] = tiny_llama
    with started("--models-dir", folder) as served:
        for name in (tiny_llama, "a/llama", "hf.co/a/llama:Q4_K_M", "../chat", str(folder / "chat"), None):
            reply = ask(served, COMPLETIONS, {**SCORED, "model": name})
            assert_refused(reply, COMPLETIONS, 404, f"This server has: chat, embedder, {CODER}.")
        assert "octavo pull" in ask(served, "/api/pull", {"model": "a/llama"}).text
        assert ask_json(served, "/api/pull", {"model": "chat"}) == {"status": "success"}
    assert not hub.requests


def test_a_repository_s_code_never_runs_and_a_broken_model_harms_no_other(tiny_llama, tmp_path):
    folder, mark = tmp_path / "models", tmp_path / "ran"
    for name in ("good", "custom", "cut"):
        shutil.copytree(tiny_llama, folder / name)
    (folder / "custom" / "code.py").write_text(f"open({str(mark)!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.A", "AutoModelForCausalLM": "code.B"}}
    (folder / "custom" / "config.json").write_text(json.dumps(config))
    (folder / "junk.gguf").write_bytes(b"GGUF")
    with started(tiny_llama, "--trust-remote-code", "--models-dir", folder) as served:
        assert cards(served, "status") == {tiny_llama: "loaded", "cut": "unloaded", "good": "unloaded"}
        assert_refused(ask(served, COMPLETIONS, {**SCORED, "model": "custom"}), COMPLETIONS, 404, "cannot run it")
        # With its size and time as they were, only the load finds the damage.
        weights = folder / "cut" / "model.safetensors"
        status = weights.stat()
        weights.write_bytes(bytes(status.st_size))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        reply = ask(served, COMPLETIONS, {**SCORED, "model": "cut"})
        assert_refused(reply, COMPLETIONS, 500, "Loading the model cut failed")
        assert str(folder) not in reply.text
        ask_json(served, COMPLETIONS, {**SCORED, "model": "good"})
        weights.touch()
        shutil.rmtree(folder / "good")
        assert list(cards(served, "status")) == [tiny_llama]
        wait_until(lambda: len(served.registry.loaded()) == 1)
    assert not mark.exists()


def test_what_is_pulled_is_listed_and_offered_without_a_restart(folder, hub, capsys):
    for tag in ("Q4_K_M", "Q8_0"):
        shutil.copy(folder / PATHS[CODER], hub.folder / f"b-{tag}.gguf")
    with started() as served:
        assert_refused(ask(served, COMPLETIONS, SCORED), COMPLETIONS, 404, "octavo pull")
        assert main(["pull", "hf.co/a/b"]) == 0 and hub.downloads == ["b-Q4_K_M.gguf"]
        hub.commit = "d" * 40
        assert main(["pull", "hf.co/a/b:Q8_0"]) == 0
        hub.requests.clear()
        for name, own in {"hf.co/a/b:q8_0": "a/b:Q8_0", "a/b:Q4_K_M": "a/b:Q4_K_M"}.items():
            assert ask_json(served, COMPLETIONS, {**SCORED, "model": name})["model"] == own
        assert ask_json(served, "/v1/models/hf.co/a/b")["root"] == "a/b:Q4_K_M"
    capsys.readouterr()
    assert main(["list", "--max-model-len", "1000"]) == 0 == main(["list", "--memory-limit", "100M"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["a/b:Q4_K_M", "0.2", "MiB", "gguf,", "Q8_0", "1,000", lines[1][6], "MiB", "yes"]
    assert lines[4][-1] == "no" and "--memory-limit" in lines[-1]
    assert not hub.requests


def test_a_config_file_lists_models_with_their_own_flags(folder, hub, tiny_llama, tmp_path):
    hub.repositories["a/llama"] = tiny_llama
    config = tmp_path / "server.yaml"
    config.write_text(
        "max-model-len: 4K\nidle-timeout: 0\nhf-cache-models: false\nmodels:\n"
        "  - model: a/llama\n    aliases: [small, gpt-4o]\n    max-model-len: 100\n"
        f"  - {folder / PATHS[CODER]}\n"
    )
    with started("--config", config) as served:
        assert cards(served, "max_model_len") == {"a/llama": 100, "small": 100, "gpt-4o": 100, "coder-Q8_0": 2048}
        assert cards(served, "alias_of")["small"] == "a/llama" and "model.safetensors" in hub.downloads
        hub.requests.clear()
        hub.commit = "d" * 40
        assert ask_json(served, COMPLETIONS, {**SCORED, "model": "gpt-4o"})["model"] == "a/llama"
        assert ask_json(served, COMPLETIONS, {**SCORED, "model": str(folder / PATHS[CODER])})["model"] == "coder-Q8_0"
        wait_until(lambda: not served.registry.loaded())
    assert not hub.requests


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models: a", "line 1, key `models` must be a list"),
        ("models:\n  - aliases: [a]", "line 2: this entry of `models` names no model"),
        ("models:\n  - model: a\n    port: 1", "line 3, key `port`: It is for the whole server"),
        ("models:\n  - model: a\n    ctx-size: 1", "line 3, key `ctx-size`: .* Use --max-model-len"),
        ("models:\n  - model: a\n    block-size: 3", "line 3, key `block-size`: block_size must be"),
        ("tokenizer: a", "--tokenizer is for one model"),
        ("models-dir: /no/such/folder", "line 1, key `models-dir`: --models-dir must be a folder"),
    ],
)
def test_a_fault_in_the_list_is_named_with_its_line(tmp_path, text, words):
    (tmp_path / "server.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=words):
        offer("--config", tmp_path / "server.yaml")


def test_the_cache_is_offered_to_other_machines_only_when_asked_for(folder):
    assert offer().has_cache and offer("--hf-cache-models", is_private=False).has_cache
    assert not offer("--models-dir", folder, is_private=False).has_cache
    assert offer("m").is_permanent and not offer("m", "--idle-timeout", "1").is_permanent
    with pytest.raises(ConfigurationError, match="--api-key, or --hf-cache-models"):
        offer(is_private=False)


@pytest.mark.parametrize(
    ("address", "flags", "is_private"),
    [("127.0.0.1", [], True), ("0.0.0.0", [], False), ("0.0.0.0", ["--api-key", "k"], True)],
)
def test_the_bound_address_and_the_key_say_who_can_reach_the_server(monkeypatch, address, flags, is_private):
    @contextmanager
    def reserve(host, port):
        yield SimpleNamespace(getsockname=lambda: (address, port))

    def stop(models):
        raise ConfigurationError("The cache would be offered.")

    monkeypatch.setattr("octavo.cli.serve.reserve", reserve)
    monkeypatch.setattr("octavo.cli.serve.models_on_demand", stop)
    assert main(["serve", *flags]) == (1 if is_private else 2)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_downloaded(hub, tiny_llama):
    hub.repositories["a/llama"] = tiny_llama
    with pytest.raises(ConfigurationError, match=r"Cannot serve a/llama.*--memory-limit is 100.0 MiB"):
        models_on_demand(offer("a/llama", "--memory-limit", "100M")).__enter__()
    assert "model.safetensors" not in hub.downloads


def test_files_are_looked_at_again_before_a_load(tiny_llama, tmp_path):
    models = tmp_path / "models"
    for name in ("grown", "gone"):
        shutil.copytree(tiny_llama, models / name)
    with started("--models-dir", models, "--override-generation-config.max_new_tokens", "3") as served:
        planned = served.registry.get("grown").memory_bytes
        save_tiny_model(models / "grown", num_hidden_layers=4)
        body = {"model": "grown", "prompt": "Hello", "stream": False, "options": {"temperature": 0}}
        assert [ask_json(served, "/api/generate", body | {"raw": raw})["eval_count"] for raw in (True, False)] == [3, 3]
        assert served.registry.get("grown").memory_bytes > planned
        shutil.rmtree(models / "gone")
        assert ask(served, COMPLETIONS, {**SCORED, "model": "gone"}).status == 404


@pytest.mark.parametrize("listed", ["hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"])
def test_a_listed_gguf_repository_is_offered_once_under_all_its_names(hub, tmp_path, listed):
    for tag in ("Q4_K_M", "UD-Q8_K_XL"):
        save_gguf(hub.folder / f"b-{tag}.gguf", tiny_model(), tokenizer=tiny_tokenizer())
    assert main(["pull", "hf.co/a/b:Q8_K_XL"]) == 0
    (tmp_path / "server.yaml").write_text(f"models:\n  - model: {listed}\n    max-model-len: 100\n")
    with started("--config", tmp_path / "server.yaml") as served:
        assert cards(served, "max_model_len") == {listed: 100, "a/b:UD-Q8_K_XL": 2048}
        found = [served.registry.get(name).names[0] for name in ("a/b", "a/b:Q4_K_M", "hf.co/a/b:Q8_K_XL")]
        assert found == [listed, listed, "a/b:UD-Q8_K_XL"]


def test_a_model_that_cannot_unload_fails_the_health_check(folder, monkeypatch):
    may_end, shut_down = threading.Event(), AsyncLLM.shutdown
    monkeypatch.setattr(AsyncLLM, "shutdown", lambda engine: may_end.wait(60) and shut_down(engine))
    with started("--models-dir", folder, "--max-stall-seconds", "1") as served:
        ask_json(served, "/api/generate", {"model": "chat"})
        ask_json(served, "/api/generate", {"model": "chat", "keep_alive": 0})
        wait_until(lambda: ask(served, "/health").status == 503)
        may_end.set()
        wait_until(lambda: ask(served, "/health").status == 200)
