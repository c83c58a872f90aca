"""The routes of Ollama's API that describe the models. None of them loads one."""

from __future__ import annotations

import hashlib
import time
from typing import Any

from fastapi import FastAPI, Response

from octavo.common.version import __version__
from octavo.server.errors import UnknownModelError
from octavo.server.http.fields import Body
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry
from octavo.server.ollama.replies import timestamp

# Clients compare this with the release of Ollama that brought a feature. The last that Octavo has is logprobs.
_API_VERSION = "0.12.11"
_CENTURY_SECONDS = 100 * 365 * 86_400


class OllamaNameBody(Body):
    model: str | None = None
    # The older name of `model`.
    name: str | None = None


def add_routes(app: FastAPI) -> None:
    models: ModelRegistry = app.state.models

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return JsonBody({"version": _API_VERSION, "octavo_version": __version__})

    @app.get("/api/tags")
    async def ollama_list_models() -> Response:
        await models.refresh()
        return JsonBody({"models": [_listed(entry, name) for entry in models for name in entry.listed_names()]})

    @app.get("/api/ps")
    async def ollama_list_loaded_models() -> Response:
        return JsonBody({"models": list(map(_running, models.loaded()))})

    @post(app, "/api/show", queues=False, needs_json_type=False)
    async def ollama_show_model(body: OllamaNameBody, context: RequestContext) -> Response:
        entry = await models.resolve(body.model or body.name)
        facts = entry.facts
        sizes = {"context_length": facts.max_model_len, "embedding_length": facts.hidden_size}
        info = {"general.architecture": facts.family, "general.basename": entry.names[0]}
        return JsonBody(
            {
                **dict.fromkeys(("modelfile", "parameters", "template"), ""),
                "modified_at": timestamp(facts.created),
                "details": _details(entry),
                "model_info": info | {f"{facts.family}.{key}": size for key, size in sizes.items() if size},
                "capabilities": facts.capabilities,
            }
        )

    @post(app, "/api/pull", queues=False, needs_json_type=False)
    async def ollama_confirm_model(body: OllamaNameBody, context: RequestContext) -> Response:
        """It downloads nothing. Programs call it at every start, so it succeeds for a model that is there."""
        try:
            await models.resolve(body.model or body.name)
        except UnknownModelError as error:
            raise UnknownModelError(f"A client cannot start a download: run `octavo pull`. {error}") from None
        return Response(b'{"status":"success"}\n', media_type="application/json")


def _listed(entry: ModelEntry, name: str) -> dict[str, Any]:
    facts = entry.facts
    identity = f"{name} {facts.weights.byte_count} {facts.weights.precision}"
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(facts.created),
        "size": facts.weights.byte_count,
        # Clients use it as a key. It is no digest of the files.
        "digest": hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest(),
        "details": _details(entry),
    }


def _running(entry: ModelEntry) -> dict[str, Any]:
    size = entry.memory_bytes or entry.facts.weights.byte_count
    idle_for = 0.0 if entry.request_count else time.monotonic() - entry.used_at
    return _listed(entry, entry.names[0]) | {
        "size": size,
        "size_vram": size if entry.facts.weights.is_on_gpu else 0,
        "expires_at": timestamp(time.time() + min(entry.idle_seconds - idle_for, _CENTURY_SECONDS)),
        "context_length": entry.facts.max_model_len,
    }


def _details(entry: ModelEntry) -> dict[str, Any]:
    facts = entry.facts
    return {
        "parent_model": "",
        "format": facts.weights.format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": "",
        "quantization_level": facts.weights.precision,
    }
