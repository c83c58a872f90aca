"""The loads of `octavo bench scaling`. They drive an engine step by step, so that only the steps of one kind count."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from octavo.errors import GenerationError
from octavo.sampling_params import SamplingParams

if TYPE_CHECKING:
    from octavo.engine.llm_engine import LLMEngine


@dataclass(frozen=True)
class Load:
    name: str
    request_count: int
    input_len: int
    # With 1, the prompt's steps are timed. With more, only those after the first token are.
    output_len: int


@dataclass
class Tally:
    seconds: float = 0
    steps: int = 0
    tokens: int = 0


def run_load(
    engine: LLMEngine,
    load: Load,
    prompts: Iterator[str | list[int]],
    seconds: float,
    around_timed_steps: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Tally:
    """Repeats the load with new prompts until its timed steps have taken `seconds`. A prompt is never cut short."""
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=load.output_len, ignore_eos=True)
    is_decoding = load.output_len > 1
    tally, numbers = Tally(), itertools.count()
    while not tally.steps or tally.seconds < seconds:
        # The tokens that each request has.
        lengths = {
            engine.add_request(f"{load.name}-{next(numbers)}", next(prompts), params): 0
            for _ in range(load.request_count)
        }
        while is_decoding and not all(lengths.values()):
            _step(engine, lengths)
        before = sum(lengths.values())
        with around_timed_steps():
            start = perf_counter() - tally.seconds
            while engine.has_unfinished_requests():
                _step(engine, lengths)
                tally.steps += 1
                tally.seconds = perf_counter() - start
                if is_decoding and (tally.seconds >= seconds or load.output_len in lengths.values()):
                    break
        tally.tokens += sum(lengths.values()) - before if is_decoding else load.request_count * load.input_len
        engine.abort_request(lengths)
    return tally


def _step(engine: LLMEngine, lengths: dict[str, int]) -> None:
    for output in engine.step():
        completion = output.outputs[0]
        if completion.finish_reason == "error":
            raise GenerationError(f"A request failed, so there is no result: {completion.stop_reason}")
        lengths[output.request_id] = len(completion.token_ids)
