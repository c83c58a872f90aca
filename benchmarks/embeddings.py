"""`LLM.embed` on texts of mixed length, against Transformers in float32 on length-sorted batches of 32.

python -m benchmarks.embeddings [MODEL]

The model must pool by the mean. Both sides are timed from the texts to the vectors.
"""

from __future__ import annotations

import random
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

from octavo import LLM

TEXT_COUNT, BATCH_SIZE, ROUNDS = 256, 32, 5


def make_texts() -> list[str]:
    """From queries of a few words to passages of 120, evenly on a log scale."""
    words, rng = [word for word in " ".join(topics.values()).split() if word.isalpha()], random.Random(0)
    spans = [(rng.randrange(len(words) - 120), round(4 * 30 ** rng.random())) for _ in range(TEXT_COUNT)]
    return [" ".join(words[start : start + count]) for start, count in spans]


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
    texts, llm = make_texts(), LLM(name, device="cpu")
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)

    def ours() -> torch.Tensor:
        return torch.tensor([result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)])

    @torch.inference_mode()
    def theirs() -> torch.Tensor:
        encoded = tokenizer(texts).input_ids
        order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
        vectors = torch.empty(len(texts), model.config.hidden_size)
        for start in range(0, len(order), BATCH_SIZE):
            indices = order[start : start + BATCH_SIZE]
            inputs = tokenizer.pad({"input_ids": [encoded[index] for index in indices]}, return_tensors="pt")
            vectors[indices] = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(vectors)

    def rate(embed: Callable[[], torch.Tensor]) -> float:
        started = time.perf_counter()
        embed()
        return len(texts) / (time.perf_counter() - started)

    cosine = torch.cosine_similarity(ours(), theirs()).min()
    rounds = [(rate(ours), rate(theirs)) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"{len(texts)} texts, {sum(map(len, tokenizer(texts).input_ids)):,} tokens, lowest cosine {cosine:.6f}")
    print(f"Octavo {own:.0f} texts/s, Transformers {other:.0f} texts/s, median ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
