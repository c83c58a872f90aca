"""Leads from the user's name for a model to the reader of its format."""

from __future__ import annotations

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.repository import open_repository
from octavo.checkpoints.safetensors_model import find_safetensors_model
from octavo.config.arguments import EngineArgs


def find_model(arguments: EngineArgs) -> FoundModel:
    return find_safetensors_model(arguments, open_repository(arguments.model, arguments, arguments.revision))
