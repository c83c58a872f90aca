"""Gives a request of the Responses API the stored items that it names, and stores its response."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from starlette.types import Scope

from octavo.errors import InvalidRequestError
from octavo.server.admission.access import owner_of
from octavo.server.admission.controller import VALUE_BYTES, Reservation
from octavo.server.http.json_reading import check_shape, parse_object
from octavo.server.http.json_shape import Shape
from octavo.server.http.json_writing import large_body_blocks
from octavo.server.openai.responses_body import ResponsesBody
from octavo.server.openai.translation import Node
from octavo.server.serving.response_store import ResponseStore, StoredResponse

NOT_KEPT = (
    "A response is kept only if its request had `store: true` or the server has --enable-responses-store, only for "
    "a while, and only for the same API key."
)
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds the response's id, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class History:
    """One request's use of the store."""

    def __init__(self, store: ResponseStore, scope: Scope, body: ResponsesBody, reservation: Reservation) -> None:
        self._store, self._owner, self._body, self._reservation = store, owner_of(scope), body, reservation
        wants_keeping = store.options.enable_responses_store if body.store is None else body.store
        self.keeps = wants_keeping and store.options.responses_store_bytes > 0
        self._items = b""

    async def restore(self) -> None:
        """Puts the stored items into the body."""
        body = self._body
        has_references = await self._reservation.read(lambda: any(map(_is_reference, body.items)))
        if body.previous_response_id or has_references:
            # They can be large, however small the body is.
            await self._reservation.pools.run("json", self._restore)
        if self.keeps:
            self._items = await self._reservation.read(self._write_items)
            self._reservation.hold_bytes(len(self._items))

    def keep(self, response: dict[str, Any]) -> bool:
        return self.keeps and self._store.put(self._owner, response["id"], StoredResponse(self._items, _json(response)))

    def _write_items(self) -> bytes:
        return _json({"input": [item.values for item in self._body.items]})

    def _restore(self) -> None:
        items = []
        if previous := self._body.previous_response_id:
            if (stored := self._store.get(self._owner, previous)) is None:
                raise InvalidRequestError(
                    f"Previous response with id {previous!r} not found. {NOT_KEPT} Send its items in `input`.",
                    "previous_response_id",
                )
            earlier = self._parse(stored.history)["input"] + self._parse(stored.response)["output"]
            items = [Node(item, "previous_response_id") for item in earlier]

        @cache
        def output_of(response_id: str) -> dict[str, bytes]:
            stored = self._store.get(self._owner, response_id)
            return {item["id"]: _json(item) for item in self._parse(stored.response)["output"]} if stored else {}

        for item in self._body.items:
            if _is_reference(item):
                match = _ITEM_ID.fullmatch(item.need("id", str))
                if match is None or (content := output_of(f"resp_{match[1]}").get(match[0])) is None:
                    field = f"{item.path}.id"
                    raise InvalidRequestError(f"`{field}` names no stored item. {NOT_KEPT} Send the item.", field)
                item = Node(self._parse(content), item.path)
            items.append(item)
        self._body.items[:] = items

    def _parse(self, content: bytes) -> dict[str, Any]:
        """It counts as a part of the body."""
        reservation, limits = self._reservation, self._reservation.limits
        shape = check_shape(content, Shape(limits.max_json_depth, limits.max_json_values))
        reservation.hold_bytes(shape.value_count * VALUE_BYTES + len(content) * (1 if shape.is_ascii else 4))
        reservation.body_bytes += len(content)
        return parse_object(content)


def _is_reference(item: Node) -> bool:
    return item.values.get("type") == "item_reference" or item.values.keys() == {"id"}


def _json(value: dict[str, Any]) -> bytes:
    return b"".join(large_body_blocks(value))
