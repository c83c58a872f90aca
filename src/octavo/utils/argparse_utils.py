"""The argument parser that vLLM's scripts import."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from octavo.config.flags import with_dashes

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser whose flags may be typed with dashes or with underscores."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        typed = list(sys.argv[1:] if args is None else args)
        # A script may declare a flag of its own with underscores.
        chosen = [
            dashed if dashed.partition("=")[0] in self._option_string_actions else argument
            for argument, dashed in zip(typed, with_dashes(typed), strict=True)
        ]
        return super().parse_known_args(chosen, namespace)
