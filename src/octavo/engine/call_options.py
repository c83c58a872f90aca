"""Reads the arguments that vLLM's calls take beside a prompt and its sampling parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from octavo.common import checks
from octavo.engine.input_processor import RequestOptions
from octavo.engine.lora_store import NamedAdapter
from octavo.errors import InvalidRequestError
from octavo.sampling_params import SamplingParams, StructuredOutputsParams

_TOKENIZATION_KEYS = ("add_special_tokens", "max_length", "truncate_prompt_tokens", "truncation", "truncation_side")


def refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value != {}:
            raise InvalidRequestError(f"Octavo does not support {name}. Leave it out.", name)


def read_call_options(
    params: SamplingParams,
    adapter: NamedAdapter | None = None,
    priority: object = 0,
    tokenization_kwargs: object = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    constraint: StructuredOutputsParams | None = None,
) -> tuple[SamplingParams, RequestOptions]:
    """`params` is not changed; a copy takes what the other arguments add to it."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(
            f"sampling_params must be a SamplingParams, not {type(params).__name__}.", "sampling_params"
        )
    if isinstance(priority, bool) or not isinstance(priority, Integral):
        raise InvalidRequestError(f"A priority must be an integer, not {type(priority).__name__}.", "priority")

    tokenization = checks.options("tokenization_kwargs", tokenization_kwargs, _TOKENIZATION_KEYS)
    side = tokenization.get("truncation_side", "left")
    if side not in ("left", "right"):
        raise InvalidRequestError('truncation_side must be "left" or "right".', "tokenization_kwargs")
    length = tokenization.get("truncate_prompt_tokens")
    # As in Transformers, max_length alone asks for truncation.
    truncates = tokenization.get("truncation", "max_length" in tokenization) not in (False, "do_not_truncate")
    if length is None and truncates:
        length = tokenization.get("max_length", -1)
    if length is not None:
        params = dataclasses.replace(params, truncate_prompt_tokens=length)
    if constraint is not None:
        if params.structured_outputs is not None:
            raise InvalidRequestError(
                "Give a constraint in the call or in sampling_params, not both.", "structured_outputs"
            )
        params = dataclasses.replace(params, structured_outputs=constraint)

    options = RequestOptions(
        priority=int(priority), truncation_side=side, mm_processor_kwargs=mm_processor_kwargs, adapter=adapter
    )
    if "add_special_tokens" in tokenization:
        options = dataclasses.replace(options, add_special_tokens=bool(tokenization["add_special_tokens"]))
    return params, options
