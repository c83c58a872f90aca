"""`octavo run-batch`."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.cli.batch_files import Entry, ResultFile, read_entries, write_result
from octavo.cli.command_line import Options, UsageError
from octavo.cli.loading import running_engine
from octavo.cli.signals import EXIT_INTERRUPTED, EXIT_TERMINATED, exit_now, hearing_signals
from octavo.config.arguments import EngineArgs, option
from octavo.errors import EngineDeadError, InvalidRequestError
from octavo.logs import logger
from octavo.server.options import ServerOptions

_Answer = Callable[[str, dict[str, Any]], Awaitable[tuple[int, dict[str, Any]]]]


@dataclass
class _BatchOptions:
    input_file: str | None = option(None, "The requests, one on each line, in OpenAI's batch format.", aliases=("-i",))
    output_file: str | None = option(None, "Where the results go. A rerun keeps those it finds.", aliases=("-o",))


SUMMARY = "Answer a file of requests in OpenAI's batch format."
GROUPS = {"files": _BatchOptions, "replies": ServerOptions, "engine": EngineArgs}


def run(options: Options) -> None:
    # The output is fit to resume at every moment, so a signal need not wait for a step or a load.
    with hearing_signals(lambda is_interrupt: exit_now(EXIT_INTERRUPTED if is_interrupt else EXIT_TERMINATED)):
        _run(options)


def _run(options: Options) -> None:
    files = options.build(_BatchOptions)
    if not (files.input_file and files.output_file):
        raise UsageError("Name both files, as in: octavo run-batch MODEL -i requests.jsonl -o results.jsonl")
    arguments, serving = options.build(EngineArgs), options.build(ServerOptions)
    entries = read_entries(files.input_file)
    results = ResultFile(files.output_file, files.input_file, entries)
    pending = results.pending([*serving.model_names(arguments), *serving.adapters(arguments)])
    if done := len(entries) - len(pending):
        logger.info("%s already has %d of the %d results", files.output_file, done, len(entries))
    if not pending:
        # A kill may have come before the results were put in order.
        with results.appending():
            return

    from tqdm import tqdm

    from octavo.server.answer import answer
    from octavo.server.service import ModelService

    failed = 0
    with running_engine(arguments, serving) as engine:
        ask = functools.partial(answer, ModelService(engine, serving))
        with results.appending() as file, tqdm(desc="Batch", total=len(entries), initial=done, unit="req") as bar:

            def record(entry: Entry, status: int, body: dict[str, Any]) -> None:
                nonlocal failed
                write_result(file, entry, status, body)
                failed += status != 200
                bar.update()

            # Twice what the engine runs, so that a request is ready for each place that comes free.
            asyncio.run(answer_all(pending, ask, record, 2 * arguments.max_num_seqs * arguments.data_parallel_size))
    if failed:
        logger.warning("%d of the %d requests failed. See `error` in %s.", failed, len(entries), files.output_file)


async def answer_all(
    entries: Sequence[Entry], ask: _Answer, record: Callable[[Entry, int, dict[str, Any]], None], concurrency: int
) -> None:
    from octavo.server.errors import describe_error

    waiting = iter(entries)

    async def work() -> None:
        for entry in waiting:
            if entry.fault is not None:
                status, body = describe_error(InvalidRequestError(f"Line {entry.number} {entry.fault}"))
            else:
                request = json.loads(entry.text)
                status, body = await ask(request["url"], request["body"])
            if status == 503:
                raise EngineDeadError(f"{body['error']['message']} Run the command again to resume.")
            record(entry, status, body)

    await asyncio.gather(*(work() for _ in range(min(concurrency, len(entries)))))
