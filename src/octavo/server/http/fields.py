"""What every request body shares: nulls, and the fields that it does not declare."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, StrictInt, ValidationError, model_validator
from pydantic_core import CoreSchema

from octavo.common.logs import logger
from octavo.common.suggestions import did_you_mean, misspelt
from octavo.errors import InvalidRequestError
from octavo.server.errors import MalformedBodyError

_Body = TypeVar("_Body", bound=BaseModel)
# A label is repeated for each sequence or chunk.
MAX_LABEL_LENGTH = 1024
Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]

# Fields of OpenAI and vLLM that would change the result, and are refused by a body that does not declare them.
# Each has the values, besides null, that ask for nothing and are therefore accepted.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("use_beam_search", "watermarking", "return_prompt_text", "return_token_offsets"), (False,)),
    **dict.fromkeys(("tools", "functions", "documents", "logits_processors"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "vllm_xargs", "kv_transfer_params"), ({},)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logprob_token_ids", "prompt_embeds", "chat_template", "reasoning_effort"), ()),
    **dict.fromkeys(("repetition_detection", "audio", "web_search_options"), ()),
    **dict.fromkeys(("return_weight_versions", "enable_response_messages", "is_3d_lora_weight"), (False,)),
    "ec_transfer_params": ({},),
    "previous_input_messages": ([],),
    "padding": ("do_not_pad",),
    "routed_experts_prompt_start": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "length_penalty": (1,),
}
# With any name that starts with "guided_". The last four are those of other servers.
_OTHER_CONSTRAINTS = ("structural_tag", "structured_output", "json_schema", "regex", "grammar", "ebnf")
# A shorter name is one slip from too many that clients add of their own, as `top_p` is from `top_a`.
_SHORTEST_CHECKED_NAME = 8
# Real fields of other servers, which only look like a slip.
_LOOKALIKES = ("return_tokens", "chat_template_args", "normalized")
_MAX_COMPARED_NAMES = 256
_MAX_WARNINGS_PER_REQUEST = 8
_MAX_LOGGED_NAME_LENGTH = 64


@lru_cache(maxsize=256)
def _warn_once_of_unknown_field(name: str, known: tuple[str, ...]) -> None:
    logger.warning(
        "A request has the field %r, which Octavo does not know. It has no effect.%s", name, did_you_mean(name, known)
    )


def _stop_at_first_fault(schema: object) -> None:
    """Otherwise each list and mapping would report every one of its items, in each of a field's forms."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if (schema.get("type"), key) != ("default", "default")]
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_fault(part)


def _check_spelling(kind: type[BaseModel], body: dict[str, Any], path: str = "") -> None:
    """Refuses an unknown field that nearly spells an absent one, whose default would apply unnoticed."""
    fields = kind.model_fields
    absent = [name for name in fields if len(name) >= _SHORTEST_CHECKED_NAME and body.get(name) is None]
    known = {*fields, *_UNSUPPORTED, *_OTHER_CONSTRAINTS, *_LOOKALIKES}
    unknown = (name for name, value in body.items() if name not in known and value is not None)
    for name in islice(unknown, _MAX_COMPARED_NAMES):
        if meant := misspelt(name, absent):
            raise InvalidRequestError(f"There is no field {reprlib.repr(name)}. Did you mean {meant}?", path + name)
    for name in (name for name in fields if isinstance(body.get(name), dict)):
        for inner in get_args(fields[name].annotation):
            if inner in Body.__subclasses__():
                _check_spelling(inner, body[name], f"{path}{name}.")


def validate_body(kind: type[_Body], body: dict[str, Any]) -> _Body:
    """A refusal describes the first field at fault."""
    _check_spelling(kind, body)
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
    location = faults[0]["loc"][:1]
    # A field that takes several forms has one fault for each form.
    reasons = "; or ".join(dict.fromkeys(_reason(fault) for fault in faults if fault["loc"][:1] == location))
    if not location:
        raise MalformedBodyError(f"The body is not valid: {reasons}.")
    raise MalformedBodyError(f"`{location[0]}` is not valid: {reasons}.", str(location[0]))


def _reason(fault: Mapping[str, Any]) -> str:
    if fault["loc"][-1:] == ("[key]",):
        return f"Its key {reprlib.repr(fault['loc'][-2])} is wrong. {fault['msg']}"
    is_inner_key = fault["type"] == "missing" and len(fault["loc"]) > 1
    return f"It needs `{fault['loc'][-1]}`" if is_inner_key else str(fault["msg"])


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Null means unset, except in `max_tokens`, where it means no limit."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None or name == "max_tokens"}

    def check_other_fields(self) -> None:
        others = self.model_extra or {}
        for name, value in others.items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise InvalidRequestError(f"Octavo does not support `{name}` on this route. Leave it out.", name)
            if name in _OTHER_CONSTRAINTS or name.startswith("guided_"):
                raise InvalidRequestError(
                    f"Octavo cannot enforce {reprlib.repr(name)}. Use `response_format` or `structured_outputs`.", name
                )
        for name in islice((name for name in others if name not in _UNSUPPORTED), _MAX_WARNINGS_PER_REQUEST):
            _warn_once_of_unknown_field(name[:_MAX_LOGGED_NAME_LENGTH], tuple(type(self).model_fields))


class SharedSampling(Body):
    """On every protocol. These go to `SamplingParams` under the same names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    stop_token_ids: list[StrictInt] | None = None
    thinking_token_budget: StrictInt | None = None
