"""Gives each failure its HTTP status, and vLLM's form of OpenAI's error body."""

from __future__ import annotations

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo.errors import EngineDeadError, GenerationError, InvalidRequestError
from octavo.logs import logger


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not have."""


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, message, field = _classify(error)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": status}}


def _classify(error: Exception) -> tuple[int, str, str, str | None]:
    if isinstance(error, UnknownModelError):
        return 404, "NotFoundError", str(error), error.field
    if isinstance(error, InvalidRequestError):
        return 400, "BadRequestError", str(error), error.field
    if isinstance(error, RequestValidationError):
        return 400, "Bad Request", *_describe_body_faults(error.errors())
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).phrase, error.detail, None
    if isinstance(error, EngineDeadError):
        return 503, "ServiceUnavailableError", str(error), None
    if isinstance(error, GenerationError):
        return 500, "InternalServerError", str(error), None
    logger.error("A request failed on a fault in Octavo.", exc_info=error)
    return 500, "InternalServerError", "The server failed on this request. Its log has the cause.", None


def _describe_body_faults(faults: Sequence[Any]) -> tuple[str, str | None]:
    """Describes the first field at fault. A location reads ("body", field, ...)."""
    first = faults[0]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON, at character {first['loc'][1]}: {first['ctx']['error']}.", None
    if len(first["loc"]) < 2:
        return "The body must be a JSON object, sent with `Content-Type: application/json`.", None
    field = str(first["loc"][1])
    # A field that takes several forms has one fault for each form.
    reasons = dict.fromkeys(fault["msg"] for fault in faults if fault["loc"][1:2] == (field,))
    return f"`{field}` is not valid: {'; or '.join(reasons)}.", field
