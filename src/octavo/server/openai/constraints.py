"""Reads the one constraint of a request, from whichever of its three spellings the client used."""

from __future__ import annotations

import reprlib
from typing import Any, Literal

from pydantic import BaseModel, Field

from octavo.common.suggestions import did_you_mean
from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.errors import client_field_names
from octavo.server.http.fields import Body

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


class JsonSchemaFormat(BaseModel):
    name: str | None = None
    description: str | None = None
    # `schema` is a method of pydantic's models.
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def constraint(self) -> dict[str, Any]:
        if (self.type == "json_schema") != (self.json_schema is not None) or "schema" in (self.model_extra or {}):
            raise InvalidRequestError(
                'A schema in `response_format` is written {"type": "json_schema", "json_schema": {"schema": ...}}.',
                "response_format",
            )
        if self.json_schema is not None:
            return {"json": self.json_schema.definition}
        return {"json_object": True} if self.type == "json_object" else {}


class ConstraintFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = Field(
        None, description=f"One of {', '.join(_KINDS)}; and optionally {', '.join(_OPTIONS)}."
    )
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = Field(None, description="The back end is llguidance, whatever this names.")

    def constraint(self) -> tuple[str, StructuredOutputsParams] | None:
        """The constraint, with the name of the field that gave it."""
        given = self._given_values()
        kinds = [(field, key) for field, values in given.items() for key in values if key in _KINDS]
        if len(kinds) > 1:
            names = [f"`{field}.{key}`" if field == "structured_outputs" else f"`{field}`" for field, key in kinds]
            raise InvalidRequestError(
                f"A request takes one constraint, but this one has {' and '.join(names)}. Keep one.", kinds[1][0]
            )
        if not kinds:
            if field := next((field for field, values in given.items() if values), None):
                raise InvalidRequestError(f"`{field}` has options but no constraint. Add one, or leave it out.", field)
            return None
        field = kinds[0][0]
        settings = {key: value for values in given.values() for key, value in values.items()}
        # Old releases of vLLM took this option after the back end's name.
        if "disable-any-whitespace" in (self.guided_decoding_backend or ""):
            settings["disable_any_whitespace"] = True
        with client_field_names({"structured_outputs": field}):
            return field, StructuredOutputsParams(**{**self.open_objects(), **settings})

    def open_objects(self) -> dict[str, Any]:
        """The one option for which false is not the default. Unlike the others, it may come without a constraint."""
        name = "disable_additional_properties"
        return {name: False} if (self.structured_outputs or {}).get(name) is False else {}

    def _given_values(self) -> dict[str, dict[str, Any]]:
        """For each field, what it sets under the names of `StructuredOutputsParams`."""
        items = (self.structured_outputs or {}).items()
        structured = {key: value for key, value in items if value is not None and value is not False}
        for key in structured:
            if key not in _KINDS + _OPTIONS:
                raise InvalidRequestError(
                    f"`structured_outputs` has the key {reprlib.repr(key)}, which Octavo cannot enforce. It takes "
                    f"{', '.join(_KINDS + _OPTIONS)}.{did_you_mean(key[:64], _KINDS + _OPTIONS)}",
                    "structured_outputs",
                )
        given = {
            "response_format": {} if self.response_format is None else self.response_format.constraint(),
            "structured_outputs": structured,
        }
        for key in ("json", "regex", "choice", "grammar", "whitespace_pattern"):
            if (value := getattr(self, f"guided_{key}")) is not None:
                given[f"guided_{key}"] = {key: value}
        return given
