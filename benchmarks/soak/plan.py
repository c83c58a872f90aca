"""The model, the scenarios, and the answer that each good request gets alone."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch

from benchmarks.lora import save_random_adapter
from benchmarks.soak.answers import digests, read_answer
from benchmarks.soak.faults import make_fault
from benchmarks.soak.questions import ADAPTERS, CONTEXT, MODEL, make_question
from benchmarks.soak.scenarios import STAGES, BadRequest, Disconnect, GoodRequest, Scenario
from benchmarks.soak.vitals import end_and_read_log
from benchmarks.soak.wire import Connection, http_request
from tests.support.server import PATIENCE_SECONDS, running_server
from tests.support.tiny_models import save_tiny_model

BLOCK_SIZE = 16


@dataclass
class Plan:
    # The arguments of `octavo serve` that decide the answers.
    arguments: list[str]
    scenarios: list[Scenario]
    # How many different full blocks the prompts hold, as far as the replies show their tokens.
    block_count: int


def make_plan(folder: Path, request_count: int, seed: int) -> Plan:
    model = save_tiny_model(folder / MODEL)
    torch.manual_seed(seed)
    adapters = [f"{name}={save_random_adapter(folder / name, model, strength=0.1)}" for name in ADAPTERS]
    arguments = [model, f"--served-model-name={MODEL}", f"--max-model-len={CONTEXT}", f"--block-size={BLOCK_SIZE}"]
    arguments += ["--backend=cpu", "--enable-lora", "--lora-modules", *adapters]
    scenarios = list(itertools.islice(_make_scenarios(Random(seed)), request_count))
    with running_server(*arguments, "--no-enable-prefix-caching", "--num-threads=1") as server:
        try:
            block_count = asyncio.run(
                _ask_alone(server.url, [each for each in scenarios if isinstance(each, GoodRequest)])
            )
        except (OSError, ValueError) as error:
            log = "".join(end_and_read_log(server)[-40:])
            raise RuntimeError(f"A good request fails even alone. {error}\nThe log ends:\n{log}") from None
    return Plan(arguments, scenarios, block_count)


def _make_scenarios(random: Random) -> Iterator[Scenario]:
    turns, stages = itertools.count(), itertools.cycle(STAGES)
    while True:
        roll, stream = random.random(), random.random() < 0.5
        if roll < 0.15:
            yield BadRequest(make_fault(random, next(turns)))
        elif roll < 0.3:
            question, stage = make_question(random, is_long=True), next(stages)
            question = question.streamed() if stream or stage == "in the stream" else question
            yield Disconnect(question, stage, random.random(), resets=random.random() < 0.5)
        else:
            pauses = tuple(random.uniform(0, 0.3) for _ in range(10)) if roll < 0.33 else ()
            yield GoodRequest(make_question(random, is_long=bool(pauses)), stream, random.random() < 0.1, pauses)


async def _ask_alone(url: str, requests: list[GoodRequest]) -> int:
    """Asks a server with no prefix cache, one unstreamed request at a time. Returns the count of different blocks."""
    blocks = set()
    with closing(Connection(url)) as connection:
        for good in requests:
            path, body = good.question.path, good.question.body
            reply = await asyncio.wait_for(connection.exchange(http_request(path, body)), PATIENCE_SECONDS)
            if reply.status != 200:
                raise ValueError(f"The reply is {reply}\n  {good}")
            answer = read_answer(good.question, reply)
            good.expected = digests(answer)
            prompt = answer.get("prompt_token_ids 0", [])
            for end in range(BLOCK_SIZE, len(prompt) + 1, BLOCK_SIZE):
                blocks.add(hash((body["model"], body.get("cache_salt"), *prompt[:end])))
    return len(blocks)
