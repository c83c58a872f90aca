"""How fast weights load on `cpu` from a warm page cache, and the memory at the peak.

python -m benchmarks.loading [--repeats 3] MODEL ...      (Linux only; a model is a GGUF file or a folder)

Each start has a process of its own, and the fastest one counts. `taskset` limits the threads.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Start(NamedTuple):
    # From the first weight read to the last matrix packed, and the CPU time of all threads in that span.
    loading: float
    loading_cpu: float
    # From before the first import.
    engine: float
    first_token: float
    peak_bytes: int


def measure(model: str) -> Start:
    started = time.perf_counter()
    from octavo import LLM, SamplingParams
    from octavo.checkpoints.gguf.checkpoint import GgufCheckpoint
    from octavo.checkpoints.safetensors_model import SafetensorsCheckpoint
    from octavo.ops.cpu.backend import CpuOps

    # The first and the latest.
    times: dict[str, tuple[float, float]] = {}

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if not times:
                times["first"] = time.perf_counter(), time.process_time()
            result = method(*arguments, **options)
            times["last"] = time.perf_counter(), time.process_time()
            return result

        return call

    for owner in (GgufCheckpoint, SafetensorsCheckpoint, CpuOps):
        owner.matrix = timed(owner.matrix)  # type: ignore[method-assign]
    llm = LLM(model, device="cpu", max_model_len=2048)
    ready = time.perf_counter()
    llm.generate({"prompt_token_ids": [10, 11, 12]}, SamplingParams(max_tokens=1), use_tqdm=False)
    answered, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    wall, cpu = (last - first for first, last in zip(times["first"], times["last"], strict=True))
    return Start(wall, cpu, ready - started, answered - started, peak)


def warm(model: Path) -> int:
    """Reads the model's files, and gives their size."""
    size = 0
    for path in [model] if model.is_file() else model.glob("*.safetensors"):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(chunk)
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    lines = ["| Model | Files, GB | Loading, s | GB/s | CPU, s | Engine start, s | First token, s | Peak, MB |"]
    lines.append("|---" * 8 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for model in options.models:
            size = warm(model) / 1e9
            starts = [pool.apply(measure, [str(model)]) for _ in range(options.repeats)]
            loading, cpu, engine, first_token, _ = map(min, zip(*starts, strict=True))
            peak = max(start.peak_bytes for start in starts)
            lines.append(
                f"| {model.name} | {size:.2f} | {loading:.2f} | {size / loading:.2f} | {cpu:.2f} | {engine:.1f} "
                f"| {first_token:.1f} | {peak / 1e6:.0f} |"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
