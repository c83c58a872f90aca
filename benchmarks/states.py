"""One thread's CPU time for a layer of the convolution and of the gated delta rule, at the sizes of Qwen3.5-0.8B.

python -m benchmarks.states [INSTRUCTION_SET ...]
"""

import sys
import time

import numpy as np
import torch

from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import Batch, ConvolutionSpec, DeltaRuleSpec, StateLayer, StateUse

RULE = DeltaRuleSpec(16, 16, 128, 128)
CONVOLUTION = ConvolutionSpec(RULE.qkv_width, 4, "silu")
# A step of decoding takes them in turn, so that the states come from as far away as in the model.
LAYERS = 18
ROUNDS = 7


def layer_seconds(ops: CpuOps, layers: list[StateLayer], widths: list[int], sequences: int, tokens: int) -> float:
    for layer in layers:
        layer.allocate(sequences)

    def forward(starts, uses, *tables):
        batch = Batch(*[None] * 8)._replace(query_starts=starts, state_uses=uses)
        return [layer(*tables, batch=batch) for layer in layers][-1]

    program = ops.program(forward, 2 + len(widths))
    tables = [ops.from_tensor(torch.randn(sequences * tokens, width)) for width in widths]
    starts, times = np.arange(sequences + 1, dtype=np.int32) * tokens, []
    for step in range(ROUNDS):
        uses = np.array([StateUse(slot if step else -1, slot) for slot in range(sequences)], np.int32).ravel()
        started = time.thread_time()
        program(starts, uses, *tables)
        times.append(time.thread_time() - started)
    return min(times[1:]) / len(layers)


def main(instruction_sets: list[str]) -> None:
    heads, weight = RULE.value_heads, torch.randn(CONVOLUTION.channels, CONVOLUTION.width)
    for name in instruction_sets:
        ops = CpuOps(name, 1)
        convolutions = [ops.convolution(CONVOLUTION, weight, None, 0) for _ in range(LAYERS)]
        rules = [ops.delta_rule(RULE, torch.rand(heads), torch.zeros(heads), 0) for _ in range(LAYERS)]
        for sequences, tokens, layers in ((1, 1024, 1), (1, 1, LAYERS), (16, 1, LAYERS)):
            convolution = layer_seconds(ops, convolutions[:layers], [RULE.qkv_width], sequences, tokens)
            rule = layer_seconds(ops, rules[:layers], [RULE.qkv_width, 2 * heads], sequences, tokens)
            # A token costs each number of the state a multiplication and three multiply-adds.
            state_bytes = sequences * RULE.state_bytes(0)
            print(
                f"{name}, {sequences:2} x {tokens:4} tokens: convolution {1e6 * convolution:7.1f} us, delta rule"
                f" {1e6 * rule:7.1f} us, {7 * tokens * state_bytes / 4 / rule / 1e9:5.1f} GFLOP/s,"
                f" {2 * state_bytes / rule / 1e9:4.1f} GB/s of state read and written"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or _native.usable_instruction_sets()[:1])
