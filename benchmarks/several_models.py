"""With memory for two of three models: whether the answers are those of a server with one, and the peak memory.

python -m benchmarks.several_models [MODEL MODEL MODEL] [--requests 200] [--clients 8]      (Linux only)
"""

from __future__ import annotations

import argparse
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from octavo.cli.loading import make_planner
from octavo.cli.main import parse
from octavo.cli.model_settings import ServerModels
from octavo.server.models.planning import PROCESS_BYTES
from tests.support.server import Server, running_server
from tests.support.text import english_text

MODELS = (
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    "sentence-transformers/all-MiniLM-L6-v2",
)
# Caches this small fill up, so that the peak is a test of the plan.
FLAGS = ("--no-hf-cache-models", "--max-model-len", "512", "--kv-cache-memory-bytes", "32M")


def make_request(name: str, embeds: bool, rng: random.Random) -> tuple[str, dict[str, Any]]:
    words = english_text().split()
    start = rng.randrange(len(words) - 40)
    text = " ".join(words[start : start + rng.randint(5, 30)])
    if embeds:
        return "/v1/embeddings", {"model": name, "input": [text, text[::-1]]}
    sampling = {"temperature": rng.choice([0, 0.8]), "seed": start}
    length, messages = rng.randint(2, 8), [{"role": "user", "content": text}]
    return rng.choice(
        [
            ("/v1/completions", {"model": name, "prompt": text, "max_tokens": length, "logprobs": 1, **sampling}),
            ("/v1/chat/completions", {"model": name, "messages": messages, "max_tokens": length, **sampling}),
            (
                "/api/chat",
                {"model": name, "messages": messages, "stream": False, "options": {"num_predict": length, **sampling}},
            ),
        ]
    )


def answer_all(server: Server, asked: list[tuple[str, dict[str, Any]]], clients: int) -> list[Any]:
    def answer(request: tuple[str, dict[str, Any]]) -> Any:
        reply = requests.post(server.url + request[0], json=request[1], timeout=1800)
        reply.raise_for_status()
        return next(reply.json()[key] for key in ("choices", "data", "message") if key in reply.json())

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(answer, asked))


def memory(server: Server, name: str) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s+(\d+)", status)[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8)
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "server.yaml"
        config.write_text(json.dumps({"models": list(options.models)}))
        offer = ServerModels.read(parse(["serve", "--config", str(config), *FLAGS]))
        entries = [make_planner(offer).plan(settings)[0] for settings in offer.listed]
        limit = PROCESS_BYTES + sum(sorted(entry.memory_bytes for entry in entries)[1:])
        owners = rng.choices(entries, k=options.requests)
        asked = [make_request(entry.names[0], "embedding" in entry.facts.capabilities, rng) for entry in owners]
        expected = {}
        for entry in entries:
            own = [index for index, owner in enumerate(owners) if owner is entry]
            length = str(entry.facts.max_model_len)
            with running_server(entry.arguments.model, "--max-model-len", length) as server:
                answers = answer_all(server, [asked[index] for index in own], options.clients)
            expected |= dict(zip(own, answers, strict=True))
        with running_server(f"--config={config}", *FLAGS, "--memory-limit", str(limit)) as server:
            empty, started = memory(server, "VmRSS"), time.perf_counter()
            answers = answer_all(server, asked, options.clients)
            seconds, metrics = time.perf_counter() - started, requests.get(f"{server.url}/metrics", timeout=60).text
            for entry in entries:
                requests.post(f"{server.url}/api/generate", json={"model": entry.names[0], "keep_alive": 0}, timeout=60)
            time.sleep(3)
            peak, left = memory(server, "VmHWM"), memory(server, "VmRSS")
    loads = sum(map(float, re.findall(r"(?m)^octavo:model_loads_total.* (\S+)$", metrics)))
    same = sum(answer == expected[index] for index, answer in enumerate(answers))
    print(f"{same} of {len(asked)} answers are the same, with {loads:.0f} loads in {seconds:.0f} s")
    print(f"MiB: planned {[entry.memory_bytes >> 20 for entry in entries]}, limit {limit >> 20}, peak {peak}")
    print(f"MiB with no model: {empty} at the start, and {left} at the end")
    if same < len(asked) or peak > limit >> 20:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
