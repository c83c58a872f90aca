import argparse
import sys
import tempfile
from pathlib import Path

import benchmarks.soak
from benchmarks.soak.plan import make_plan
from benchmarks.soak.run import soak


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=benchmarks.soak.__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not 0 < 4 * arguments.clients <= arguments.requests:
        parser.error("There must be a client, and at least 4 requests for each.")
    with tempfile.TemporaryDirectory() as folder:
        print("Asking each good request alone.", flush=True)
        plan = make_plan(Path(folder), arguments.requests, arguments.seed)
        report = soak(plan, arguments.clients, lambda line: print(line, flush=True))
    print("", *report.figures, "", *(f"FAILED: {failure}" for failure in report.failures), sep="\n")
    print("The soak failed." if report.failures else "The soak passed.")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
