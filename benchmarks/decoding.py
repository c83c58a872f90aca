"""Weight bytes read a second while one stream decodes, for each format, as a ratio to the first.

python -m benchmarks.decoding Q4_0.gguf [FLOAT_MODEL]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from octavo import LLM, SamplingParams
from tests.support.quantized_models import save_quantized

SCHEMES = ("awq", "gptq-int4", "nf4-double", "fp8-dynamic")
TOKENS, ROUNDS = 32, 9


def rate(llm: LLM) -> float:
    started = time.perf_counter()
    llm.generate([[100]], SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True), use_tqdm=False)
    return TOKENS / (time.perf_counter() - started)


def main(gguf: str, floats: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    source = floats if Path(floats).is_dir() else snapshot_download(floats, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        paths = {"GGUF": Path(gguf), "16-bit": Path(source)} | {scheme: Path(folder, scheme) for scheme in SCHEMES}
        for scheme in SCHEMES:
            save_quantized(floats, paths[scheme], scheme, group_size=64, dequantized=False)
        # The embedding is tied, so a token reads every weight.
        sizes = {
            name: sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
            for name, path in paths.items()
        }
        engines = {name: LLM(path, speculation=False) for name, path in paths.items()}
    rounds = [{name: rate(llm) for name, llm in engines.items()} for _ in range(1 + ROUNDS)][1:]
    for name, size in sizes.items():
        tokens = statistics.median(rates[name] for rates in rounds)
        ratio = statistics.median(rates[name] * size / (rates["GGUF"] * sizes["GGUF"]) for rates in rounds)
        print(f"{name:12} {size / 1e6:5.0f} MB {tokens:6.1f} tokens/s {tokens * size / 1e9:5.1f} GB/s {ratio:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
