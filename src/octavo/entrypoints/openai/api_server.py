"""`python -m octavo.entrypoints.openai.api_server` is `octavo serve`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    runpy.run_module("octavo", run_name="__main__")
