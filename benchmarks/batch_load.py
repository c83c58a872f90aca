"""The `batch` load of docs/performance.md, for comparing engines in one process."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.loads import LOADS
from octavo import SamplingParams

_LOAD = LOADS["batch"]
Generate = Callable[[list[Any], list[SamplingParams]], object]


def compare(contenders: Mapping[str, Generate], rounds: int = 5) -> None:
    """They take turns on the same requests. Prints each one's rate, and its ratio to the first's."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(1 + rounds):
        numbers = random.Random(seed)
        prompts = [
            {"prompt_token_ids": numbers.choices(range(1000, 40_000), k=numbers.randint(*_LOAD.prompt))}
            for _ in range(_LOAD.requests)
        ]
        lengths = [numbers.randint(*_LOAD.output) if seed else 2 for _ in prompts]
        params = [SamplingParams(temperature=0.7, top_p=0.9, top_k=50, max_tokens=n, ignore_eos=True) for n in lengths]
        for name in list(contenders)[:: 1 if seed % 2 else -1]:
            started = time.perf_counter()
            contenders[name](prompts, params)
            # The first round warms up.
            if seed:
                rates[name].append(sum(lengths) / (time.perf_counter() - started))
    first = next(iter(rates.values()))
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, first, strict=True)]
        print(
            f"{name:24} {statistics.median(own):6.0f} tokens/s  {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
