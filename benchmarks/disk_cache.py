"""The prefix cache on disk: the time to the first token after a restart, and what saving costs in throughput.

python -m benchmarks.disk_cache [--model NAME] [--tokens 8000] [--rounds 6] [--parent FOLDER]

With --tokens 0 or --rounds 0, that part is left out.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil

from octavo import LLM, SamplingParams

FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
# Mostly prefill, which fills blocks fastest, and so gives the saver the most to do.
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 112, 17


def random_prompt(llm: LLM, length: int, numbers: random.Random) -> dict[str, list[int]]:
    return {"prompt_token_ids": numbers.choices(range(100, len(llm.get_tokenizer())), k=length)}


def drop_from_page_cache(folder: Path) -> bool:
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def first_token(model: str, folder: Path, length: int, name: str) -> tuple[float, object]:
    started = time.perf_counter()
    with LLM(model, backend="cpu", prefix_cache_dir=folder) as llm:
        prompt = random_prompt(llm, length, random.Random(0))
        asked = time.perf_counter()
        [result] = llm.generate([prompt], FIRST_TOKEN, use_tqdm=False)
        answered = time.perf_counter()
    print(
        f"{name}: first token in {answered - asked:.2f} s, {result.num_cached_tokens:,} of {length:,} tokens cached "
        f"(start {asked - started:.1f} s, shutdown {time.perf_counter() - answered:.2f} s)"
    )
    return answered - asked, (result.outputs[0].token_ids, result.outputs[0].logprobs)


def measure_restart(model: str, folder: Path, length: int) -> None:
    cold, expected = first_token(model, folder, length, "empty folder")
    size = sum(path.stat().st_size for path in folder.rglob("*.kv"))
    origin = "the disk" if drop_from_page_cache(folder) else "the disk or the page cache"
    warm, found = first_token(model, folder, length, "after a restart")
    if found != expected:
        raise SystemExit("The first token or its logprobs differ after the restart.")
    print(f"{cold / warm:.0f}x sooner and bitwise the same, with {size / 2**20:,.0f} MiB read from {origin}")


def saver_seconds() -> float:
    ids = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("octavo-prefix-cache")}
    return sum(own.user_time + own.system_time for own in psutil.Process().threads() if own.id in ids)


def measure_throughput(model: str, folder: Path, rounds: int) -> None:
    """The two engines take turns on the same new prompts. A first, short round warms them up."""
    with LLM(model, backend="cpu") as plain, LLM(model, backend="cpu", prefix_cache_dir=folder) as saving:
        seconds: dict[LLM, list[float]] = {plain: [], saving: []}
        params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
        for number in range(1 + rounds):
            numbers = random.Random(1 + number)
            prompts = [random_prompt(plain, PROMPT_TOKENS if number else 17, numbers) for _ in range(REQUESTS)]
            for llm in list(seconds)[:: 1 if number % 2 else -1]:
                started = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                seconds[llm].append(time.perf_counter() - started)
                # The last step's blocks must not be written in the other engine's time.
                time.sleep(0.1)
        # This is far less noisy than the ratio, and counts the last step's blocks too.
        share = saver_seconds() / sum(seconds[saving])
    ratios = [without / own for without, own in zip(seconds[plain][1:], seconds[saving][1:], strict=True)]
    rate = REQUESTS * (PROMPT_TOKENS + OUTPUT_TOKENS) / statistics.median(seconds[plain][1:])
    print(
        f"throughput with saving: {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f}) of "
        f"{rate:.0f} tokens/s; the saver's thread took {share:.2%} of one core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="The length of the prompt that is restored.")
    parser.add_argument("--rounds", type=int, default=6, help="The rounds of the throughput measurement.")
    parser.add_argument("--parent", help="A folder on the disk to measure. Default: that of temporary files.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.parent) as folder:
        if options.tokens:
            measure_restart(options.model, Path(folder), options.tokens)
        if options.rounds:
            measure_throughput(options.model, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
