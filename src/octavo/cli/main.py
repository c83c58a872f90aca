"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from octavo.cli import chat, complete, doctor, exec_command, list_models, pull, run_batch, serve
from octavo.cli.bench import latency, scaling, throughput
from octavo.cli.bench import serve as bench_serve
from octavo.cli.command_line import CommandParser, Options, UsageError
from octavo.cli.signals import EXIT_INTERRUPTED, exit_now
from octavo.common.version import __version__
from octavo.errors import OctavoError

# Each has SUMMARY, GROUPS and run(options), and may have the COMMON_FLAGS that its short help shows.
_COMMANDS = {
    "serve": serve,
    "pull": pull,
    "list": list_models,
    "run-batch": run_batch,
    "chat": chat,
    "complete": complete,
    "doctor": doctor,
}
_BENCHMARKS = {"latency": latency, "throughput": throughput, "serve": bench_serve, "scaling": scaling}
_EVERY_COMMAND = _COMMANDS | {f"bench {name}": command for name, command in _BENCHMARKS.items()}
_EXIT_USAGE = 2


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser("octavo", description="Run and serve large language models.", allow_abbrev=False)
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.SUMMARY)
    commands.add_parser("exec", help=exec_command.SUMMARY)
    bench = commands.add_parser(
        "bench", help="Measure speed: latency, throughput, serve or scaling.", allow_abbrev=False
    )
    benchmarks = bench.add_subparsers(dest="benchmark", required=True)
    for name, command in _BENCHMARKS.items():
        benchmarks.add_parser(name, help=command.SUMMARY)
    count = 2 if arguments and arguments[0] == "bench" else 1
    parser.parse_args(arguments[:count] if len(arguments) >= count else [*arguments, "--help"])
    name = " ".join(arguments[:count])
    command = _EVERY_COMMAND[name]
    common = getattr(command, "COMMON_FLAGS", ())
    return CommandParser(name, command.SUMMARY, command.GROUPS, common).read(arguments[count:])


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    try:
        # The words after it are another program's, and not flags.
        if words and words[0] == "exec":
            return exec_command.run(words[1:])
        options = parse(words)
        _EVERY_COMMAND[options.command].run(options)
    except OctavoError as error:
        print(f"octavo error: {error}", file=sys.stderr)
        return _EXIT_USAGE if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush must not fail on the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def run_as_program(arguments: Sequence[str] | None = None) -> NoReturn:
    if (status := main(arguments)) == EXIT_INTERRUPTED:
        exit_now(status)
    sys.exit(status)
