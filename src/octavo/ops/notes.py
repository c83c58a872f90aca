"""The reasons for a choice, kept as data: start-up logs them, and `octavo doctor` prints them."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch

from octavo.common.logs import logger


class Note(NamedTuple):
    is_warning: bool
    # One line.
    text: str


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def log_notes(notes: Iterable[Note]) -> None:
    for note in dict.fromkeys(notes):
        logger.log(logging.WARNING if note.is_warning else logging.INFO, "%s", note.text)
