"""OpenAI's Responses API: its routes."""

from __future__ import annotations

from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from octavo.errors import ContextLengthError
from octavo.server.admission.access import owner_of
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody, generation_response
from octavo.server.openai.responses_body import ResponsesBody
from octavo.server.openai.responses_history import NOT_KEPT, History
from octavo.server.openai.responses_reply import ResponsesReply
from octavo.server.serving.response_store import ResponseStore

# About so much of a request, such as its tools, makes one value of what the reply repeats.
_BODY_BYTES_A_VALUE = 32
_NOT_FOUND = f"There is no response with this id. {NOT_KEPT}"


def add_routes(app: FastAPI) -> None:
    store: ResponseStore = app.state.response_store

    @post(app, "/v1/responses")
    async def create_response(body: ResponsesBody, context: RequestContext) -> Response:
        model, reservation = await context.use_model(body.model), context.reservation
        name = body.model if body.model in model.adapters else model.names[0]
        history = History(store, context.scope, body, reservation)
        reply = ResponsesReply(model, name, body, history, reservation.body_bytes // _BODY_BYTES_A_VALUE)
        await history.restore()
        # The adapter may have been unloaded meanwhile.
        context.models.require(body.model)
        try:
            generation = await model.prepare(body, reservation, context.owner)
        except ContextLengthError as error:
            if not body.stream:
                raise
            # As at OpenAI. Codex compacts its history after this event, and gives up after a 400.
            events = await reservation.read(partial(reply.error_chunk, error))
            return Response(events, media_type="text/event-stream")
        reply.usage = generation.usage
        return await generation_response(reservation, generation, reply, body.stream)

    @app.get("/v1/responses/{response_id}")
    async def show_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise HTTPException(400, "Octavo cannot send a stored response as a stream. Leave `stream` out.")
        if (stored := store.get(owner_of(request.scope), response_id)) is None:
            raise HTTPException(404, _NOT_FOUND)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        if not store.delete(owner_of(request.scope), response_id):
            raise HTTPException(404, _NOT_FOUND)
        return JsonBody({"id": response_id, "object": "response.deleted", "deleted": True})
