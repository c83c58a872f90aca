"""Shares a forced call's schema out between the grammar and a check of the finished call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo.common.limited_subprocess import LimitedSubprocesses, TooCostlyError
from octavo.errors import InvalidRequestError
from octavo.sampling_params.schemas import Schema
from octavo.text.parsers.schema_loosening import start_loosening
from octavo.text.parsers.schema_validation import start_validation

# They keep nothing between jobs. Being apart, slow checks cannot hold up new requests.
_loosening = LimitedSubprocesses(start_loosening)
_validation = LimitedSubprocesses(start_validation)


@dataclass
class ToolCallPiece:
    """`id` and `name` are on a call's first piece only."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


def loosen_schemas(schemas: Mapping[str, Schema]) -> tuple[dict[str, Schema], set[str]]:
    """What a grammar can enforce of each, and the tools of which that is not all. It waits for a subprocess."""
    loose: dict[str, Schema] = {}
    inexact, faults = set(), []
    try:
        results = _loosening.run(list(schemas.values()))
    except TooCostlyError as error:
        raise InvalidRequestError(f"A schema in `tools` cannot be enforced: {error}. Simplify it.", "tools") from None
    for name, (loose[name], is_exact, fault) in zip(schemas, results, strict=True):
        if not is_exact:
            inexact.add(name)
        if fault:
            faults.append(f"In `tools`, the schema of {name!r} cannot be enforced: {fault}")
    # Beside a sound tool, a fault costs only the calls that meet it.
    if len(faults) == len(schemas):
        raise InvalidRequestError(faults[0], "tools")
    return loose, inexact


@dataclass
class HeldCalls:
    """Keeps a reply's calls back, from the first that must be checked, so that their order stays."""

    schemas: Mapping[str, Schema]
    _calls: list[tuple[ToolCallPiece, list[str]]] = field(default_factory=list)

    def pass_on(self, pieces: list[ToolCallPiece]) -> list[ToolCallPiece]:
        """The pieces that need not wait."""
        passed = []
        for piece in pieces:
            if not self._calls and piece.name not in self.schemas:
                passed.append(piece)
            elif piece.name is None:
                self._calls[-1][1].append(piece.arguments)
            else:
                self._calls.append((piece, [piece.arguments]))
        return passed

    def release(self) -> tuple[list[ToolCallPiece], str]:
        """The calls before the first bad one, and what is wrong with that. It may wait for a subprocess."""
        calls = [ToolCallPiece(first.index, first.id, first.name, "".join(parts)) for first, parts in self._calls]
        if not (jobs := [(self.schemas.get(call.name or "", {}), call.arguments) for call in calls]):
            return [], ""
        try:
            misfits = _validation.run(jobs)
        except TooCostlyError as error:
            misfits = [f"could not be checked against its schema, since {error}"]
        for count, misfit in enumerate(misfits):
            if misfit:
                return calls[:count], (
                    f"The model called the tool {calls[count].name!r} with arguments that {misfit}. "
                    "Try again, or state the rule in the tool's description."
                )
        return calls, ""
