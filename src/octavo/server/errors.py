"""Gives each failure its HTTP status, and vLLM's form of OpenAI's error body."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from octavo.errors import EngineDeadError, GenerationError, InvalidRequestError
from octavo.logs import logger


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not have."""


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
    """Makes a refusal name the field that the client wrote. `names` maps the engine's names to those."""
    try:
        yield
    except InvalidRequestError as error:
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
    reasons = dict.fromkeys(_reason(fault) for fault in faults if fault["loc"][1:2] == (field,))
    return f"`{field}` is not valid: {'; or '.join(reasons)}.", field


def _reason(fault: Mapping[str, Any]) -> str:
    is_inner_key = fault["type"] == "missing" and len(fault["loc"]) > 2
    return f"It needs `{fault['loc'][-1]}`" if is_inner_key else str(fault["msg"])
