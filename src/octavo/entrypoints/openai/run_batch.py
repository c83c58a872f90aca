"""`python -m octavo.entrypoints.openai.run_batch` is `octavo run-batch`."""

import sys

from octavo.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
