"""Prints pip's arguments for the PyTorch that suits this machine. The argument is the index of its CPU builds.

On Linux the default build brings several GB of CUDA, which is of no use without an NVIDIA GPU.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys


def choose_torch(cpu_index: str) -> list[str]:
    has_gpu = shutil.which("nvidia-smi") or os.path.exists("/proc/driver/nvidia")
    if sys.platform != "linux" or has_gpu:
        return ["torch"]
    command = [sys.executable, "-m", "pip", "index", "versions", "torch", "--index-url", cpu_index]
    listing = subprocess.run(
        [*command, "--retries", "0", "--timeout", "15"], capture_output=True, encoding="utf-8", errors="replace"
    )
    # The newest comes first.
    if found := re.search(r"[\d.]+\+cpu\b", listing.stdout):
        # With no index that answers, pip may still have found the file among its links.
        return [f"torch=={found[0]}", "--extra-index-url", cpu_index, "--retries", "1"]
    print(f"No CPU build of PyTorch is to be had from {cpu_index}, so the default one is taken.", file=sys.stderr)
    return ["torch"]


if __name__ == "__main__":
    print(*choose_torch(sys.argv[1]))
