"""Compares the tokens that a model's draft head proposes in Octavo and in llama.cpp, on tiny models of each family.

python -m benchmarks.draft_heads LLAMA_CPP_SOURCE LLAMA_SERVER [CASE ...]

llama.cpp's converter makes the GGUF file. Octavo drafts from that file and from the checkpoint that it was made from.
"""

from __future__ import annotations

import json
import logging
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

# It comes first, since it decides which `gguf` package is imported.
from benchmarks.gguf_conversions import DRAFTING_CASES, convert, save_family  # isort: skip

import transformers

from octavo import LLM, SamplingParams
from octavo.executor.speculation import speculator
from octavo.executor.speculation.head_proposer import HeadProposer
from octavo.executor.speculation.proposer import DraftCandidate
from tests.support.draft_heads import Head, recorded_drafts
from tests.support.logits import random_token_ids

DEPTH, OUTPUT_LENGTH = 3, 40
LENGTHS = (5, 50, 150)
# llama.cpp cannot take back Qwen3-Next's states. It replays the step after a rejection, and its head then gets the
# hidden state of a rejected token. So only the first draft of each prompt is compared, over more prompts.
REPLAYED_CASE, REPLAYED_LENGTHS = "qwen3next", range(5, 150, 10)
# In llama.cpp's log: a draft token, or the position of the token that those before it follow.
_LOGGED = re.compile(r"draft candidate +0, pos +\d+: +(\d+)|generate_draft: id=\d+, #tokens=(\d+)")
_START_SECONDS = 15

# A prompt's reply, and the drafts by the position of the token that they follow.
Run = tuple[list[int], dict[int, list[int]]]


def ask(process: subprocess.Popen[bytes], port: int, prompt: list[int]) -> list[int] | None:
    """The reply, once the server has started. None if it fails."""
    body = {"prompt": prompt, "n_predict": OUTPUT_LENGTH, "temperature": 0, "return_tokens": True}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            with urllib.request.urlopen(request) as response:
                return list(json.load(response)["tokens"])
        except OSError:
            time.sleep(0.2)
    return None


def run_llama_cpp(server: str, path: Path, prompt: list[int]) -> Run:
    """With a server of its own, since a slot starts from the last hidden state of its previous request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c 512 -v -fa off --no-warmup --spec-type draft-mtp"
    options += f" --spec-draft-n-max {DEPTH} --spec-draft-p-min 0 -ctk f32 -ctv f32 -ctkd f32 -ctvd f32"
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen([server, "-m", str(path), *options.split()], stdout=log, stderr=log) as process:
            try:
                reply = ask(process, port, prompt)
            finally:
                process.terminate()
        log.seek(0)
        text = log.read().decode(errors="replace")
    if reply is None:
        sys.exit(f"llama.cpp gave no reply. Its log ends:\n{text[-2000:]}")
    drafts: dict[int, list[int]] = {}
    draft: list[int] = []
    for token_id, position in _LOGGED.findall(text):
        if token_id:
            draft.append(int(token_id))
        elif draft:
            drafts[int(position)], draft = draft, []
    return reply, drafts


def run_octavo(path: Path, prompt: list[int], length: int) -> Run:
    """Like llama.cpp, it drafts in every step and reads the whole prompt."""

    def choose_longest(candidates: Sequence[DraftCandidate], *_: Any, **__: Any) -> None:
        for candidate in candidates:
            candidate.length = len(candidate.chances)

    config = {"method": "mtp", "num_speculative_tokens": DEPTH}
    with (
        patch.multiple(speculator, choose_lengths=choose_longest, can_pay=lambda *_, **__: True),
        patch.object(HeadProposer, "choose_first_read", lambda *_: 0),
        recorded_drafts() as drafts,
        LLM(str(path), backend="cpu", num_threads=1, kv_cache_dtype="float32", speculative_config=config) as llm,
    ):
        [result] = llm.generate(
            [prompt], SamplingParams(temperature=0, max_tokens=length, ignore_eos=True), use_tqdm=False
        )
    return list(result.outputs[0].token_ids), {len(draft.context) - 1: draft.token_ids for draft in drafts}


def check_family(case: str, server: str, root: Path) -> bool:
    folder = root / "checkpoint"
    # llama.cpp takes a delta net's keys and values to be of one size.
    model, _ = save_family(case, folder, linear_key_head_dim=16)
    Head(model.config).add_to(folder)
    path = convert(folder, root / "model.gguf", has_draft_layer=True)
    counts = {"GGUF": [0, 0], "safetensors": [0, 0]}
    for length in REPLAYED_LENGTHS if case == REPLAYED_CASE else LENGTHS:
        prompt = random_token_ids(length, seed=length)
        reply, drafts = run_llama_cpp(server, path, prompt)
        if case == REPLAYED_CASE:
            drafts = dict(list(drafts.items())[:1])
        for source, count in zip((path, folder), counts.values(), strict=True):
            # Longer, so that no draft is cut short.
            our_reply, ours = run_octavo(source, prompt, len(reply) + DEPTH + 1)
            if our_reply[: len(reply)] != reply:
                print(f"{case}: the replies to a prompt of {len(prompt)} differ")
            for position, draft in drafts.items():
                count[0] += sum(first == second for first, second in zip(draft, ours.get(position, ()), strict=False))
                count[1] += len(draft)
    figures = ", ".join(f"{same} of {total} from {name}" for name, (same, total) in counts.items())
    print(f"{case:12}draft tokens that are llama.cpp's: {figures}")
    return all(0 < same == total for same, total in counts.values())


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results = []
    for case in sys.argv[3:] or DRAFTING_CASES:
        with tempfile.TemporaryDirectory() as root:
            results.append(check_family(case, str(Path(sys.argv[2]).expanduser()), Path(root)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
