"""A program that kills the processes named on its command line when its input ends, as it does with its parent.

After SIGKILL, the agents of a local Ray cluster would spend a minute on telling a head that has gone too.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

import psutil


def main() -> None:
    if sys.platform != "win32":
        # Out of reach of a signal to the parent's group.
        os.setsid()
    # These objects know their process's start time, so they never kill another that has taken over the id.
    processes = []
    for word in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(word)))
    sys.stdin.buffer.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
