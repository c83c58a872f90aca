"""Divides the flags of `octavo serve` among its models."""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.cli.command_line import Options, UsageError
from octavo.config.arguments import EngineArgs
from octavo.server.models.options import ModelSettings, ModelsOptions
from octavo.server.serving.options import ServerOptions

# They describe one model's files or names, so no other model takes them from MODEL.
_OWN_FLAGS = (
    *("model", "served_model_name", "aliases", "lora_modules", "tokenizer", "revision", "tokenizer_revision"),
    *("trust_remote_code", "hf_overrides", "load_format", "chat_template", "tool_call_parser", "reasoning_parser"),
    *("runner", "pooler_config"),
)
# The default of a lone model would take much of the memory that several share.
_IMAGE_CACHE_GB = 0.125


@dataclass(frozen=True)
class ServerModels:
    """What a server is told to offer."""

    options: ModelsOptions
    # MODEL.
    default: ModelSettings | None
    # Those of the config file's list.
    listed: list[ModelSettings]
    # For the models that are found on the machine.
    shared: ModelSettings
    has_cache: bool

    @classmethod
    def read(cls, options: Options, *, is_private: bool = True) -> ServerModels:
        """`is_private` says that only this machine, or only the holders of a key, can reach the server."""
        own, has_model = options.build(ModelsOptions), bool(options.values.get("model"))
        if not has_model:
            for name in _OWN_FLAGS:
                if options.values.get(name):
                    raise UsageError(
                        f"--{name.replace('_', '-')} is for one model. Name that as MODEL, or put the flag in its "
                        "entry under `models` in the config file."
                    )
        has_cache = (is_private and not has_model) if own.hf_cache_models is None else own.hf_cache_models
        if not (has_model or has_cache or own.models_dir or options.models):
            reason = "Other machines can reach this server and it has no key, so it" if not is_private else "The server"
            raise UsageError(
                f"{reason} does not offer the Hugging Face cache. Name a model, or give --models-dir, "
                f"{'' if is_private else '--api-key, '}or --hf-cache-models."
            )
        shared = {name: value for name, value in options.values.items() if name not in _OWN_FLAGS}
        length_limit = shared.pop("max_model_len", None)
        if has_cache or own.models_dir or options.models or own.memory_limit:
            shared.setdefault("mm_processor_cache_gb", _IMAGE_CACHE_GB)

        def settings(given: Options, limit: int | None) -> ModelSettings:
            merged = replace(given, values=shared | given.values, locations=options.locations | given.locations)
            built = ModelSettings(merged.build(EngineArgs), merged.build(ServerOptions), limit)
            built.serving.adapters(built.arguments)
            return built

        # The limit is checked here, since no model may come to use it.
        settings(replace(options, values={"model": "-", "max_model_len": length_limit}), None)
        return cls(
            own,
            settings(options, None) if has_model else None,
            [settings(entry, length_limit) for entry in options.models],
            settings(replace(options, values={"model": "-"}), length_limit),
            has_cache,
        )

    @property
    def named(self) -> list[ModelSettings]:
        return [*filter(None, [self.default]), *self.listed]

    @property
    def is_alone(self) -> bool:
        return len(self.named) == 1 and not (self.has_cache or self.options.models_dir)

    @property
    def is_permanent(self) -> bool:
        """Whether the server has just MODEL, which it sizes by the machine and never unloads."""
        options = self.options
        return bool(self.default) and self.is_alone and options.memory_limit is None and options.idle_timeout is None
