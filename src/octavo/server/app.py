"""The routes."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo.async_llm import AsyncLLM
from octavo.errors import OctavoError
from octavo.server.bodies import ChatBody, CompletionBody
from octavo.server.errors import describe_error
from octavo.server.replies import ChatReply, CompletionReply
from octavo.server.service import ModelService
from octavo.server.transport import GenerationResponse, JsonBody
from octavo.version import __version__


async def _error_response(request: Request, error: Exception) -> Response:
    status, body = describe_error(error)
    if isinstance(error, HTTPException):
        return JsonBody(body, status, error.headers)
    if isinstance(error, OctavoError | RequestValidationError):
        return JsonBody(body, status)
    # After any other exception uvicorn drops the connection, and the client must know not to reuse it.
    return JsonBody(body, status, {"connection": "close"})


def build_app(engine: AsyncLLM, model_names: Sequence[str]) -> FastAPI:
    service = ModelService(engine, model_names)
    app = FastAPI(title="Octavo", version=__version__, openapi_url=None)
    for kind in (OctavoError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatBody) -> Response:
        generation = await service.prepare(body.to_call())
        return GenerationResponse(generation, ChatReply(service, body, generation), body.stream)

    @app.post("/v1/completions")
    async def create_completion(body: CompletionBody) -> Response:
        generation = await service.prepare(body.to_call())
        return GenerationResponse(generation, CompletionReply(service, body, generation), body.stream)

    @app.get("/v1/models")
    async def list_models() -> Response:
        card = {
            "object": "model",
            "created": service.created,
            "owned_by": "octavo",
            "root": engine.config.source.name,
            "parent": None,
            "max_model_len": engine.config.max_model_len,
        }
        return JsonBody({"object": "list", "data": [{"id": name, **card} for name in service.names]})

    @app.get("/health")
    async def check_health() -> Response:
        await engine.check_health()
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return JsonBody({"version": __version__})

    return app
