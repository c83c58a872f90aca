"""For each GGUF type: its memory, and one thread's time to load a matrix and to multiply by it, beside Q4_K's.

python -m benchmarks.gguf_types --instruction-set avx2 [TYPE ...]
"""

from __future__ import annotations

import argparse
import io
import time
from collections.abc import Callable

import torch

from octavo.checkpoints.gguf.blocks import TYPES
from octavo.checkpoints.part import Part
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import Projection
from tests.support.gguf_blocks import random_blocks

SIZE = 4096
# One token meets this many matrices, so that they come from memory and not from a cache.
COPIES = 16
PROMPT_TOKENS = 128
ROUNDS = 7
USUAL = ["IQ4_XS", "IQ4_NL", "MXFP4", "NVFP4", "Q3_K", "Q2_K", "IQ3_S"]


class Case:
    def __init__(self, ops: CpuOps, name: str) -> None:
        kind = next(kind for kind in TYPES.values() if kind.name == name)
        data = random_blocks((SIZE, SIZE), name).tobytes()
        self.name = name
        self.load_seconds = seconds(lambda: ops.matrix(kind.read(io.BytesIO(data), Part.of(SIZE, SIZE))))
        weight = kind.read(io.BytesIO(data), Part.of(SIZE, SIZE))
        matrices = [ops.matrix(weight) for _ in range(COPIES)]
        self.memory = matrices[0].nbytes / len(data)
        self._all, self._one = (ops.linear(list(map(Projection, part))) for part in (matrices, matrices[:1]))
        self._token, self._prompt = (ops.from_tensor(torch.randn(rows, SIZE)) for rows in (1, PROMPT_TOKENS))
        self.token_seconds = self.prompt_seconds = float("inf")

    def measure(self) -> None:
        self.token_seconds = min(self.token_seconds, seconds(lambda: self._all(self._token)) / COPIES)
        self.prompt_seconds = min(self.prompt_seconds, seconds(lambda: self._one(self._prompt)))


def seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instruction-set", choices=_native.usable_instruction_sets(), required=True)
    parser.add_argument("types", nargs="*", default=USUAL)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuOps(arguments.instruction_set, 1)
    cases = [Case(ops, name) for name in ("Q4_K", *arguments.types)]
    for _ in range(ROUNDS):
        for case in cases:
            case.measure()
    print(f"| Type | Memory / file | Loading, ms | 1 token, ms | {PROMPT_TOKENS} tokens, ms |\n|---|---|---|---|---|")
    for case in cases:
        times = f"{1e3 * case.load_seconds:.0f} | {1e3 * case.token_seconds:.2f} | {1e3 * case.prompt_seconds:.1f}"
        print(f"| {case.name} | {case.memory:.2f} | {times} |")


if __name__ == "__main__":
    main()
