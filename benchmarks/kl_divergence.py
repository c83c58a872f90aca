"""The mean KL divergence from Transformers in float32, for Octavo and for llama.cpp on the same GGUF file.

python -m benchmarks.kl_divergence LLAMA_PERPLEXITY FLOAT_MODEL FILE.gguf --context 7168 --folder DIR

The text is cut into chunks of the context, and the second half of each is scored, as llama-perplexity does. The folder
keeps both peers' logprobs for later runs, at 0.3 MB a scored token for SmolLM2.
"""

from __future__ import annotations

import argparse
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from tests.support.logits import octavo_logprobs

# llama-perplexity stores no logit further below the best one.
LOGIT_RANGE = 16


def llama_cpp_logprobs(program: str, model: Path, context: int, chunks: int, folder: Path) -> tuple[Tensor, Tensor]:
    """Tokens of [chunks, context], and logprobs of [scored tokens, vocabulary]."""
    saved = folder / f"{model.stem}-{context}x{chunks}.logits"
    if not saved.exists():
        text, partial = folder / "text.txt", saved.with_suffix(".partial")
        text.write_text(" ".join(" ".join(topics.values()).split())[:200_000], encoding="utf-8")
        flags = ["-m", model, "-f", text, "-c", context, "--chunks", chunks, "--save-all-logits", partial]
        subprocess.run([program, *map(str, flags), "-t", str(torch.get_num_threads())], check=True, capture_output=True)
        partial.rename(saved)
    with saved.open("rb") as file:
        _, vocabulary, _ = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, chunks * context).reshape(chunks, context)
        rows = np.fromfile(file, [("step", "f4"), ("lowest", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    logprobs = rows["codes"][:, :vocabulary] * rows["step"][:, None] + rows["lowest"][:, None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(logprobs)


def scored(logprobs: Tensor) -> Tensor:
    return logprobs[len(logprobs) // 2 : -1]


def float_logprobs(model: str, tokens: Tensor, folder: Path) -> Tensor:
    saved = folder / f"{Path(model).name}-{tokens.shape[1]}x{len(tokens)}.pt"
    if not saved.exists():
        from transformers import AutoModelForCausalLM

        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        with torch.no_grad():
            logprobs = [scored(loaded(chunk[None], use_cache=False).logits[0]).log_softmax(1) for chunk in tokens]
        torch.save((tokens, torch.cat(logprobs)), saved)
    own_tokens, all_logprobs = torch.load(saved)
    assert torch.equal(own_tokens, tokens), f"{saved} is of another text"
    return all_logprobs


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    def clipped(logprobs: Tensor) -> Tensor:
        return logprobs.double().clamp(min=logprobs.amax(1, keepdim=True) - LOGIT_RANGE).log_softmax(1)

    pairs = zip(map(clipped, expected.split(64)), map(clipped, actual.split(64)), strict=True)
    return sum(float((left.exp() * (left - right)).sum()) for left, right in pairs) / len(expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_perplexity")
    parser.add_argument("float_model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=1)
    parser.add_argument("--folder", type=Path, required=True)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    tokens, theirs = llama_cpp_logprobs(args.llama_perplexity, args.file, args.context, args.chunks, args.folder)
    expected = float_logprobs(args.float_model, tokens, args.folder)
    ours = torch.cat([scored(octavo_logprobs(args.file, chunk.tolist(), decoded=0)) for chunk in tokens])
    our_kl, their_kl = mean_kl(expected, ours), mean_kl(expected, theirs)
    print(
        f"{args.file.name}, {len(expected)} tokens at a context of {args.context}: "
        f"Octavo {our_kl:.5f}, llama.cpp {their_kl:.5f}, {our_kl / their_kl:.3f}x"
    )


if __name__ == "__main__":
    main()
