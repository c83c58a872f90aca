"""A model of 8B sizes in each format, against the GPU's measured limits and against Transformers."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.checkpoints import FORMATS, Sizes, save_checkpoint
from benchmarks.gpu.section import Section
from benchmarks.gpu.suites import ROOT
from octavo.ops.hardware import read_environment

_TARGETS = "On an H100, the targets are 80% of the bandwidth at 16 bits, 60% at 4 bits, and 70% of cuBLAS's rate."


def measure(seconds: float) -> Section:
    gpus = read_environment().gpus
    if not gpus:
        return Section(["It needs a GPU."], verdict="left out")
    sizes = Sizes()
    # In 16 bits, beside the two matrices of the vocabulary, and with room for a cache.
    room = min(0.7 * gpus[0].memory_bytes, 0.8 * shutil.disk_usage(tempfile.gettempdir()).free)
    fitting = int(room / 2 - 2 * sizes.vocabulary * sizes.hidden) // sizes.layer_values
    return measure_model(replace(sizes, layers=max(1, min(sizes.layers, fitting))), "cuda", seconds)


def measure_model(sizes: Sizes, device: str, seconds: float) -> Section:
    deadline, faults, kernels = time.monotonic() + seconds, Section(), []

    def run(timer: str, *model: str) -> dict[str, float] | None:
        command = [sys.executable, "-m", "benchmarks.gpu.timings", timer, device, *model]
        # One that hangs leaves time for the others.
        limit = max(1, min(deadline - time.monotonic(), seconds / 2))
        try:
            process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            faults.fail(f"Timing {timer} took over {limit:.0f} s. Give this part more --seconds.")
            return None
        if process.returncode or re.search("failed its check|without CUDA graphs", process.stderr):
            faults.fail(f"Timing {timer} failed, or Octavo replaced a kernel.", process.stderr)
        kernels.extend(re.findall(r"back end (.*)", process.stderr))
        return None if process.returncode else json.loads(process.stdout.splitlines()[-1])

    if (limits := run("limits")) is None:
        return faults
    rates, token_bytes, peer = {}, {}, None
    # 16 bits come last, so that a slow peer costs no figure of Octavo's.
    for name in reversed(FORMATS):
        if time.monotonic() > deadline:
            faults.fail(f"No time was left for {name}. Give this part more --seconds.")
            continue
        with tempfile.TemporaryDirectory() as folder:
            token_bytes[name] = save_checkpoint(Path(folder), sizes, name)
            rates[name] = run("octavo", folder)
            peer = peer if FORMATS[name] else run("transformers", folder)

    lines = [
        f"The model has {sizes.layers} of Llama 3.1 8B's {Sizes.layers} layers. A copy moves "
        f"{limits['bandwidth'] / 1e9:,.0f} GB/s, and cuBLAS does {limits['arithmetic'] / 1e12:,.0f} TFLOP/s. "
        f"Rates are tokens a second. cuBLAS and Transformers have 16 bits. {_TARGETS}",
        "",
        "| Weights | One stream | Of the bandwidth | Prefill | Of cuBLAS's rate | 64 clients | Over Transformers |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, own in reversed(rates.items()):
        if own is not None:
            bandwidth = own["decode"] * token_bytes[name] / limits["bandwidth"]
            arithmetic = own["prefill"] * 2 * sizes.prompt_values / limits["arithmetic"]
            ratio = f"{own['clients'] / peer['clients']:.2f}x" if peer else ""
            lines.append(
                f"| {name} | {own['decode']:,.1f} | {bandwidth:.0%} | {own['prefill']:,.0f} | {arithmetic:.0%} "
                f"| {own['clients']:,.0f} | {ratio} |"
            )
    return Section([*lines, "", *(f"- {line}" for line in kernels), *faults.lines], faults.has_failed, "measured")
