"""Digests of what a batch's results depend on, beside their requests. They depend on no path and no file's time."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from octavo.checkpoints import adapter_files
from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.discovery import find_model
from octavo.checkpoints.source import read_json
from octavo.checkpoints.weight_digest import digest_weights
from octavo.cli.batch_files import Entry
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.server.serving.options import ServerOptions
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

# Limits and the choice of hardware are left out, so that a run which hit a limit can resume with a higher one.
# Overrides show in the configs.
_ENGINE_SETTINGS = (
    *("dtype", "quantization", "kv_cache_dtype", "trust_remote_code"),
    *("seed", "pooler_config", "mm_processor_kwargs"),
)
_CHAT_SETTINGS = (
    *("chat_template_content_format", "default_chat_template_kwargs"),
    *("response_role", "tool_call_parser", "reasoning_parser"),
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SENTENCE_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
# They tell how a config was saved.
_INCIDENTAL_KEYS = ("_name_or_path", "_from_model_config", "transformers_version")


class Fingerprints:
    """Reads the model's files when it is first asked, and downloads the weights if they are not there yet."""

    def __init__(self, arguments: EngineArgs, serving: ServerOptions) -> None:
        self._arguments, self._serving = arguments, serving

    def of(self, entry: Entry) -> dict[str, str]:
        """The keys are the names that an error message uses for each part."""
        url, body = entry.request()
        parts = dict(self._shared)
        # So that a template can be supplied for the lines that lacked one, and an adapter be added.
        if "messages" not in body and url != "/v1/responses":
            del parts["template"]
        if adapter := self._adapters.get(str(body.get("model"))):
            parts["adapter"] = adapter
        return parts

    @cached_property
    def _shared(self) -> dict[str, str]:
        arguments, serving, model = self._arguments, self._serving, find_model(self._arguments)
        tokenizer = Tokenizer.load(model.source.tokenizer, arguments.trust_remote_code)
        template = ChatTemplate.load(tokenizer, serving.chat_template)
        settings = _changed(arguments, "load_format") if arguments.load_format == "bitsandbytes" else {}
        settings |= _changed(arguments, *_ENGINE_SETTINGS) | _changed(serving, "return_tokens_as_token_ids")
        chat_settings = _changed(serving, *_CHAT_SETTINGS) | _changed(arguments, "allow_special_tokens_in_messages")
        return {
            "weights": _digest(digest_weights(model), *_dense_layers(model), *_adapter(model.adapter)),
            "config": _digest(model.scheme, *_configs(model), *self._code(model.source.folder)),
            "tokenizer": _digest(tokenizer.to_json(), tokenizer.special_tokens),
            "template": _digest(template.sources, chat_settings),
            "flags": _digest(settings),
        }

    @cached_property
    def _adapters(self) -> dict[str, str]:
        digests = {}
        for name, request in self._serving.adapters(self._arguments).items():
            try:
                digests[name] = _digest(*_adapter(adapter_files.find_adapter(request.lora_path, self._arguments)))
            except CheckpointError as error:
                raise CheckpointError(f"Cannot use the adapter {name!r} from {request.lora_path!r}. {error}") from None
        return digests

    def _code(self, folder: Path) -> list[bytes]:
        return [path.read_bytes() for path in sorted(folder.glob("*.py"))] if self._arguments.trust_remote_code else []


def _adapter(files: adapter_files.AdapterFiles | None) -> Iterator[object]:
    if files is not None:
        yield read_json(files.folder / adapter_files.CONFIG)
        yield from (
            _digest(key, tensor.float().numpy().tobytes()) for key, tensor in sorted(files.read_tensors().items())
        )


def _configs(model: FoundModel) -> Iterator[dict[str, Any]]:
    source = model.source
    for config in (source.config, source.generation_config):
        yield {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}
    if (files := model.sentence_files) is not None:
        yield from map(files.settings, (*_PROCESSOR_FILES, *_SENTENCE_FILES))
        yield from ({module.kind: files.settings(module.config_file)} for module in files.modules)


def _dense_layers(model: FoundModel) -> Iterator[bytes]:
    """An embedder keeps these apart from its other weights."""
    if (files := model.sentence_files) is None:
        return
    for module in files.modules:
        if module.kind == "Dense":
            layout = files.settings(module.config_file)
            tensors = files.read_dense(module, layout["out_features"], layout["in_features"], layout.get("bias", True))
            yield from (tensor.float().numpy().tobytes() for tensor in tensors if tensor is not None)


def _changed(options: object, *names: str) -> dict[str, Any]:
    """Defaults are left out, so that a new setting does not invalidate older files."""
    return {name: getattr(options, name) for name in names if getattr(options, name) != getattr(type(options), name)}


def _digest(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:12]
