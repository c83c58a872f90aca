"""Chooses the next tokens from a step's logits. Whatever fails for one sequence ends that one alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from octavo.engine.step import ChunkResult, TokenLogprobs
from octavo.errors import GenerationError
from octavo.ops.draws import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, Draw
from octavo.ops.interface import Ops, Value
from octavo.sampling.sequence_sampler import SequenceSampler

FAILURES = {
    LOGITS_NOT_FINITE: "The model's logits are not finite. Its weights may be damaged, or too large for their type.",
    NO_TOKEN_ALLOWED: "The request's sampling parameters leave no token to choose.",
}


def choose_tokens(ops: Ops, logits: Value, rows: Sequence[tuple[SequenceSampler, ChunkResult]]) -> None:
    """Fills in the result that goes with each row of the logits."""
    queries = []
    for row, token_id in _draw(ops, logits, rows):
        sampler, result = rows[row]
        if token_id < 0:
            result.error = FAILURES[token_id]
            continue
        sampler.accept(token_id)
        result.token_ids.append(token_id)
        if sampler.params.logprobs is not None:
            queries.append((row, token_id, sampler.params.logprobs))
    if queries:
        for (row, _, _), found in zip(queries, ops.logprobs(logits, queries), strict=True):
            rows[row][1].logprobs = [TokenLogprobs(*found)]


def _draw(ops: Ops, logits: Value, rows: Sequence[tuple[SequenceSampler, ChunkResult]]) -> Iterator[tuple[int, int]]:
    draws: list[Draw] = []
    table = None
    for row, (sampler, result) in enumerate(rows):
        try:
            draw = sampler.next_draw(row)
            if not sampler.params.logits_processors:
                draws.append(draw)
                continue
            table = ops.to_tensor(logits) if table is None else table
            processed = sampler.process(table[row], draw)
        except GenerationError as error:
            result.error = str(error)
        # The processors are the user's code, and even sys.exit in one must not end the engine's thread.
        except BaseException as error:
            result.error = f"A logits processor raised {type(error).__name__}: {error}"
        else:
            yield row, ops.sample(ops.from_logits(processed[None]), [replace(draw, row=0)])[0]
    yield from zip([draw.row for draw in draws], ops.sample(logits, draws), strict=True)
