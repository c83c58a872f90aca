"""A server's memory with each model, less that of a server with a tiny one, and its peak while loading.

python -m benchmarks.memory MODEL 'MODEL --quantization int4' ...      (Linux only)
"""

from __future__ import annotations

import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model


def measure(model: str, *flags: str) -> tuple[int, int, float]:
    """Resident bytes after one request, their peak, and the seconds until then."""
    started = time.perf_counter()
    with running_server(model, *flags) as server:
        server.client.completions.create(model=server.model, prompt="Hello", max_tokens=4)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    sizes = {name: int(size) * 1024 for name, size in re.findall(r"(Vm\w+):\s+(\d+)", status)}
    return sizes["VmRSS"], sizes["VmHWM"], time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        baseline = measure(save_tiny_model(folder))[0]
    print(f"A tiny model's server: {baseline / 1e6:.0f} MB\n")
    print("| Model | Files, MB | Memory, MB | Ratio | Peak above that, MB | Start, s |\n|---|---|---|---|---|---|")
    for line in sys.argv[1:]:
        model, *flags = shlex.split(line)
        final, peak, seconds = measure(model, *flags)
        path = Path(model) if Path(model).exists() else Path(hf_hub_download(model, "config.json")).parent
        stored = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
        used = final - baseline
        print(
            f"| {shlex.join([Path(model).name, *flags])} | {stored / 1e6:.0f} | {used / 1e6:.0f} | {used / stored:.2f} "
            f"| {(peak - final) / 1e6:.0f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
