"""The longest gap of a stream while another request's image is encoded, and the time of that image alone.

python -m benchmarks.image_gaps [--side 896] [--depth 2]

The model is a tiny decoder under a tower with the width of Qwen2-VL's and random weights. It runs on one thread, and
times are that thread's CPU time, also for the scheduler, so other programs do not disturb them.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from itertools import pairwise

from octavo import EngineArgs, LLMEngine
from octavo.scheduler.core import EngineCore
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.vision_models import save_tiny_vision_model


def run(engine: LLMEngine, side: int, has_stream: bool) -> tuple[float, list[float]]:
    """The seconds to the image's first token, and the gaps of the stream until then."""
    if has_stream:
        engine.add_request("stream", "Hello", greedy(max_tokens=4000))
        engine.step()
    engine.add_request("image", image_prompt("qwen2_vl", [noise(side, side, has_stream)]), greedy(max_tokens=1))
    times, answered = [time.thread_time()], set[str]()
    while "image" not in answered:
        answered = {output.request_id for output in engine.step()}
        if "stream" in answered:
            times.append(time.thread_time())
    return time.thread_time() - times[0], [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=896, help="Of the image, in pixels.")
    parser.add_argument("--depth", type=int, default=2, help="The tower's layers. The real one has 32.")
    options = parser.parse_args()
    EngineCore.__init__.__defaults__ = (time.thread_time,)
    with tempfile.TemporaryDirectory() as folder:
        tower = {"depth": options.depth, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16}
        model = save_tiny_vision_model(folder, "qwen2_vl", vision_config=tower)
        engine = LLMEngine.from_engine_args(EngineArgs(model, num_threads=1, dtype="bfloat16"))
        print(f"alone: {run(engine, options.side, has_stream=False)[0]:.2f} s")
        seconds, gaps = run(engine, options.side, has_stream=True)
        print(f"beside a stream: {seconds:.2f} s, with {len(gaps)} tokens and a longest gap of {max(gaps):.2f} s")


if __name__ == "__main__":
    main()
