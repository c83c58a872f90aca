"""How fast weights load on `cpu` from a warm page cache, and the memory at the peak.

python -m benchmarks.loading [--repeats 3] [--warm-memory] GGUF_FILE_OR_FOLDER ...      (Linux only)

Each start has a process of its own, and the fastest one counts. `taskset` limits the threads.

Some virtual machines hand free memory back to their host within seconds, and then take longer to touch it again than
to fill it. The last column shows that: it is the rate at which one thread touches fresh memory. With --warm-memory,
another process touches enough memory and frees it just before the first weight is read, off the clock.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

READERS = ("GgufCheckpoint", "SafetensorsCheckpoint")
TOUCH = """
import mmap, sys, time
pages = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE)
pages.madvise(mmap.MADV_HUGEPAGE)
started = time.perf_counter()
pages[:: mmap.PAGESIZE] = bytes(-(-len(pages) // mmap.PAGESIZE))
print(len(pages) / (time.perf_counter() - started))
"""


class Start(NamedTuple):
    # From the first weight read to the last matrix packed, and the CPU time of all threads in that span.
    loading: float
    loading_cpu: float
    # From before the first import.
    engine: float
    first_token: float
    peak_bytes: int


def touch_memory(size: int) -> float:
    """Bytes a second."""
    return float(subprocess.check_output([sys.executable, "-c", TOUCH, str(size)]))


def measure(model: str, warm_bytes: int) -> Start:
    started = time.perf_counter()
    from octavo import LLM, SamplingParams
    from octavo.checkpoints import discovery  # noqa: F401 (it imports every format)
    from octavo.ops.cpu.backend import CpuOps

    # The first and the latest.
    times: dict[str, tuple[float, float]] = {}

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal started
            if not times:
                if warm_bytes:
                    started -= time.perf_counter()
                    touch_memory(warm_bytes)
                    started += time.perf_counter()
                times["first"] = time.perf_counter(), time.process_time()
            result = method(*arguments, **options)
            times["last"] = time.perf_counter(), time.process_time()
            return result

        return call

    # By name alone, so that the script also measures other versions.
    modules = [module for name, module in sys.modules.items() if name.startswith("octavo.checkpoints.")]
    readers: set[Any] = {vars(module).get(name) for module in modules for name in READERS} - {None}
    assert len(readers) == len(READERS)
    for owner in (*readers, CpuOps):
        owner.matrix = timed(owner.matrix)  # type: ignore[method-assign]
    llm = LLM(model, device="cpu", max_model_len=2048)
    ready = time.perf_counter()
    llm.generate({"prompt_token_ids": [10, 11, 12]}, SamplingParams(max_tokens=1), use_tqdm=False)
    answered, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    wall, cpu = (last - first for first, last in zip(times["first"], times["last"], strict=True))
    return Start(wall, cpu, ready - started, answered - started, peak)


def read_files(model: Path) -> int:
    """Puts them into the page cache, and gives their size."""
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
    parser.add_argument("--warm-memory", action="store_true")
    options = parser.parse_args()
    titles = ["Model", "Files, GB", "Loading, s", "GB/s", "CPU, s", "Engine start, s", "First token, s", "Peak, MB"]
    lines = [f"| {' | '.join(titles)} | Fresh memory, GB/s |", "|---" * 9 + "|"]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for model in options.models:
            size = read_files(model)
            arguments = str(model), 2 * size if options.warm_memory else 0
            starts = [pool.apply(measure, arguments) for _ in range(options.repeats)]
            loading, cpu, engine, first_token, _ = map(min, zip(*starts, strict=True))
            peak = max(start.peak_bytes for start in starts)
            # About as long as a start takes to reach its first weight.
            time.sleep(engine - loading)
            lines.append(
                f"| {model.name} | {size / 1e9:.2f} | {loading:.2f} | {size / loading / 1e9:.2f} | {cpu:.2f} "
                f"| {engine:.1f} | {first_token:.1f} | {peak / 1e6:.0f} | {touch_memory(size) / 1e9:.2f} |"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
