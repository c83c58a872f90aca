"""A stream's gaps while a server reads a 4,000-token prompt, and the wait of a short request that comes meanwhile.

python -m benchmarks.fairness [MODEL]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from tests.support.server import running_server

PROMPT_TOKENS, ROUNDS = 4000, 3


def measure(server, seed):
    numbers = random.Random(seed)

    def complete(length, **fields):
        prompt = numbers.choices(range(1000, 40_000), k=length)
        return server.client.completions.create(model=server.model, prompt=prompt, temperature=0, **fields)

    def seconds_for(length, delay=0.0):
        time.sleep(delay)
        started = time.perf_counter()
        complete(length, max_tokens=1)
        return time.perf_counter() - started

    # With logprobs, a token that ends inside a character has a chunk too.
    stream = complete(32, max_tokens=2000, stream=True, logprobs=0, extra_body={"ignore_eos": True})
    with stream, ThreadPoolExecutor(2) as threads:
        next(stream)
        long, short = threads.submit(seconds_for, PROMPT_TOKENS), threads.submit(seconds_for, 64, 1.0)
        times = [time.perf_counter()]
        while not long.done():
            next(stream)
            times.append(time.perf_counter())
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    return statistics.median(gaps), max(gaps), long.result(), short.result()


def main(model="HuggingFaceTB/SmolLM2-360M-Instruct"):
    with running_server(model) as paced, running_server(model, "--target-token-gap-ms=0") as unpaced:
        samples = {"200 (default)": (paced, []), "0": (unpaced, [])}
        for seed in range(ROUNDS):
            for server, runs in samples.values():
                runs.append(measure(server, seed))
    print("| Target, ms | Median gap, ms | Longest gap, ms | Long prompt, s | Short prompt, s |\n|---|---|---|---|---|")
    for name, (_, runs) in samples.items():
        median, longest, long, short = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {median:.0f} | {longest:.0f} | {long:.1f} | {short:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
