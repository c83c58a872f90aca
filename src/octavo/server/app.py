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
from octavo.server.openai import completions, pooling, responses, tokenizing
from octavo.server.serving.registry import ModelRegistry
from octavo.server.serving.response_store import ResponseStore, StoreOptions
from octavo.server.serving.served_model import ServedModel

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
    for module in (tokenizing, responses, messages, pooling, lora, metrics):
        module.add_routes(app)
    return app


def _model_card(model: ServedModel, name: str) -> dict[str, Any]:
    config, adapter = model.engine.config, model.adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "octavo",
        "root": config.source.name if adapter is None else adapter.path,
        "parent": None if adapter is None else adapter.base_model_name or model.names[0],
        "max_model_len": config.max_model_len,
    }


def _add_model_routes(app: FastAPI, models: ModelRegistry) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        data = [_model_card(model, name) for model in models for name in model.all_names()]
        return JsonBody({"object": "list", "data": data})

    @app.get("/v1/models/{model:path}")
    async def show_model(model: str) -> Response:
        if not model:
            return await list_models()
        return JsonBody(_model_card(models.resolve(model), model))


def _add_status_routes(app: FastAPI, models: ModelRegistry) -> None:
    async def check_health() -> Response:
        for model in models:
            await model.engine.check_health()
        return Response()

    probes = ("GET /health", "HEAD /health", "GET /health_generate", "GET /ping", "POST /ping")
    for method, path in map(str.split, probes):
        app.add_api_route(path, check_health, methods=[method], response_class=Response)

    @app.get("/load")
    async def show_load() -> Response:
        """How many sequences are running or waiting."""
        stats = [model.engine.stats() for model in models]
        return JsonBody({"server_load": sum(each.running_count + each.waiting_count for each in stats)})

    @app.get("/version")
    async def show_version() -> Response:
        return JsonBody({"version": __version__})
