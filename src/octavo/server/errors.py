"""Gives each failure its HTTP status, and vLLM's form of OpenAI's error body."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from octavo.common.logs import log_fault
from octavo.errors import (
    ContextLengthError,
    DeadEndError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OctavoError,
)

# A message may quote the request.
_MAX_MESSAGE_LENGTH = 4096
_MAX_FIELD_LENGTH = 256
_SEE_LOG = "The server's log has the cause."
MESSAGES_URL, OLLAMA_URL = "/v1/messages", "/api/"
_MESSAGE_PATH = re.compile(r"(messages\[\d+\])(\.content\[\d+\])?")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not have."""


class MalformedBodyError(InvalidRequestError):
    """The body is not a JSON object, or a field is missing or has the wrong type."""


class TooLargeError(InvalidRequestError):
    """The request takes more bytes than the server allows."""


class OverloadedError(OctavoError):
    """The server's queue is full."""


class ClientLeftError(OctavoError):
    """The client has disconnected."""


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    """The body of every failure."""

    error: ErrorDetail


@contextmanager
def client_field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the field that the client wrote. `names` maps the engine's names to those.

    It may also hold the paths of messages and their parts, which a translation has merged, split and moved.
    """
    try:
        yield
    except InvalidRequestError as error:
        if (path := _MESSAGE_PATH.match(error.field or "")) and (origin := names.get(path[0]) or names.get(path[1])):
            error.args = (str(error).replace(path.string, origin),)
            error.field = origin
            raise
        # A field may be a path, such as tools[0].name.
        engine_name = re.split(r"[.\[]", error.field or "")[0]
        name = names.get(engine_name, engine_name)
        if name != engine_name:
            error.field = name
            # A name such as "prompt" is also a plain word, and stays unless it is quoted or leads the message.
            mention = rf"\b{engine_name}\b(\.\w+)?" if "_" in engine_name else rf"(?:^|(?<=`)){engine_name}\b"
            error.args = (re.sub(mention, name, str(error)),)
        # The grammar's errors speak only of "the constraint".
        if engine_name == "structured_outputs" and name not in str(error):
            error.args = (f"`{name}`: {error}",)
        raise


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, message, field = _classify(error)
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = f"{message[: _MAX_MESSAGE_LENGTH // 2]}...{message[-_MAX_MESSAGE_LENGTH // 2 :]}"
    param = field and field[:_MAX_FIELD_LENGTH]
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def in_protocol_form(path: str, status: int, body: dict[str, Any], error: Exception | None = None) -> dict[str, Any]:
    """The body from `describe_error`, as the protocol of this route writes it."""
    if path.startswith(MESSAGES_URL):
        return anthropic_error(status, body, error)
    return ollama_error(body) if path.startswith(OLLAMA_URL) else body


def ollama_error(openai_body: dict[str, Any]) -> dict[str, Any]:
    return {"error": _naming_field(openai_body)}


def _naming_field(openai_body: dict[str, Any]) -> str:
    """For a protocol whose errors have no `param`."""
    message, field = openai_body["error"]["message"], openai_body["error"]["param"]
    return f"{field}: {message}" if field and f"`{field}" not in message else message


def anthropic_error(status: int, openai_body: dict[str, Any], error: Exception | None = None) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = _naming_field(openai_body)
    if isinstance(error, ContextLengthError):
        # Claude Code compacts its history on Anthropic's words, and reads from the numbers how much has to go.
        counts = ": {} tokens > {} maximum".format(*error.lengths) if error.lengths else ""
        message = f"prompt is too long{counts}. {openai_body['error']['message']}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _classify(error: Exception) -> tuple[int, str, str, str | None]:
    if isinstance(error, UnknownModelError):
        return 404, "NotFoundError", str(error), error.field
    if isinstance(error, TooLargeError):
        return 413, "Content Too Large", str(error), error.field
    if isinstance(error, MalformedBodyError):
        return 400, "Bad Request", str(error), error.field
    if isinstance(error, InvalidRequestError):
        return 400, "BadRequestError", str(error), error.field
    if isinstance(error, RecursionError):
        return 400, "BadRequestError", "The request is nested too deeply. Flatten it.", None
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).phrase, error.detail, None
    if isinstance(error, OverloadedError):
        return 503, "Service Unavailable", str(error), None
    if isinstance(error, DeadEndError):
        return 400, "BadRequestError", str(error), None
    # These two may quote what only the operator should see: hosts, paths, or another request's data.
    if isinstance(error, EngineDeadError):
        return 503, "ServiceUnavailableError", re.sub(r"(?s)[:\n]\s.*", f". {_SEE_LOG}", str(error)), None
    if isinstance(error, GenerationError):
        return 500, "InternalServerError", re.sub(r"(?s)(?<= failed): .*", f". {_SEE_LOG}", str(error)), None
    log_fault(error)
    return 500, "InternalServerError", "The server failed on this request. Its log has the cause.", None
