"""The share of the memory's read bandwidth that decoding one stream uses, with the two measured in turn.

python -m benchmarks.bandwidth_share MODEL MEGABYTES_READ_FOR_A_TOKEN

On a shared machine the bandwidth changes from second to second, so a figure from another moment says little.
"""

from __future__ import annotations

import argparse
import statistics
import time

from octavo import LLM, SamplingParams
from octavo.config.placement import default_thread_count
from octavo.ops.cpu import _native

PROBE_BYTES = 384 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("megabytes", type=float)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    probe = _native.Context("portable", default_thread_count())
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    used, limits = [], []
    with LLM(args.model, speculation=False) as llm:
        for _ in range(1 + args.rounds):
            start = time.perf_counter()
            llm.generate({"prompt_token_ids": [100]}, params, use_tqdm=False)
            used.append(24 * args.megabytes / 1e3 / (time.perf_counter() - start))
            limits.append(_native.read_bandwidth(probe, PROBE_BYTES, 0) / 1e9)
    shares = [own / limit for own, limit in zip(used[1:], limits[1:], strict=True)]
    print(
        f"{statistics.median(used[1:]):.1f} of {statistics.median(limits[1:]):.1f} GB/s: "
        f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    )


if __name__ == "__main__":
    main()
