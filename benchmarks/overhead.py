"""The serial time of a step: what passes outside the kernels, which no number of cores makes shorter.

python -m benchmarks.overhead [MODEL] [--threads N] [--no-speculation]

The requests are streamed to an event loop, as in a server. Outputs overlap the next step only if the threads leave a
processor free, so on a machine without SMT, give `--threads` one less than the cores to see that.
"""

import argparse
import asyncio
import statistics
import time
from itertools import pairwise
from unittest.mock import patch

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.executor.worker import Worker
from octavo.sampling_params import RequestOutputKind

MOST_RUNNING, STEPS = 16, 60
# Requests that run, and requests that wait.
LOADS = ((1, 0), (MOST_RUNNING, 0), (MOST_RUNNING, 2000))
PARAMS = SamplingParams(
    temperature=0.7, top_p=0.9, top_k=50, max_tokens=1500, ignore_eos=True, output_kind=RequestOutputKind.DELTA
)


async def measure(engine: AsyncLLM, running: int, waiting: int) -> list[float]:
    """The median seconds of a step, of its serial part, and of the engine thread's work between two runs."""
    # At the start of each step: the time, the kernels' seconds so far, and the time after reading those.
    marks: list[tuple[float, float, float]] = []
    # That thread's processor time, which a busy machine does not stretch, around each run.
    spans: list[tuple[float, float]] = []
    run = Worker.run

    def mark_and_run(worker, model_input):
        entered = time.thread_time()
        marks.append((time.perf_counter(), sum(worker.ops.seconds_by_op().values()), time.perf_counter()))
        model_output = run(worker, model_input)
        spans.append((entered, time.thread_time()))
        return model_output

    async def read(number: int) -> None:
        prompt = {"prompt_token_ids": list(range(number + 100, number + 108))}
        async for _ in engine.generate(prompt, PARAMS, f"{running}-{waiting}-{number}"):
            started.add(number)

    started: set[int] = set()
    readers = [asyncio.create_task(read(number)) for number in range(running + waiting)]
    while len(started) < running or engine.stats().waiting_count < waiting:
        await asyncio.sleep(0.1)
    with patch.object(Worker, "run", mark_and_run):
        while len(marks) <= STEPS:
            await asyncio.sleep(0.1)
    for reader in readers:
        reader.cancel()
    await asyncio.wait(readers)
    steps = [(end - start, after - before) for (_, before, start), (end, after, _) in pairwise(marks)]
    between = [entered - left for (_, left), (entered, _) in pairwise(spans)]
    columns = ([whole for whole, _ in steps], [whole - own for whole, own in steps], between)
    return [statistics.median(column) for column in columns]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-speculation", action="store_true")
    options = parser.parse_args()
    settings = {"speculation": False} if options.no_speculation else {}
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            options.model, max_num_seqs=MOST_RUNNING, backend="cpu", num_threads=options.threads, **settings
        )
    )
    for running, waiting in LOADS:
        whole, serial, between = await measure(engine, running, waiting)
        print(
            f"{running:2} running, {waiting:4} waiting: {1000 * whole:6.2f} ms a step, "
            f"{1000 * serial:.3f} serial ({serial / whole:.1%}), {1000 * between:.3f} of processor time between runs"
        )
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
