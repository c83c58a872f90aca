"""The model, the visits, and the answer that each good request gets alone."""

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
from benchmarks.soak.scenarios import STAGES, Asking, Leaving, Offending, Visit
from benchmarks.soak.vitals import end_and_read_log
from benchmarks.soak.wire import Connection, http_request
from tests.support.server import PATIENCE_SECONDS, running_server
from tests.support.tiny_models import save_tiny_model

BLOCK_SIZE = 16


@dataclass
class Plan:
    # The arguments of `octavo serve` that decide the answers.
    arguments: list[str]
    visits: list[Visit]
    # How many different full blocks the prompts hold, as far as the replies show their tokens.
    block_count: int


def make_plan(folder: Path, request_count: int, seed: int) -> Plan:
    model = save_tiny_model(folder / MODEL)
    torch.manual_seed(seed)
    adapters = [f"{name}={save_random_adapter(folder / name, model, strength=0.1)}" for name in ADAPTERS]
    arguments = [model, f"--served-model-name={MODEL}", f"--max-model-len={CONTEXT}", f"--block-size={BLOCK_SIZE}"]
    arguments += ["--backend=cpu", "--enable-lora", "--lora-modules", *adapters]
    visits = list(itertools.islice(_make_visits(Random(seed)), request_count))
    with running_server(*arguments, "--no-enable-prefix-caching", "--num-threads=1") as server:
        try:
            block_count = asyncio.run(_ask_alone(server.url, [each for each in visits if isinstance(each, Asking)]))
        except (OSError, ValueError) as error:
            log = "".join(end_and_read_log(server)[-40:])
            raise RuntimeError(f"A good request fails even alone. {error}\nThe log ends:\n{log}") from None
    return Plan(arguments, visits, block_count)


def _make_visits(random: Random) -> Iterator[Visit]:
    turns, stages = itertools.count(), itertools.cycle(STAGES)
    while True:
        draw, stream = random.random(), random.random() < 0.5
        if draw < 0.15:
            yield Offending(make_fault(random, next(turns)))
        elif draw < 0.3:
            question, stage = make_question(random, is_long=True), next(stages)
            question = question.streamed() if stream or stage == "in the stream" else question
            yield Leaving(question, stage, random.random(), resets=random.random() < 0.5)
        else:
            pauses = tuple(random.uniform(0, 0.3) for _ in range(10)) if draw < 0.33 else ()
            yield Asking(make_question(random, is_long=bool(pauses)), stream, random.random() < 0.1, pauses)


async def _ask_alone(url: str, askings: list[Asking]) -> int:
    """One at a time and unstreamed, of a server that caches no prefix. Returns the count of different blocks."""
    blocks = set()
    with closing(Connection(url)) as connection:
        for asking in askings:
            path, body = asking.question.path, asking.question.body
            reply = await asyncio.wait_for(connection.exchange(http_request(path, body)), PATIENCE_SECONDS)
            if reply.status != 200:
                raise ValueError(f"The reply is {reply}\n  {asking}")
            answer = read_answer(asking.question, reply)
            asking.expected = digests(answer)
            prompt = answer.get("prompt_token_ids 0", [])
            for end in range(BLOCK_SIZE, len(prompt) + 1, BLOCK_SIZE):
                blocks.add(hash((body["model"], body.get("cache_salt"), *prompt[:end])))
    return len(blocks)
