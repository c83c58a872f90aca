"""Which models a server offers, and how long they stay loaded. It loads nothing heavy."""

from __future__ import annotations

import os
from dataclasses import dataclass

from octavo.config.arguments import EngineArgs, option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError
from octavo.server.serving.options import ServerOptions


@dataclass(kw_only=True)
class ModelsOptions:
    models_dir: list[str] | None = option(None, "Offer the models in these folders too, and load them on demand.")
    hf_cache_models: bool | None = option(
        None, "Offer the models in the Hugging Face cache. Default: with no MODEL, on loopback or with an API key."
    )
    memory_limit: int | None = option(
        None, "The memory for the server and all its models, such as 16G. Default: 90% of what is available.", 1
    )
    idle_timeout: float | None = option(None, "Unload a model after so many seconds without a request.", minimum=0)

    def __post_init__(self) -> None:
        check_fields(self)
        for folder in self.models_dir or ():
            if not os.path.isdir(os.path.expanduser(folder)):
                raise ConfigurationError(f"--models-dir must be a folder, but {folder!r} is none.")


@dataclass(frozen=True)
class ModelSettings:
    arguments: EngineArgs
    serving: ServerOptions
    # A `max_model_len` that is given for all models. It limits those that could take more.
    length_limit: int | None = None
