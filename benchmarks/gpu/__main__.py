"""Tests and measures Octavo on this machine's GPU, with no network. It goes on after a failure, and writes one report.

kernels: every kernel against `reference`. setups: five set-ups at a reduced size. speed: a model of 8B sizes.
"""

import argparse
import os
import sys
import traceback
from pathlib import Path

from benchmarks.gpu import speed, suites
from benchmarks.gpu.section import Section
from octavo import EngineArgs
from octavo.cli.diagnosis import diagnose
from octavo.ops.hardware import read_environment

# Each part's title, and its seconds. They add up to less than ten minutes.
PARTS = {"kernels": ("Kernels", 170), "setups": ("Set-ups", 110), "speed": ("Speed", 290)}


def run_part(name: str, seconds: float) -> Section:
    try:
        return speed.measure(seconds) if name == "speed" else suites.run(suites.TESTS[name], seconds)
    except Exception:
        return Section.of_failure("The part itself failed.", traceback.format_exc())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"), help="Default: %(default)s.")
    parser.add_argument("--seconds", type=float, help="The time limit of each part, for a machine with few cores.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}. Give any of {', '.join(PARTS)}.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    has_gpu = bool(read_environment().gpus)
    rows = diagnose(EngineArgs("none"), has_model=False)
    lines = ["# Octavo's GPU check", "", *(f"- {label}: {text}" if label else f"\n## {text}\n" for label, text in rows)]
    if not has_gpu:
        lines += [
            "",
            "**No GPU was found, so nothing below ran on one.** Kernels run on the CPU, graphs are simulated.",
        ]
    options.report.parent.mkdir(parents=True, exist_ok=True)
    print("\n".join(lines), flush=True)
    failed = []
    for name in options.parts or PARTS:
        title, seconds = PARTS[name]
        # Interpreted kernels need far longer.
        section = run_part(name, options.seconds or seconds * (1 if has_gpu else 10))
        failed += [name] * section.has_failed
        own = ["", f"## {title}: {'FAILED' if section.has_failed else section.verdict}", "", *section.lines]
        print("\n".join(own), flush=True)
        lines += own
        options.report.write_text("\n".join([*lines, ""]), encoding="utf-8")
    print(f"\nThe report is in {options.report}.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
