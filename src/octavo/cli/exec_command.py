"""`octavo exec`."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from octavo.cli.command_line import UsageError

SUMMARY = "Run a command in which `import vllm` gives Octavo."

_HOOK_FOLDER = str(Path(__file__).with_name("exec_path"))
# As a shell reports them.
_EXIT_NOT_RUNNABLE, _EXIT_NOT_FOUND = 126, 127


def run(arguments: Sequence[str]) -> int:
    """Becomes the command, so that signals and the exit status need no passing on. Windows has to wait for it."""
    name, *words = _read_command(arguments)
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    python_path = os.pathsep.join([_HOOK_FOLDER, *(path for path in paths if path != _HOOK_FOLDER)])
    environment = {**os.environ, "PYTHONPATH": python_path}
    # Octavo's own environment may not be the active one.
    program = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")) or name
    try:
        if sys.platform == "win32":
            # The command gets Ctrl-C from the console, and decides for itself whether to end.
            for number in (signal.SIGINT, signal.SIGBREAK):
                signal.signal(number, lambda *_: None)
            return subprocess.call([program, *words], env=environment)
        else:  # noqa: RET505
            # Python ignores these two, and the command would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            # Python finds its environment by the first word, so that must be the path that was found.
            os.execvpe(program, [program, *words], environment)
    except OSError as error:
        print(f"octavo error: Cannot run {name}: {error.strerror}. Give a program's name or path.", file=sys.stderr)
        return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_NOT_RUNNABLE


def _read_command(arguments: Sequence[str]) -> Sequence[str]:
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help"):
        argparse.ArgumentParser("octavo exec", "%(prog)s COMMAND [ARGUMENT ...]", SUMMARY).parse_args([first])
    command = arguments[1:] if first == "--" else arguments
    if not (command and command[0]) or (first.startswith("-") and first != "--"):
        raise UsageError("Give a command and no flags before it, as in: octavo exec python script.py")
    return command
