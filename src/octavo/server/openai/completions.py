"""OpenAI's chat and completion routes, and `answer`, which gives `run-batch` the same replies without HTTP."""

from __future__ import annotations

import reprlib
from contextlib import closing
from typing import Any

from fastapi import FastAPI, Response

from octavo.errors import InvalidRequestError
from octavo.server.admission.controller import VALUE_BYTES, AdmissionController, Reservation
from octavo.server.errors import describe_error
from octavo.server.http.fields import validate_body
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import generation_response
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.pooling import POOLING_BODIES, run_pooling
from octavo.server.openai.replies import ChatReply, CompletionReply, OpenAIReply
from octavo.server.serving.generation import Generation
from octavo.server.serving.registry import ModelRegistry
from octavo.server.serving.served_model import ServedModel

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT_URL: ChatBody, COMPLETION_URL: CompletionBody}
_BODY_OR_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "OpenAI's reply, or with `stream` its chunks.", "content": {"text/event-stream": {}}}
}


def add_routes(app: FastAPI) -> None:
    async def generate(body: ChatBody | CompletionBody, context: RequestContext) -> Response:
        body.request_id = context.request_id or body.request_id
        generation, reply = await _prepare_reply(context.resolve_model(body.model), body, context.reservation)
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
        url = CHAT_URL if "messages" in body else COMPLETION_URL
        return await generate(await context.reservation.read(lambda: _read_body(url, body)), context)


def _read_body(url: str, body: dict[str, Any]) -> ChatBody | CompletionBody:
    """Refuses a body in the same words as the route does."""
    if url not in _BODIES:
        known = ", ".join([*_BODIES, *POOLING_BODIES])
        raise InvalidRequestError(f"`url` must be one of {known}, but is {reprlib.repr(url)}.", "url")
    return validate_body(_BODIES[url], body)


async def _prepare_reply(
    model: ServedModel, body: ChatBody | CompletionBody, reservation: Reservation
) -> tuple[Generation, OpenAIReply]:
    generation = await model.prepare(body, reservation)

    def make_reply() -> OpenAIReply:
        if isinstance(body, ChatBody):
            return ChatReply(model, body, generation)
        return CompletionReply(model, body, generation)

    reply = await reservation.read(make_reply)
    reservation.hold_bytes(reply.repeated_value_count() * VALUE_BYTES)
    return generation, reply


async def answer(
    models: ModelRegistry, admission: AdmissionController, url: str, body: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The status and the body that the route at `url` would send. A failure is an answer too."""
    try:
        with closing(Reservation(admission)) as reservation:
            if url in POOLING_BODIES:
                inputs = validate_body(POOLING_BODIES[url], body)
                build, value_count = await run_pooling(models.resolve(inputs.model), inputs, reservation)
                return 200, await reservation.write(build, value_count)
            request = _read_body(url, body)
            if request.stream:
                raise InvalidRequestError("This request's reply cannot be streamed. Leave `stream` out.", "stream")
            generation, reply = await _prepare_reply(models.resolve(request.model), request, reservation)
            return 200, reply.body(generation.choices(await generation.collect()))
    except Exception as error:
        return describe_error(error)
