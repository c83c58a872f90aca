"""Gives each request of a batch its own random numbers, whichever others run before it or beside it."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import AsyncGenerator, Sequence
from contextvars import ContextVar
from dataclasses import replace

from octavo.engine.async_llm import AsyncLLM
from octavo.engine.input_processor import Request
from octavo.outputs import RequestOutput

# The id of the line that the present task answers.
entry_id: ContextVar[str] = ContextVar("entry_id")


class SeedingEngine(AsyncLLM):
    """`AsyncLLM` assigns seeds in order of arrival, so a resumed run would reuse the seeds of the first run."""

    def run(self, requests: Sequence[Request]) -> AsyncGenerator[RequestOutput, None]:
        return super().run([self._seeded(request, position) for position, request in enumerate(requests)])

    def _seeded(self, request: Request, position: int) -> Request:
        """A `seed` in the line's body would not do: all of its prompts would share it."""
        if request.params.seed is not None:
            return request
        digest = hashlib.sha256(f"{self.config.arguments.seed} {entry_id.get()} {position}".encode()).digest()
        params = copy.copy(request.params)
        params.seed = int.from_bytes(digest[:7], "little")
        return replace(request, params=params)
