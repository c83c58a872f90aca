"""`octavo run-batch`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.cli.batch_files import Entry, ResultFile, read_entries, write_result
from octavo.cli.command_line import Options, UsageError
from octavo.cli.loading import running_models
from octavo.cli.signals import EXIT_INTERRUPTED, EXIT_TERMINATED, exit_now, handling_signals
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs, option
from octavo.errors import EngineDeadError, InvalidRequestError, OctavoError
from octavo.server.serving.options import ServerOptions

_Answer = Callable[[str, dict[str, Any]], Awaitable[tuple[int, dict[str, Any]]]]


@dataclass
class _BatchOptions:
    input_file: str | None = option(None, "The requests, one on each line, in OpenAI's batch format.", aliases=("-i",))
    output_file: str | None = option(None, "Where the results go. A rerun keeps those it finds.", aliases=("-o",))


SUMMARY = "Answer a file of requests in OpenAI's batch format."
GROUPS = {"files": _BatchOptions, "replies": ServerOptions, "engine": EngineArgs}
COMMON_FLAGS = ("input_file", "output_file", "config", "max_model_len", "quantization", "device")


def run(options: Options) -> None:
    # The output is fit to resume at every moment, so a signal need not wait for a step or a load.
    with handling_signals(lambda is_interrupt: exit_now(EXIT_INTERRUPTED if is_interrupt else EXIT_TERMINATED)):
        _run(options)


def _run(options: Options) -> None:
    files = options.build(_BatchOptions)
    if not (files.input_file and files.output_file):
        raise UsageError("Name both files, as in: octavo run-batch MODEL -i requests.jsonl -o results.jsonl")
    arguments, serving = options.build(EngineArgs), options.build(ServerOptions)
    entries = read_entries(files.input_file)
    results = ResultFile(files.output_file, files.input_file, entries)
    with results.locked():
        failed = _complete(results, files.output_file, entries, arguments, serving)
    if failed == len(entries):
        raise OctavoError(f"{failed} of the {failed} requests failed. See `error` in {files.output_file}.")
    if failed:
        logger.warning("%d of the %d requests failed. See `error` in %s.", failed, len(entries), files.output_file)


def _complete(
    results: ResultFile, name: str, entries: Sequence[Entry], arguments: EngineArgs, serving: ServerOptions
) -> int:
    """Answers the entries that have no result yet, and returns how many of them failed."""
    from tqdm import tqdm

    from octavo.cli.batch_fingerprint import Fingerprints
    from octavo.cli.batch_routes import BatchRoutes
    from octavo.cli.batch_seeds import SeedingEngine

    fingerprints = Fingerprints(arguments, serving)
    names = [*serving.model_names(arguments), *serving.unlisted_names(arguments), *serving.adapters(arguments)]
    pending = results.pending(names, fingerprints.of)
    if done := len(entries) - len(pending):
        logger.info("%s already has %d of the %d results", name, done, len(entries))
    if not pending:
        # A kill may have come before the results were put in order.
        with results.appending():
            return 0

    failed = 0
    with running_models(arguments, serving, SeedingEngine) as models:
        # At once, while the files are still those that were loaded.
        fingerprints.of(pending[0])
        ask = BatchRoutes(models).answer
        with results.appending() as file, tqdm(desc="Batch", total=len(entries), initial=done, unit="req") as bar:

            def record(entry: Entry, status: int, body: dict[str, Any]) -> None:
                nonlocal failed
                write_result(file, entry, status, body, fingerprints.of(entry))
                failed += status != 200
                bar.update()

            # Twice what the engine runs, so that a request is ready whenever another finishes.
            asyncio.run(answer_all(pending, ask, record, 2 * arguments.max_num_seqs * arguments.data_parallel_size))
    return failed


async def answer_all(
    entries: Sequence[Entry], ask: _Answer, record: Callable[[Entry, int, dict[str, Any]], None], concurrency: int
) -> None:
    from octavo.cli.batch_seeds import entry_id
    from octavo.server.errors import describe_error

    waiting = iter(entries)

    async def work() -> None:
        for entry in waiting:
            if entry.fault is not None:
                status, body = describe_error(InvalidRequestError(f"Line {entry.number} {entry.fault}"))
            else:
                entry_id.set(entry.id)
                status, body = await ask(*entry.request())
            if status == 503:
                raise EngineDeadError(f"{body['error']['message']} Run the command again to resume.")
            record(entry, status, body)

    await asyncio.gather(*(work() for _ in range(min(concurrency, len(entries)))))
