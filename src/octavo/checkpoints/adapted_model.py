"""A model whose own files hold a PEFT adapter, which Transformers applies without being asked."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from octavo.checkpoints.adapter_files import CONFIG, fetch_adapter
from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.damage import HubError
from octavo.checkpoints.repository import Folder, Repository, open_repository, read_from
from octavo.checkpoints.safetensors_model import find_safetensors_model
from octavo.checkpoints.sentence_files import SentenceFiles
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError


def find_adapted_model(arguments: EngineArgs, repository: Repository) -> FoundModel:
    """As in Transformers, the base is the one that the adapter names, unless a local folder has a config.json too."""
    try:
        adapter = fetch_adapter(repository)
        base_name = adapter.read_config().base_name
    except HubError:
        raise
    except CheckpointError as error:
        # Its type tells whether another source of files is worth a try.
        raise type(error)(explain_refusal(arguments.model, error)) from None
    if isinstance(repository, Folder) and "config.json" in repository.files:
        return replace(find_safetensors_model(arguments, repository), adapter=adapter)
    if base_name is None:
        raise CheckpointError(explain_refusal(arguments.model, "It has no base_model_name_or_path. Add one."))

    base_arguments = replace(arguments, model=base_name, revision=None)
    if arguments.tokenizer is None and "tokenizer_config.json" in repository.files:
        revision = arguments.tokenizer_revision or arguments.revision
        base_arguments = replace(base_arguments, tokenizer=arguments.model, tokenizer_revision=revision)
    try:
        base = read_from(open_repository(base_name, arguments, None), partial(find_safetensors_model, base_arguments))
    except CheckpointError as error:
        raise CheckpointError(explain_refusal(arguments.model, f"Its base cannot be used. {error}")) from error
    source = replace(base.source, name=arguments.model)
    return replace(base, source=source, adapter=adapter, sentence_files=SentenceFiles(repository))


def explain_refusal(name: str, reason: object) -> str:
    return (
        f"{name} holds an adapter ({CONFIG}) that Octavo cannot apply. {reason} "
        f"If the weights beside it are already merged, take {CONFIG} out of a local copy."
    )
