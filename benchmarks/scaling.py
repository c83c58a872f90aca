"""Time and memory of each job at its usual size and at ten times that. Fails if one grows faster than its job.

python -m benchmarks.scaling [JOB ...]      (Linux only)

The model is tiny, so that the engine's own work shows, and has a sliding window, since full attention is quadratic
in any engine. Each measurement has a fresh process. Memory is the peak above what that held before the job. The usual
job's time is the mean of ten in a row, so that both sizes meet as much of the machine's noise.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from octavo import LLM, AsyncLLM, EngineArgs, SamplingParams
from tests.support.server import running_server

FACTOR, ROUNDS = 10, 3
# A job of ten times the size may cost this much more than ten times: the noise of a shared machine.
SLACK = 1.3
# A peak is not known more closely than the allocators' own steps.
LEAST_BYTES = 2**20
CONTEXT = 32_768
# The client and the engine have a core each.
SETTINGS = {"num_threads": 1, "num_gpu_blocks_override": CONTEXT // 16}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()] + ["--disable-uvicorn-access-log"]
SHORT = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
# All that keeps state along an output.
LONG = {"ignore_eos": True, "seed": 1, "logprobs": 1, "frequency_penalty": 0.1, "stop": ["never to be said"]}
# One stream, so that no job finds another's prompts in the cache.
NUMBERS = random.Random(0)


def prompts(count):
    return [NUMBERS.choices(range(3, 500), k=32) for _ in range(count)]


@contextmanager
def in_python(model, job):
    with LLM(model, **SETTINGS) as llm:
        yield os.getpid(), lambda size: job(llm, size)


@contextmanager
def on_a_loop(model, job):
    engine = AsyncLLM.from_engine_args(EngineArgs(model, **SETTINGS))
    yield os.getpid(), lambda size: asyncio.run(job(engine, size))
    engine.shutdown()


@contextmanager
def over_http(model, job):
    async def post_all(url, bodies):
        async def post(body):
            async with session.post(url, json=body, raise_for_status=True) as reply:
                assert b'"error"' not in await reply.read()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*map(post, bodies))

    # This process is only the client, and its collections would be timed as the server's.
    gc.disable()
    with running_server(model, *FLAGS) as server:
        yield server.process.pid, lambda size: asyncio.run(post_all(f"{server.url}/v1/completions", job(size)))


def generate_many(llm, size):
    llm.generate(prompts(size), SamplingParams(**SHORT), use_tqdm=False)


def generate_long(llm, size):
    llm.generate(prompts(1), SamplingParams(max_tokens=size, **LONG), use_tqdm=False)


async def wait_together(engine, size):
    async def read(number, prompt):
        async for _ in engine.generate(prompt, SamplingParams(**SHORT), str(number)):
            pass

    await asyncio.gather(*(read(number, prompt) for number, prompt in enumerate(prompts(size))))


def long_body(size, **fields):
    return [{"prompt": prompts(1)[0], "max_tokens": size, **LONG, **fields}]


# What is counted, the usual size, and how it runs.
JOBS = {
    "prompts-python": ("Prompts in a call of `LLM.generate`", 2000, in_python, generate_many),
    "prompts-http": ("Prompts in a request", 200, over_http, lambda size: [{"prompt": prompts(size), **SHORT}]),
    "output-python": ("Output tokens of `LLM.generate`", 3000, in_python, generate_long),
    "output-http": ("Output tokens of a reply", 3000, over_http, long_body),
    "output-stream": (
        "Output tokens of a stream, with a pattern",
        3000,
        over_http,
        lambda size: long_body(size, stream=True, guided_regex="[a-z ]*#", logit_bias={5: -100}),
    ),
    "waiting-python": ("Waiting calls of `AsyncLLM.generate`", 1000, on_a_loop, wait_together),
    "waiting-http": (
        "Waiting requests",
        200,
        over_http,
        lambda size: [{"prompt": prompt, **SHORT} for prompt in prompts(size)],
    ),
}


def measure(model, name, size, repeats):
    def read_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())[1])

    logging.getLogger("octavo").setLevel(logging.WARNING)
    *_, start, job = JOBS[name]
    with start(model, job) as (process_id, run):
        run(20)
        Path(f"/proc/{process_id}/clear_refs").write_text("5")
        before, started = read_bytes("VmRSS"), time.perf_counter()
        run(size)
        peak = max(LEAST_BYTES, read_bytes("VmHWM") - before)
        for _ in range(repeats - 1):
            run(size)
        return (time.perf_counter() - started) / repeats, peak


def main(names):
    from tests.support.tiny_models import save_tiny_model

    print(f"| Job | Size | Seconds | At {FACTOR}x | MB | At {FACTOR}x |\n|---|---|---|---|---|---|")
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder, "mistral", sliding_window=64, max_position_embeddings=CONTEXT)
        for name in names or JOBS:
            title, usual, *_ = JOBS[name]
            samples = {usual: [], FACTOR * usual: []}
            for size in [*samples] * ROUNDS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    samples[size].append(process.submit(measure, model, name, size, FACTOR * usual // size).result())
            small, large = (list(map(statistics.median, zip(*runs, strict=True))) for runs in samples.values())
            time_ratio, memory_ratio = large[0] / small[0], large[1] / small[1]
            worst = max(worst, time_ratio, memory_ratio)
            print(
                f"| {title} | {usual:,} | {small[0]:.2f} | {time_ratio:.1f}x | {small[1] / 1e6:.0f} "
                f"| {memory_ratio:.1f}x |",
                flush=True,
            )
    if worst > FACTOR * SLACK:
        sys.exit(f"A cost grew {worst:.1f} times, for {FACTOR} times the job.")


if __name__ == "__main__":
    main(sys.argv[1:])
