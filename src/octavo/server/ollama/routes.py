"""The routes of Ollama's API that run a model."""

from __future__ import annotations

import time
from typing import Any

from fastapi import FastAPI, Response

from octavo.errors import InvalidRequestError
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody, generation_response, json_response
from octavo.server.ollama.bodies import (
    ModelBody,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
)
from octavo.server.ollama.options import read_keep_alive
from octavo.server.ollama.replies import STREAM_TYPE, Clock, OllamaReply, event
from octavo.server.openai.pooling import run_pooling
from octavo.server.serving.served_model import ServedModel

_BODY_OR_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "A line for each event, or without `stream` one reply.", "content": {STREAM_TYPE.decode(): {}}}
}


def add_routes(app: FastAPI) -> None:
    # Ollama's own examples send their JSON with curl's default type.
    @post(app, "/api/chat", needs_json_type=False, responses=_BODY_OR_STREAM)
    async def ollama_chat(body: OllamaChatBody, context: RequestContext) -> Response:
        return await _generate(body, context)

    @post(app, "/api/generate", needs_json_type=False, responses=_BODY_OR_STREAM)
    async def ollama_generate(body: OllamaGenerateBody, context: RequestContext) -> Response:
        return await _generate(body, context)

    @post(app, "/api/embed", needs_json_type=False)
    async def ollama_embed(body: OllamaEmbedBody, context: RequestContext) -> Response:
        return await _embed(body, context, is_old=False)

    @post(app, "/api/embeddings", needs_json_type=False)
    async def ollama_embed_one(body: OllamaEmbeddingsBody, context: RequestContext) -> Response:
        await context.reservation.read(body.check_other_fields)
        newer = OllamaEmbedBody(model=body.model, keep_alive=body.keep_alive, options=body.options, input=body.prompt)
        return await _embed(newer, context, is_old=True)


async def _use_model(body: ModelBody, context: RequestContext, clock: Clock) -> ServedModel:
    seconds = None if body.keep_alive is None else read_keep_alive(body.keep_alive)
    model = await context.use_model(body.model)
    clock.load_seconds = time.monotonic() - clock.arrived_at
    if seconds is not None and context.entry is not None:
        context.models.manager.keep_for(context.entry, seconds)
    return model


async def _generate(body: OllamaChatBody | OllamaGenerateBody, context: RequestContext) -> Response:
    clock = Clock()
    if body.is_empty:
        return await _load_or_unload(body, context)
    model = await _use_model(body, context, clock)
    if body.think and model.parsers.reasoning_format is None:
        # Clients look for Ollama's words.
        raise InvalidRequestError(f"{model.names[0]} does not support thinking. Leave `think` out.", "think")
    if isinstance(body, OllamaGenerateBody) and not model.engine.chat_template.source(None, has_tools=False):
        body.raw = True
    generation = await model.prepare(body, context.reservation, context.owner)
    reply = OllamaReply(model, body, generation, clock)
    return await generation_response(context.reservation, generation, reply, body.stream, STREAM_TYPE)


async def _load_or_unload(body: OllamaChatBody | OllamaGenerateBody, context: RequestContext) -> Response:
    await context.reservation.read(body.checked_options)
    entry = await context.models.resolve(body.model)
    unloads = body.keep_alive is not None and read_keep_alive(body.keep_alive) == 0
    if unloads:
        context.models.manager.keep_for(entry, 0)
    else:
        await _use_model(body, context, Clock())
    reason = "unload" if unloads and entry.load is not None else "load"
    return JsonBody(event(body, body.model or entry.names[0]) | {"done": True, "done_reason": reason})


async def _embed(body: OllamaEmbedBody, context: RequestContext, *, is_old: bool) -> Response:
    clock, reservation = Clock(), context.reservation
    model = await _use_model(body, context, clock)
    embedding = await reservation.read(lambda: body.to_embedding(model.engine.config.max_model_len))
    listing, value_count = await run_pooling(model, embedding, reservation) if body.input else (None, 0)

    def build() -> dict[str, Any]:
        listed: dict[str, Any] = listing() if listing else {"data": [], "usage": {"prompt_tokens": 0}}
        vectors = [item["embedding"] for item in listed["data"]]
        if is_old:
            return {"embedding": vectors[0] if vectors else []}
        counts = {**clock.durations(), "prompt_eval_count": listed["usage"]["prompt_tokens"]}
        return {"model": body.model or model.names[0], "embeddings": vectors, **counts}

    return await json_response(reservation, build, value_count)
