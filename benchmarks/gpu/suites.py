"""Runs the tests that use a GPU where there is one. They mostly compile, so several processes share them."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.section import Section
from octavo.config.machine import usable_cores
from octavo.ops.hardware import read_environment
from tests.support.cuda import TRITON_OBSTACLE

ROOT = Path(__file__).parents[2]
TESTS = {
    # Compiling for other GPUs says nothing of this one.
    "kernels": ["tests/ops/cuda", "--ignore-glob=*_compile*.py"],
    "setups": ["tests/setups"],
}
_PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
_GPU_BYTES_FOR_A_PROCESS = 3 << 30


def run(selection: Sequence[str], seconds: float) -> Section:
    deadline = time.monotonic() + seconds
    listing = subprocess.run(
        [*_PYTEST, "--collect-only", "-q", "-rs", *selection], cwd=ROOT, capture_output=True, text=True
    )
    tests = [line for line in listing.stdout.splitlines() if re.match(r"\S+\.py::", line)]
    if not tests:
        return Section.of_failure("No test was found.", listing.stdout + listing.stderr)
    count = min(
        usable_cores(),
        len(tests),
        *(gpu.memory_bytes // _GPU_BYTES_FOR_A_PROCESS for gpu in read_environment().gpus[:1]),
    )
    outputs = _run_shares([tests[index :: max(1, count)] for index in range(max(1, count))], deadline)
    text = "\n".join(outputs)
    outcomes = dict(re.findall(r"(?m)^(\S+\.py::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", text))

    section = Section(["| Tests | Passed | Failed | Left out | Unfinished |", "|---|---|---|---|---|"])
    by_group: dict[str, Counter[str | None]] = {}
    for test in tests:
        by_group.setdefault(_group(test), Counter())[outcomes.get(test)] += 1
    for group, own in by_group.items():
        section.lines.append(
            f"| {group} | {own['PASSED']} | {own['FAILED'] + own['ERROR']} | {own['SKIPPED']} | {own[None]} |"
        )
    reasons = dict.fromkeys(re.findall(r"(?m)^SKIPPED \[\d+\] \S+ (.*)", listing.stdout + text))
    reasons |= dict.fromkeys([f"all tests of Triton's kernels. {TRITON_OBSTACLE}"] if TRITON_OBSTACLE else [])
    section.lines += ["", *(f"- Left out: {reason}" for reason in reasons)]
    if listing.returncode:
        section.fail("Some tests could not be loaded.", listing.stdout)
    # One fault often fails many tests, which then end alike but for their numbers.
    by_ending: dict[str, list[tuple[str, str]]] = {}
    for name, report in re.findall(r"(?ms)^_+ (\S[^\n]*?) _+\n(.*?)(?=^_+ \S|^={3,})", text):
        by_ending.setdefault(re.sub(r"\d", "", report.strip().rpartition("\n")[2]), []).append((name, report))
    for (name, report), *others in by_ending.values():
        section.fail(f"`{name}` failed{f', and {len(others)} more alike' * bool(others)}.", report)
    if unfinished := [test for test in tests if test not in outcomes]:
        ends = "\n".join(line for output in outputs for line in output.splitlines()[-2:])
        section.fail(f"{len(unfinished)} did not finish. If the time ran out, give this part more --seconds.", ends)
    section.has_failed |= bool({"FAILED", "ERROR"} & set(outcomes.values()))
    return section


def _group(test: str) -> str:
    file, _, name = test.partition("::")
    if "setups" not in file:
        return Path(file).stem.removeprefix("test_").replace("_", " ")
    return f"{name.removeprefix('test_').replace('_', ' ')}, {Path(file).stem.removeprefix('test_').replace('_', ' ')}"


def _run_shares(shares: list[list[str]], deadline: float) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        processes, logs = [], [Path(folder, f"{index}.log") for index in range(len(shares))]
        for share, log in zip(shares, logs, strict=True):
            log.with_suffix(".txt").write_text("\n".join(share))
            options = ["-v", "-rs", "--tb=short", "--show-capture=no", f"--basetemp={log.with_suffix('')}"]
            with log.open("w") as file:
                command = [*_PYTEST, *options, f"@{log.with_suffix('.txt')}"]
                processes.append(subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT))
        try:
            while time.monotonic() < deadline and any(process.poll() is None for process in processes):
                time.sleep(0.2)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [log.read_text(errors="replace") for log in logs]
