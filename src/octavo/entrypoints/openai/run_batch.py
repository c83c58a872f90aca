"""`python -m octavo.entrypoints.openai.run_batch` is `octavo run-batch`."""

import sys

from octavo.cli.main import run_as_program

if __name__ == "__main__":
    run_as_program(["run-batch", *sys.argv[1:]])
