"""How near each load of docs/performance.md comes to the machine's ceiling, and where its time goes.

python -m benchmarks.ceiling MODEL [LOAD ...] [--rounds 3]

A step's ceiling is the longer of two times: that to read its weights and cache, and that for its plain products at the
peak rate of their instructions. A shared machine's rates change from second to second, so they are measured between
the steps. It needs an x86 CPU with AVX2, and GCC or Clang.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.loads import CLIENTS, LOADS, Load
from octavo import EngineArgs, SamplingParams
from octavo.config.placement import default_thread_count
from octavo.engine.startup import start_engine
from octavo.executor.in_process import InProcessExecutor
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps

ARITHMETIC = ("float32", "int16", "int8", "narrow codes")
PROBE_BYTES, PROBE_ROUNDS = 512 << 20, 1_000_000
SECONDS_BETWEEN_PROBES = 0.5
# Longer than a pool's threads spin.
PAUSE_SECONDS = 0.003


class Machine:
    def __init__(self, ops: CpuOps) -> None:
        self._context, self._thread_count = ops.context, default_thread_count()
        source, name = Path(__file__).with_name("peak_rates.cpp"), ops.instruction_set
        if not name.startswith("avx"):
            raise SystemExit(f"Peak rates are measured only for x86's vector kernels, and these are `{name}`.")
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", f"-I{source.parents[1] / 'csrc'}"]
        flags += [f"-DOCTAVO_ISA={name}", f'-DOCTAVO_VECTOR="kernels/vector/{name}.h"']
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", f"{folder}/peak.so"], check=True)
            self._multiply = ctypes.CDLL(f"{folder}/peak.so").multiply
        self._multiply.restype = ctypes.c_double

    def measure(self) -> list[float]:
        """Bytes a second, and then each arithmetic's products a second."""
        rates = [_native.read_bandwidth(self._context, PROBE_BYTES, 0)]
        time.sleep(PAUSE_SECONDS)
        with ThreadPoolExecutor(self._thread_count) as threads:
            rates += [sum(threads.map(self._rate, [kind] * self._thread_count)) for kind in range(len(ARITHMETIC))]
        return rates

    def _rate(self, arithmetic: int) -> float:
        start = time.thread_time()
        return float(self._multiply(arithmetic, PROBE_ROUNDS)) / (time.thread_time() - start)


class Bench:
    def __init__(self, model: str) -> None:
        self._inputs, self._engine = start_engine(EngineArgs(model, max_num_seqs=CLIENTS, speculation=False))
        [executor] = self._engine.executors
        assert isinstance(executor, InProcessExecutor) and isinstance(executor.ops, CpuOps)
        self._ops, self._machine = executor.ops, Machine(executor.ops)
        self._numbers = random.Random(0)
        self.rates: list[list[float]] = []

    def report(self, name: str, rounds: int) -> str:
        load = LOADS[name]
        prefix = self._tokens(load.shared)
        self._run(Load(1, (16, 16), (4, 4)), prefix)
        totals = [self._run(load, prefix) for _ in range(rounds)]
        shares = [total["ceiling"] / total["seconds"] for total in totals]
        whole: Counter[str] = sum(totals, Counter())
        seconds, tokens = whole.pop("seconds"), whole.pop("tokens")
        del whole["ceiling"]
        whole["outside ops"] = seconds - sum(whole.values())
        profile = ", ".join(f"{op} {own / seconds:.1%}" for op, own in whole.most_common() if own > seconds / 200)
        return (
            f"{name:8} {tokens / seconds:.1f} tokens/s, {statistics.median(shares):.0%} of the ceiling "
            f"({min(shares):.0%} to {max(shares):.0%}); {profile}"
        )

    def _tokens(self, count: int) -> list[int]:
        return self._numbers.choices(range(1000, 40_000), k=count)

    def _run(self, load: Load, prefix: list[int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for number in range(load.requests):
            prompt = prefix + self._tokens(self._numbers.randint(*load.prompt))
            length, temperature = self._numbers.randint(*load.output), 0.7 * (load.requests > 1)
            params = SamplingParams(temperature=temperature, top_p=0.9, top_k=50, max_tokens=length, ignore_eos=True)
            self._engine.add_request(self._inputs.from_prompt({"prompt_token_ids": prompt}, params, str(number)))
            total["tokens"] += length if length > 1 else len(prompt)
        # One stream's figure is its speed of decoding.
        if load.requests == 1 and length > 1:
            self._engine.step()
            total["tokens"] -= 1
        total.subtract(self._ops.seconds_by_op())
        self._ops.context.take_workload()
        while self._engine.has_work:
            self.rates.append(self._machine.measure())
            bandwidth, *peaks = self.rates[-1]
            end = time.perf_counter() + SECONDS_BETWEEN_PROBES
            while self._engine.has_work and (start := time.perf_counter()) < end:
                self._engine.step()
                total["seconds"] += time.perf_counter() - start
                size, products = self._ops.context.take_workload()
                computing = sum(count / peak for count, peak in zip(products, peaks, strict=True))
                total["ceiling"] += max(size / bandwidth, computing)
        total.update(self._ops.seconds_by_op())
        return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("loads", nargs="*", default=["single", "prefill", "batch"], help=f"Of {', '.join(LOADS)}.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.loads) - set(LOADS):
        parser.error(f"there is no load {unknown.pop()}")
    bench = Bench(options.model)
    for name in options.loads:
        print(bench.report(name, options.rounds), flush=True)
    bandwidth, *peaks = (statistics.median(rates) / 1e9 for rates in zip(*bench.rates, strict=True))
    listed = ", ".join(f"{name} {peak:.0f}" for name, peak in zip(ARITHMETIC, peaks, strict=True))
    print(f"The machine reads {bandwidth:.1f} GB/s. Billions of products a second: {listed}")


if __name__ == "__main__":
    main()
