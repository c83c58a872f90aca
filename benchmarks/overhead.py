"""Python's share of a step with 16 running requests, alone and with 2,000 more that wait.

python -m benchmarks.overhead [MODEL]
"""

import statistics
import sys
import time

from octavo import EngineArgs, LLMEngine, SamplingParams
from octavo.ops.cpu.backend import CpuOps
from octavo.sampling_params import RequestOutputKind

RUNNING, WAITING, STEPS = 16, 2000, 30


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    back_ends, initialize = [], CpuOps.__init__
    CpuOps.__init__ = lambda ops, *arguments, **options: back_ends.append(ops) or initialize(ops, *arguments, **options)
    engine = LLMEngine.from_engine_args(EngineArgs(model, max_num_seqs=RUNNING, backend="cpu"))
    params = SamplingParams(
        temperature=0.7, top_p=0.9, top_k=50, max_tokens=1000, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )

    def add(numbers: range) -> None:
        for number in numbers:
            engine.add_request(str(number), {"prompt_token_ids": list(range(number + 100, number + 132))}, params)

    def step() -> tuple[float, float]:
        native, started = sum(back_ends[0].seconds_by_op().values()), time.perf_counter()
        engine.step()
        seconds = time.perf_counter() - started
        return seconds, seconds - (sum(back_ends[0].seconds_by_op().values()) - native)

    add(range(RUNNING))
    engine.step()
    crowd = range(RUNNING, RUNNING + WAITING)
    samples: dict[int, list[tuple[float, float]]] = {0: [], WAITING: []}
    for _ in range(3):
        samples[0] += [step() for _ in range(STEPS)]
        add(crowd)
        samples[WAITING] += [step() for _ in range(STEPS)]
        engine.abort_request(list(map(str, crowd)))
    for waiting, steps in samples.items():
        whole, python = (statistics.median(column) for column in zip(*steps, strict=True))
        print(
            f"{waiting:5} waiting: {1000 * whole:.2f} ms a step, {1000 * python:.3f} in Python ({python / whole:.1%})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
