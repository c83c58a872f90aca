"""The size of SmolLM2-360M-Instruct in each format, and its KL divergence from the original.

python -m benchmarks.quantization [FILE.gguf ...]
"""

from __future__ import annotations

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from octavo.checkpoints.discovery import find_model
from octavo.config.arguments import EngineArgs
from octavo.weights.quantize import QUANTIZERS
from tests.support.logits import mean_kl, octavo_logprobs
from tests.support.quantized_models import save_quantized
from tests.support.text import english_text

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMES = ("awq", "gptq-int4", "gptq-int8", "w4a16", "w8a8", "fp8-dynamic", "fp8-block", "nf4-double", "fp4-double")


def main() -> None:
    logging.getLogger("octavo").setLevel(logging.WARNING)
    token_ids = AutoTokenizer.from_pretrained(MODEL).encode(english_text())[:1024]
    expected = octavo_logprobs(MODEL, token_ids)

    def report(label: str, model: str, **arguments: Any) -> None:
        size = find_model(EngineArgs(model)).open_checkpoint().stored_bytes
        divergence = mean_kl(expected, octavo_logprobs(model, token_ids, **arguments))
        print(f"| {label} | {size / 1e6:.0f} | {divergence:.2g} |", flush=True)

    print("| Format | Files, MB | KL |\n|---|---|---|")
    for path in sys.argv[1:]:
        report(Path(path).name, path)
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory() as folder:
            save_quantized(MODEL, folder, scheme, group_size=64, dequantized=False)
            report(scheme, folder)
    for name in QUANTIZERS:
        report(f"--quantization {name}", MODEL, quantization=name)
    for name in ("fp8_e4m3", "fp8_e5m2"):
        report(f"--kv-cache-dtype {name}", MODEL, kv_cache_dtype=name)


if __name__ == "__main__":
    main()
