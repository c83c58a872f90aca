"""The routes that embed, score and rerank."""

from __future__ import annotations

import asyncio
import uuid
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI, Request, Response

from octavo.errors import InvalidRequestError
from octavo.logs import logger
from octavo.runtime.tasks import require_task
from octavo.server.pooling_bodies import EmbeddingBody, PoolingBody, RerankBody, ScoreBody
from octavo.server.service import ModelService
from octavo.server.transport import JsonBody, wait_for_disconnect

POOLING_BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/score", "/v1/score"), ScoreBody),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankBody),
}
# Nginx's status for a client that has left. Only the access log sees it.
_CLIENT_LEFT = 499


async def answer_pooling(service: ModelService, body: PoolingBody) -> dict[str, Any]:
    """Cancelling this aborts its requests."""
    engine = service.engine
    service.check_model(body.model)
    require_task(engine.config, body.task)
    if body.model and body.model not in service.names:
        raise InvalidRequestError(f"An adapter cannot {body.task}. Set `model` to {service.names[0]}.", "model")
    body.check_other_fields()
    await engine.check_health()
    job = await asyncio.to_thread(body.to_job, engine.pooling)
    call_id = body.request_id or uuid.uuid4().hex
    if service.options.enable_log_requests:
        count = sum(len(request.prompt_token_ids) for request in job.requests)
        logger.info("request %.200r: %d prompt tokens to %s", call_id, count, body.task)
    async with aclosing(engine.run(job.requests)) as stream:
        outputs = [output async for output in stream]
    reply = await asyncio.to_thread(lambda: body.reply(job.results(outputs)))
    return {"id": f"{body.id_prefix}-{call_id}", "model": service.names[0], **reply}


def add_routes(app: FastAPI, service: ModelService) -> None:
    async def respond(body: PoolingBody, request: Request) -> Response:
        body.request_id = request.headers.get("x-request-id") or body.request_id
        answering = asyncio.create_task(answer_pooling(service, body))
        leaving = asyncio.create_task(wait_for_disconnect(request.receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            return JsonBody(answering.result()) if answering.done() else Response(status_code=_CLIENT_LEFT)
        finally:
            leaving.cancel()
            answering.cancel()

    async def create_embeddings(body: EmbeddingBody, request: Request) -> Response:
        return await respond(body, request)

    async def score_pairs(body: ScoreBody, request: Request) -> Response:
        return await respond(body, request)

    async def rerank_documents(body: RerankBody, request: Request) -> Response:
        return await respond(body, request)

    routes: dict[type, Any] = {EmbeddingBody: create_embeddings, ScoreBody: score_pairs, RerankBody: rerank_documents}
    for path, kind in POOLING_BODIES.items():
        app.add_api_route(path, routes[kind], methods=["POST"])
