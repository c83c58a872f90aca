"""The parts of a request's sampling that had to be worked out with the tokenizer."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.sampling.grammar import Grammar


@dataclass(frozen=True)
class TokenRules:
    # The last token of each is banned where the output ends with the others.
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    # At the start of the output. Each sequence follows a copy.
    grammar: Grammar | None = None
