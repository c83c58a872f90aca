"""The reasons for a choice, kept as data: start-up logs them, and `octavo doctor` prints them."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Note(NamedTuple):
    is_warning: bool
    # One line.
    text: str


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
