"""OpenAI's chat and completion routes."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, Response

from octavo.server.admission.controller import VALUE_BYTES
from octavo.server.http.fields import validate_body
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import generation_response
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.replies import ChatReply, CompletionReply, OpenAIReply
from octavo.server.serving.generation import Generation

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
_BODY_OR_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "OpenAI's reply, or with `stream` its chunks.", "content": {"text/event-stream": {}}}
}


def add_routes(app: FastAPI) -> None:
    async def generate(body: ChatBody | CompletionBody, context: RequestContext) -> Response:
        body.request_id = context.request_id or body.request_id
        generation, reply = await _prepare_reply(body, context)
        return await generation_response(context.reservation, generation, reply, body.stream)

    @post(app, CHAT_URL, responses=_BODY_OR_STREAM)
    async def create_chat_completion(body: ChatBody, context: RequestContext) -> Response:
        return await generate(body, context)

    @post(app, COMPLETION_URL, responses=_BODY_OR_STREAM)
    async def create_completion(body: CompletionBody, context: RequestContext) -> Response:
        return await generate(body, context)

    @post(app, "/invocations", responses=_BODY_OR_STREAM)
    async def invoke(body: dict[str, Any], context: RequestContext) -> Response:
        """SageMaker's route: a chat completion if the body has `messages`, and otherwise a completion."""
        kind: type[ChatBody | CompletionBody] = ChatBody if "messages" in body else CompletionBody
        return await generate(await context.reservation.read(lambda: validate_body(kind, body)), context)


async def _prepare_reply(body: ChatBody | CompletionBody, context: RequestContext) -> tuple[Generation, OpenAIReply]:
    model, reservation = await context.use_model(body.model), context.reservation
    generation = await model.prepare(body, reservation, context.owner)

    def make_reply() -> OpenAIReply:
        if isinstance(body, ChatBody):
            return ChatReply(model, body, generation)
        return CompletionReply(model, body, generation)

    reply = await reservation.read(make_reply)
    reservation.hold_bytes(reply.repeated_value_count() * VALUE_BYTES)
    return generation, reply
