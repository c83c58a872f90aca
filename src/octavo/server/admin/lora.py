"""vLLM's routes that load and unload adapters while the server runs."""

from __future__ import annotations

import asyncio
import os
import reprlib
from dataclasses import replace
from functools import partial

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from octavo.common.logs import logger
from octavo.engine.lora_store import AdapterNotFoundError
from octavo.engine.thread_pools import ThreadPools
from octavo.errors import InvalidRequestError
from octavo.lora.request import LoRARequest
from octavo.server.errors import UnknownModelError, client_field_names
from octavo.server.http.fields import Body
from octavo.server.http.request_context import RequestContext, post
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry

_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class LoadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = Field(False, description="Replace the adapter that has this name.")


class UnloadAdapterBody(Body):
    lora_name: str = Field(min_length=1)
    lora_int_id: int | None = Field(None, description="A label. The name alone picks the adapter.")


def add_routes(app: FastAPI) -> None:
    models: ModelRegistry = app.state.models
    is_allowed = os.environ.get(_SWITCH, "").strip().lower() in ("1", "true")
    is_on = is_allowed and models.default is not None and models.default.arguments.enable_lora
    if is_on:
        logger.warning("%s is set, so any client can load an adapter from this machine or from the Hub", _SWITCH)
    # Two changes at once could both find a name free.
    changing = asyncio.Lock()

    def require_on() -> None:
        if not is_on:
            raise HTTPException(404, f"This route is off. Start the server with MODEL, --enable-lora and {_SWITCH}=1.")

    def end_change(loading: asyncio.Future[None]) -> None:
        changing.release()
        # Its client may have left, and would not hear of a failure.
        if not loading.cancelled():
            loading.exception()

    @post(app, "/v1/load_lora_adapter", queues=False, include_in_schema=is_on)
    async def load_lora_adapter(body: LoadAdapterBody, context: RequestContext) -> Response:
        require_on()
        await context.reservation.read(body.check_other_fields)
        await changing.acquire()
        # A load that has begun cannot be stopped, and the names must agree with the engine's adapters after it.
        loading = asyncio.ensure_future(_load(models, body, context.reservation.pools))
        loading.add_done_callback(end_change)
        await asyncio.shield(loading)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @post(app, "/v1/unload_lora_adapter", queues=False, include_in_schema=is_on)
    async def unload_lora_adapter(body: UnloadAdapterBody, context: RequestContext) -> Response:
        require_on()
        await context.reservation.read(body.check_other_fields)
        async with changing:
            entry = models.get(body.lora_name)
            if entry is None or body.lora_name not in entry.adapters:
                raise UnknownModelError(f"No adapter has the name {reprlib.repr(body.lora_name)}.", "lora_name")
            _release(entry, entry.adapters.pop(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _load(models: ModelRegistry, body: LoadAdapterBody, pools: ThreadPools) -> None:
    # The body names no base model, so a new adapter goes to the default one.
    name, owner = body.lora_name, models.get(body.lora_name)
    entry = owner or models.require(None)
    old = entry.adapters.get(name)
    if owner is not None and old is None:
        raise InvalidRequestError(f"{name!r} is the model's name. Give the adapter another.", "lora_name")
    if old is not None and not body.load_inplace:
        raise InvalidRequestError(
            f"The adapter {name!r} has already been loaded. Unload it first, or set `load_inplace`.", "lora_name"
        )
    number = 1 + max((other.lora_int_id for other in entry.adapters.values()), default=0)
    request = LoRARequest(name, number, body.lora_path)
    model = await models.manager.acquire(entry)
    try:
        with client_field_names({"lora_request": "lora_path"}):
            await pools.run("adapters", partial(model.engine.adapters.load, replace(request, load_inplace=True)))
    except AdapterNotFoundError as error:
        raise UnknownModelError(str(error), error.field) from None
    finally:
        models.manager.release(entry)
    entry.adapters[name] = request
    if old is not None:
        _release(entry, old)


def _release(entry: ModelEntry, request: LoRARequest) -> None:
    if entry.model is not None and all(other.path != request.path for other in entry.adapters.values()):
        entry.model.engine.adapters.forget(request)
