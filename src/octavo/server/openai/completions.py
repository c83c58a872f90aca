"""Answers the bodies of OpenAI's routes, with or without HTTP."""

from __future__ import annotations

import reprlib
from contextlib import closing
from typing import Any

from octavo.errors import InvalidRequestError
from octavo.server.admission.controller import VALUE_BYTES, Reservation
from octavo.server.errors import describe_error
from octavo.server.http.fields import validate_body
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.pooling import POOLING_BODIES, run_pooling
from octavo.server.openai.replies import ChatReply, CompletionReply, OpenAIReply
from octavo.server.serving.generation import Generation
from octavo.server.serving.served_model import ModelService

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT_URL: ChatBody, COMPLETION_URL: CompletionBody}


def read_body(url: str, body: dict[str, Any]) -> ChatBody | CompletionBody:
    """Refuses a body in the same words as the route does."""
    if url not in _BODIES:
        known = ", ".join([*_BODIES, *POOLING_BODIES])
        raise InvalidRequestError(f"`url` must be one of {known}, but is {reprlib.repr(url)}.", "url")
    return validate_body(_BODIES[url], body)


async def prepare_reply(
    service: ModelService, body: ChatBody | CompletionBody, reservation: Reservation
) -> tuple[Generation, OpenAIReply]:
    generation = await service.prepare(body.to_call, reservation)

    def make_reply() -> OpenAIReply:
        if isinstance(body, ChatBody):
            return ChatReply(service, body, generation)
        return CompletionReply(service, body, generation)

    reply = await reservation.read(make_reply)
    reservation.hold_bytes(reply.repeated_value_count() * VALUE_BYTES)
    return generation, reply


async def answer(service: ModelService, url: str, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The status and the body that the route at `url` would send. A failure is an answer too."""
    try:
        with closing(Reservation(service.admission)) as reservation:
            if url in POOLING_BODIES:
                build, value_count = await run_pooling(service, validate_body(POOLING_BODIES[url], body), reservation)
                return 200, await reservation.write(build, value_count)
            request = read_body(url, body)
            if request.stream:
                raise InvalidRequestError("This request's reply cannot be streamed. Leave `stream` out.", "stream")
            generation, reply = await prepare_reply(service, request, reservation)
            return 200, reply.body(generation.choices(await generation.collect()))
    except Exception as error:
        return describe_error(error)
