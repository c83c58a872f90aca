"""The routes."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from octavo.common.version import __version__
from octavo.engine.async_llm import AsyncLLM
from octavo.errors import OctavoError
from octavo.server.admin import lora as adapters
from octavo.server.admin import metrics
from octavo.server.admission.limits import Limits
from octavo.server.anthropic import messages
from octavo.server.errors import ErrorBody
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody, error_response, generation_response
from octavo.server.openai import pooling, responses, tokenizing
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.completions import CHAT_URL, COMPLETION_URL, prepare_reply, read_body
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.served_model import ModelService

# For the OpenAPI document. Without "4XX", FastAPI would promise its own 422.
_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is at fault."},
    "5XX": {
        "model": ErrorBody,
        "description": "The request failed while it ran, the queue is full, or the engine has stopped.",
    },
}
_BODY_OR_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "OpenAI's reply, or with `stream` its chunks.", "content": {"text/event-stream": {}}}
}


async def _error_response(request: Request, error: Exception) -> Response:
    response = error_response(request.scope, error)
    # After any other exception uvicorn drops the connection, and the client must know not to reuse it.
    if not isinstance(error, OctavoError | HTTPException):
        response.headers["connection"] = "close"
    return response


def build_app(engine: AsyncLLM, options: ServerOptions, limits: Limits | None = None, has_docs: bool = True) -> FastAPI:
    service = ModelService(engine, options, limits or Limits())
    app = FastAPI(
        title="Octavo",
        version=__version__,
        openapi_url="/openapi.json" if has_docs else None,
        redoc_url=None,
        responses=_FAILURES,
    )
    app.state.service = service
    for kind in (OctavoError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    _add_generation_routes(app, service)
    _add_model_routes(app, service)
    _add_status_routes(app, engine)
    for module in (tokenizing, responses, messages, pooling, adapters, metrics):
        module.add_routes(app, service)
    return app


def _add_generation_routes(app: FastAPI, service: ModelService) -> None:
    async def generate(body: ChatBody | CompletionBody, context: RequestContext) -> Response:
        body.request_id = context.request_id or body.request_id
        generation, reply = await prepare_reply(service, body, context.reservation)
        return await generation_response(context.reservation, generation, reply, body.stream)

    @post(app, service, CHAT_URL, responses=_BODY_OR_STREAM)
    async def create_chat_completion(body: ChatBody, context: RequestContext) -> Response:
        return await generate(body, context)

    @post(app, service, COMPLETION_URL, responses=_BODY_OR_STREAM)
    async def create_completion(body: CompletionBody, context: RequestContext) -> Response:
        return await generate(body, context)

    @post(app, service, "/invocations", responses=_BODY_OR_STREAM)
    async def invoke(body: dict[str, Any], context: RequestContext) -> Response:
        """SageMaker's route: a chat completion if the body has `messages`, and otherwise a completion."""
        url = CHAT_URL if "messages" in body else COMPLETION_URL
        return await generate(await context.reservation.read(lambda: read_body(url, body)), context)


def _add_model_routes(app: FastAPI, service: ModelService) -> None:
    gpu = {
        "object": "model",
        "created": service.created,
        "owned_by": "octavo",
        "root": service.engine.config.source.name,
        "parent": None,
        "max_model_len": service.engine.config.max_model_len,
    }

    def describe(name: str) -> dict[str, Any]:
        if (adapter := service.adapters.get(name)) is None:
            return {"id": name, **gpu}
        return {"id": name, **gpu, "root": adapter.path, "parent": adapter.base_model_name or service.names[0]}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JsonBody({"object": "list", "data": [describe(name) for name in (*service.names, *service.adapters)]})

    @app.get("/v1/models/{model:path}")
    async def show_model(model: str) -> Response:
        if not model:
            return await list_models()
        service.check_model(model)
        return JsonBody(describe(model))


def _add_status_routes(app: FastAPI, engine: AsyncLLM) -> None:
    async def check_health() -> Response:
        await engine.check_health()
        return Response()

    for method, path in (("GET", "/health"), ("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping")):
        app.add_api_route(path, check_health, methods=[method], response_class=Response)

    @app.get("/load")
    async def show_load() -> Response:
        """How many sequences are running or waiting."""
        stats = engine.stats()
        return JsonBody({"server_load": stats.running_count + stats.waiting_count})

    @app.get("/version")
    async def show_version() -> Response:
        return JsonBody({"version": __version__})
