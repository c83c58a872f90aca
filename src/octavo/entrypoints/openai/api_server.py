"""`python -m octavo.entrypoints.openai.api_server` is `octavo serve`."""

import sys

from octavo.cli.main import run_as_program

if __name__ == "__main__":
    run_as_program(["serve", *sys.argv[1:]])
