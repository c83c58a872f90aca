"""Loads a model's tokenizer without the model, under vLLM's import path."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from octavo.checkpoints.damage import HubError
from octavo.checkpoints.discovery import find_model
from octavo.checkpoints.source import fetch_tokenizer
from octavo.config.arguments import EngineArgs
from octavo.config.settings import EmbeddedTokenizer
from octavo.errors import CheckpointError
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

__all__ = ["get_tokenizer"]


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
    download_dir: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> Any:
    """A new Transformers tokenizer, from anything that `LLM` takes as a model or a tokenizer.

    Args:
        **options: Settings of the tokenizer, such as `add_bos_token`. As in vLLM, it truncates on the left by default.
    """
    keywords: dict[str, Any] = {"tokenizer_mode": tokenizer_mode, "download_dir": download_dir, "hf_token": token}
    keywords |= {"revision": tokenizer_revision or revision, "trust_remote_code": trust_remote_code}
    arguments = EngineArgs(os.fspath(tokenizer_name), **keywords)
    own = Tokenizer.load(_find_tokenizer(arguments), trust_remote_code)
    tokenizer = own.new_transformers(**{"truncation_side": "left", **options})
    tokenizer.name_or_path = arguments.model
    # A vision model may keep its template in the processor's files, which a tokenizer does not read.
    if tokenizer.chat_template is None and (templates := ChatTemplate.load(own).sources):
        tokenizer.chat_template = templates["default"] if set(templates) == {"default"} else templates
    return tokenizer


def _find_tokenizer(arguments: EngineArgs) -> EmbeddedTokenizer | Path:
    try:
        return fetch_tokenizer(arguments.model, arguments, arguments.revision)
    except HubError:
        raise
    except CheckpointError:
        # A GGUF file holds its tokenizer, and an adapter names the model that does.
        return find_model(arguments).source.tokenizer
