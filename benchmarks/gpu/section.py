"""One part of the report."""

from __future__ import annotations

from dataclasses import dataclass, field

_KEPT_LINES = 25


@dataclass
class Section:
    # In Markdown.
    lines: list[str] = field(default_factory=list)
    has_failed: bool = False
    verdict: str = "passed"

    @classmethod
    def of_failure(cls, what: str, output: str) -> Section:
        section = cls()
        section.fail(what, output)
        return section

    def fail(self, what: str, output: str = "") -> None:
        self.has_failed = True
        self.lines += ["", f"**{what}**", "", *(f"    {line[:300]}" for line in output.splitlines()[-_KEPT_LINES:])]
