"""Tokens a second on a GPU, as a ratio to Transformers' `generate` on the same GPU.

Run as `python -m benchmarks.gpu [engine flags]`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, EngineArgs, SamplingParams

# Sequences, prompt tokens and output tokens.
LOADS = {"single": (1, 32, 128), "deep": (1, 3072, 128), "prefill": (4, 1024, 1), "batch": (64, 128, 128)}
ROUNDS = 3


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: this benchmark needs an NVIDIA GPU.", file=sys.stderr)
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", device="cuda", gpu_memory_utilization=0.4)
    arguments = EngineArgs.from_cli_args(EngineArgs.add_cli_args(parser).parse_args())
    llm = LLM(**asdict(arguments))
    peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float16).cuda()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, (count, prompt_length, output_length) in LOADS.items():
        params = SamplingParams(temperature=0, max_tokens=output_length, ignore_eos=True)
        lengths = {"min_new_tokens": output_length, "max_new_tokens": output_length}
        rounds = []
        for _ in range(1 + ROUNDS):
            prompts = torch.randint(100, 10_000, (count, prompt_length))
            listed = [{"prompt_token_ids": row} for row in prompts.tolist()]
            ours = seconds(partial(llm.generate, listed, params, use_tqdm=False))
            rounds.append((ours, seconds(partial(peer.generate, prompts.cuda(), do_sample=False, **lengths))))
        # The first round compiles kernels.
        tokens = count * (output_length if output_length > 1 else prompt_length)
        rate = statistics.median(tokens / ours for ours, _ in rounds[1:])
        print(
            f"{name:8} {rate:10,.0f} tokens/s {statistics.median(theirs / ours for ours, theirs in rounds[1:]):6.2f}x"
        )


if __name__ == "__main__":
    main()
