"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence

from octavo.cli import chat, serve
from octavo.errors import OctavoError
from octavo.version import __version__

# Each has SUMMARY, add_arguments(parser) and run(options).
_COMMANDS = {"serve": serve, "chat": chat}
_FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")
_EXIT_INTERRUPTED = 130


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    # No abbreviations: a script that used one would break when a later flag starts alike.
    parser = argparse.ArgumentParser(
        prog="octavo", description="Run and serve large language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False)
        )
    dashed = [_FLAG_NAME.sub(lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]
    return parser.parse_args(dashed or ["--help"])


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        _COMMANDS[options.command].run(options)
    except OctavoError as error:
        print(f"octavo error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush must not fail on the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
