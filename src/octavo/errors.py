"""Errors whose message is written for the user: it gives the cause and the remedy."""

from __future__ import annotations


class OctavoError(Exception):
    """Base of every error that Octavo raises on purpose. The command line shows no traceback for it."""


class ConfigurationError(OctavoError, ValueError):
    """The engine cannot start with these settings."""


class CheckpointError(OctavoError, ValueError):
    """A model's files are missing, damaged or of a kind that Octavo cannot run."""


class InvalidRequestError(OctavoError, ValueError):
    """One request is at fault. `field` names the argument to change."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt does not fit the context, or leaves too little of it for the answer."""

    def __init__(self, message: str, field: str | None = None, lengths: tuple[int, int] | None = None) -> None:
        super().__init__(message, field)
        # The prompt's tokens, if they were counted, and the most that it may have.
        self.lengths = lengths


class GenerationError(OctavoError, RuntimeError):
    """A valid request failed while it ran. Other requests go on."""


class DeadEndError(GenerationError):
    """The request's own bans or constraint ended it, so trying again would not help."""


class EngineDeadError(OctavoError, RuntimeError):
    """The engine has stopped, and serves no more requests."""
