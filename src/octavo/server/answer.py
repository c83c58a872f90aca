"""Answers the bodies of OpenAI's routes, with or without HTTP."""

from __future__ import annotations

import reprlib
from typing import Any, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from octavo.errors import InvalidRequestError
from octavo.server.bodies import ChatBody, CompletionBody
from octavo.server.errors import describe_error
from octavo.server.generation import Generation
from octavo.server.pooling import POOLING_BODIES, answer_pooling
from octavo.server.replies import ChatReply, CompletionReply, OpenAIReply
from octavo.server.service import ModelService

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
_Body = TypeVar("_Body", bound=BaseModel)
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT_URL: ChatBody, COMPLETION_URL: CompletionBody}


def read_body(url: str, body: object) -> ChatBody | CompletionBody:
    """Refuses a body in the same words as the route does."""
    if url not in _BODIES:
        known = ", ".join([*_BODIES, *POOLING_BODIES])
        raise InvalidRequestError(f"`url` must be one of {known}, but is {reprlib.repr(url)}.", "url")
    return _validate(_BODIES[url], body)


def _validate(kind: type[_Body], body: object) -> _Body:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError([{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]) from None


async def prepare_reply(service: ModelService, body: ChatBody | CompletionBody) -> tuple[Generation, OpenAIReply]:
    generation = await service.prepare(body.to_call())
    if isinstance(body, ChatBody):
        return generation, ChatReply(service, body, generation)
    return generation, CompletionReply(service, body, generation)


async def answer(service: ModelService, url: str, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The status and the body that the route at `url` would send. A failure is an answer too."""
    try:
        if url in POOLING_BODIES:
            return 200, await answer_pooling(service, _validate(POOLING_BODIES[url], body))
        request = read_body(url, body)
        if request.stream:
            raise InvalidRequestError("This request's reply cannot be streamed. Leave `stream` out.", "stream")
        generation, reply = await prepare_reply(service, request)
        return 200, reply.body(await generation.choices())
    except Exception as error:
        return describe_error(error)
