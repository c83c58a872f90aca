"""The time of one image request, against Transformers' `generate` in float32.

python -m benchmarks.image [--model MODEL] [--rounds 3] [--tokens 64] [--longest-edge PIXELS]

Each side goes from the picture and the question to text, with nothing cached. They take turns.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo import LLM, SamplingParams


def draw_picture() -> Image.Image:
    picture = Image.new("RGB", (640, 480), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((60, 140, 260, 340), fill="red")
    pen.rectangle((380, 140, 580, 340), fill="blue")
    return picture


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--longest-edge", type=int, help="Pixels before tiling; by default the model's own.")
    options = parser.parse_args()
    settings = {"size": {"longest_edge": options.longest_edge}} if options.longest_edge else {}

    llm = LLM(options.model, enable_prefix_caching=False, mm_processor_cache_gb=0, mm_processor_kwargs=settings)
    processor = AutoProcessor.from_pretrained(options.model, **settings)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32).eval()
    parts = [{"type": "image"}, {"type": "text", "text": "Describe this picture in detail."}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    picture, count = draw_picture(), options.tokens
    # The prompt's tokens and the answer, from each side.
    answers: dict[str, tuple[list[int], str]] = {}

    def ours() -> None:
        params = SamplingParams(temperature=0, min_tokens=count, max_tokens=count)
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": picture}}, params, use_tqdm=False)
        answers["Octavo"] = result.prompt_token_ids, result.outputs[0].text

    def theirs() -> None:
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        answers["Transformers"] = prompt, processor.decode(tokens[0, len(prompt) :], skip_special_tokens=True)

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(options.rounds)]
    if answers["Octavo"][0] != answers["Transformers"][0]:
        raise SystemExit("The two sides had different prompts, so their times do not compare.")
    for (name, (prompt, answer)), times in zip(answers.items(), zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.2f} s for {len(prompt)} + {count} tokens: {answer!r}")
    print(f"median ratio {statistics.median(second / first for first, second in rounds):.2f}")


if __name__ == "__main__":
    main()
