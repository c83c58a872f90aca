"""`python -m octavo.entrypoints.openai.run_batch` is `octavo run-batch`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "run-batch")
    runpy.run_module("octavo", run_name="__main__")
