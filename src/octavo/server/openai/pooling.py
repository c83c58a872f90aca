"""The routes that embed, score and rerank."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Response

from octavo.common.logs import logger
from octavo.engine.tasks import require_task
from octavo.errors import InvalidRequestError
from octavo.server.admission.controller import VALUE_BYTES, Reservation
from octavo.server.admission.limits import FEW_PROMPTS, count_sequences
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import json_response
from octavo.server.openai.pooling_bodies import EmbeddingBody, PoolingBody, RerankBody, ScoreBody
from octavo.server.serving.served_model import ServedModel

POOLING_BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/score", "/v1/score"), ScoreBody),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankBody),
}
# Beside its vector.
_VALUES_A_RESULT = 16


async def run_pooling(
    model: ServedModel, body: PoolingBody, reservation: Reservation
) -> tuple[Callable[[], dict[str, Any]], int]:
    """What builds the reply, and how many values that goes through. Cancelling this aborts its requests."""
    engine = model.engine
    require_task(engine.config, body.task)
    if body.model in model.adapters:
        raise InvalidRequestError(f"An adapter cannot {body.task}. Set `model` to {model.names[0]}.", "model")
    await reservation.read(body.check_other_fields)
    count = count_sequences(reservation.limits, *body.count_inputs(), {})
    await engine.check_health()
    reservation.hold_sequences(count)
    width = engine.config.source.config.get("hidden_size", 0) if "embed" in engine.config.tasks else 0
    value_count = count * (width + _VALUES_A_RESULT)
    reservation.hold_bytes(value_count * VALUE_BYTES // 2)
    options = replace(body.options(), on_request=reservation.hold_request)
    job = await reservation.prepare(partial(body.to_job, engine.pooling, options), is_slow=count > FEW_PROMPTS)
    call_id = body.request_id or uuid.uuid4().hex
    if model.options.enable_log_requests:
        token_count = sum(len(request.prompt_token_ids) for request in job.requests)
        logger.info("request %.200r: %d prompt tokens to %s", call_id, token_count, body.task)
    async with aclosing(engine.run(job.requests)) as stream:
        outputs = [output async for output in stream]
    head = {"id": f"{body.id_prefix}-{call_id}", "model": model.names[0]}
    return lambda: head | body.reply(job.results(outputs)), value_count


def add_routes(app: FastAPI) -> None:
    async def respond(body: PoolingBody, context: RequestContext) -> Response:
        body.request_id = context.request_id or body.request_id
        model = await context.use_model(body.model)
        return await json_response(context.reservation, *await run_pooling(model, body, context.reservation))

    async def create_embeddings(body: EmbeddingBody, context: RequestContext) -> Response:
        return await respond(body, context)

    async def score_pairs(body: ScoreBody, context: RequestContext) -> Response:
        return await respond(body, context)

    async def rerank_documents(body: RerankBody, context: RequestContext) -> Response:
        return await respond(body, context)

    routes: dict[type, Any] = {EmbeddingBody: create_embeddings, ScoreBody: score_pairs, RerankBody: rerank_documents}
    for path, kind in POOLING_BODIES.items():
        post(app, path)(routes[kind])
