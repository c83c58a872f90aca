"""Real English that every machine has: the project's licence."""

from pathlib import Path


def english_text():
    return " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
