"""Builds the app from each protocol's routes, and adds those that describe the server."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from octavo.common.version import __version__
from octavo.errors import OctavoError
from octavo.server.admin import lora, metrics
from octavo.server.admission.controller import AdmissionController
from octavo.server.admission.limits import Limits
from octavo.server.anthropic import messages
from octavo.server.errors import ErrorBody
from octavo.server.http.responses import JsonBody, error_response
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry
from octavo.server.ollama import listings as ollama_listings
from octavo.server.ollama import routes as ollama
from octavo.server.openai import completions, pooling, responses, tokenizing
from octavo.server.serving.response_store import ResponseStore, StoreOptions
from octavo.server.web import routes as web

# For the OpenAPI document. Without "4XX", FastAPI would promise its own 422.
_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is at fault."},
    "5XX": {
        "model": ErrorBody,
        "description": "The request failed while it ran, the queue is full, or the engine has stopped.",
    },
}


async def _error_response(request: Request, error: Exception) -> Response:
    response = error_response(request.scope, error)
    # After any other exception uvicorn drops the connection, and the client must know not to reuse it.
    if not isinstance(error, OctavoError | HTTPException):
        response.headers["connection"] = "close"
    return response


def build_app(
    models: ModelRegistry, limits: Limits | None = None, has_docs: bool = True, storing: StoreOptions | None = None
) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        version=__version__,
        openapi_url="/openapi.json" if has_docs else None,
        redoc_url=None,
        responses=_FAILURES,
    )
    app.state.models = models
    app.state.admission = AdmissionController(limits or Limits())
    app.state.response_store = ResponseStore(storing or StoreOptions())
    for kind in (OctavoError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    completions.add_routes(app)
    _add_model_routes(app, models)
    _add_status_routes(app, models)
    for module in (tokenizing, responses, messages, pooling, ollama, ollama_listings, lora, metrics, web):
        module.add_routes(app)
    return app


def _model_card(entry: ModelEntry, name: str) -> dict[str, Any]:
    facts, adapter, own_name = entry.facts, entry.adapters.get(name), entry.names[0]
    return {
        "id": name,
        "object": "model",
        "created": facts.created,
        "owned_by": "octavo",
        "root": facts.root if adapter is None else adapter.path,
        "parent": None if adapter is None else adapter.base_model_name or own_name,
        "max_model_len": facts.max_model_len,
        "alias_of": own_name if adapter is None and name != own_name else None,
        "status": entry.status,
        "capabilities": facts.capabilities,
    }


def _add_model_routes(app: FastAPI, models: ModelRegistry) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        await models.refresh()
        data = [_model_card(entry, name) for entry in models for name in entry.listed_names()]
        return JsonBody({"object": "list", "data": data})

    @app.get("/v1/models/{model:path}")
    async def show_model(model: str) -> Response:
        if not model:
            return await list_models()
        return JsonBody(_model_card(await models.resolve(model), model))


def _add_status_routes(app: FastAPI, models: ModelRegistry) -> None:
    async def check_health() -> Response:
        models.manager.check_health()
        for entry in models.loaded():
            # The next request loads such a model again.
            if entry.model is not None and not (entry.load is not None and entry.model.engine.is_stopped):
                await entry.model.engine.check_health()
        return Response()

    probes = ("GET /health", "HEAD /health", "GET /health_generate", "GET /ping", "POST /ping")
    for method, path in map(str.split, probes):
        app.add_api_route(path, check_health, methods=[method], response_class=Response)

    @app.get("/load")
    async def show_load() -> Response:
        """How many sequences are running or waiting."""
        stats = [entry.model.engine.stats() for entry in models.loaded() if entry.model is not None]
        loading_count = sum(len(entry.waiting) for entry in models)
        return JsonBody({"server_load": loading_count + sum(each.running_count + each.waiting_count for each in stats)})

    @app.get("/version")
    async def show_version() -> Response:
        return JsonBody({"version": __version__})
