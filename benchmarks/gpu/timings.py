"""Times one engine, or the GPU's own limits, and prints the rates as JSON. Each has a process, and so the whole GPU."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

# Sequences, prompt tokens and output tokens.
LOADS = {"decode": (1, 16, 129), "prefill": (4, 1024, 1), "clients": (64, 128, 128)}
_ROUNDS = 3


def time_limits(device: str) -> dict[str, float]:
    """The bytes a second that a copy reads and writes, and the operations a second of a large product."""
    size = 8192 if device == "cuda" else 64
    source = torch.zeros(8 * size, size, dtype=torch.int16, device=device)
    destination, square = torch.empty_like(source), torch.randn(size, size, device=device).to(_narrow_type(device))
    copying = _seconds(lambda: [destination.copy_(source) for _ in range(10)])
    multiplying = _seconds(lambda: [len(square @ square.T) for _ in range(10)])
    return {"bandwidth": 20 * source.nbytes / copying, "arithmetic": 20 * size**3 / multiplying}


def time_octavo(device: str, model: str) -> dict[str, float]:
    """Tokens a second."""
    from octavo import LLM, SamplingParams

    def seconds(count: int, prompt_length: int, output_length: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=output_length, ignore_eos=True)
        prompts = [{"prompt_token_ids": row} for row in _prompts(count, prompt_length)]
        return _seconds(lambda: llm.generate(prompts, params, use_tqdm=False))

    settings = {"max_model_len": 2048, "max_num_seqs": 64, "enable_prefix_caching": False, "speculation": False}
    with LLM(model, device=device, **settings) as llm:
        times, (_, prompt_length, length) = {name: seconds(*load) for name, load in LOADS.items()}, LOADS["decode"]
        return {
            "decode": (length - 1) / (times["decode"] - seconds(1, prompt_length, 1)),
            "prefill": LOADS["prefill"][0] * LOADS["prefill"][1] / times["prefill"],
            "clients": LOADS["clients"][0] * LOADS["clients"][2] / times["clients"],
        }


def time_transformers(device: str, model: str) -> dict[str, float]:
    """With its continuous batching."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    count, prompt_length, length = LOADS["clients"]
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=_narrow_type(device)).to(device)
    config = GenerationConfig(max_new_tokens=length, do_sample=False, eos_token_id=-1, pad_token_id=0)
    with peer.continuous_batching_context_manager(generation_config=config) as manager:

        def generate() -> None:
            # New prompts, since it has a prefix cache too.
            for prompt in _prompts(count, prompt_length):
                manager.add_request(prompt, max_new_tokens=length)
            results = [manager.get_result(timeout=120) for _ in range(count)]
            if any(result is None or len(result.generated_tokens) != length for result in results):
                raise RuntimeError(f"Transformers did not finish its requests: {results[0]}")

        return {"clients": count * length / _seconds(generate, 1)}


def _narrow_type(device: str) -> torch.dtype:
    return torch.float16 if device == "cuda" and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16


def _prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(3, 500, (count, length)).tolist()


def _seconds(run: Callable[[], object], rounds: int = _ROUNDS) -> float:
    """The median, after a round that compiles."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    torch.manual_seed(0)
    timers = {"limits": time_limits, "octavo": time_octavo, "transformers": time_transformers}
    print(f"\n{json.dumps(timers[sys.argv[1]](*sys.argv[2:]))}")
