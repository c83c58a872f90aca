"""Where the engine's thread leaves outputs for one caller."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import threading
from collections.abc import Callable, Sequence

from octavo.engine.input_processor import Request
from octavo.engine.output_processor import FailedOutput
from octavo.outputs import CompletionOutput, RequestOutput
from octavo.sampling_params import RequestOutputKind

# A delta takes hundreds of bytes for one token, so unread deltas are merged.
_DELTAS_MERGED_AT_ONCE = 64


class OutputQueue:
    """Collects the outputs of requests that were submitted together. A slow reader gets them merged.

    `wake` is called when there is new output: on `loop` if there is one, and else on the engine's thread.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        wake: Callable[[], None],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.requests = list(requests)
        self.wake = wake
        self.loop = loop
        # Until the reader has taken every request's last output.
        self.unfinished_count = len(self.requests)
        self._delta_ids = {r.request_id for r in requests if r.params.output_kind is RequestOutputKind.DELTA}
        self._lock = threading.Lock()
        self._unread: dict[str, list[RequestOutput]] = {}
        # How many of a request's unread deltas, at the end, are still unmerged.
        self._unmerged_counts: dict[str, int] = {}
        self._error: Exception | None = None

    def put(self, output: RequestOutput) -> None:
        request_id = output.request_id
        with self._lock:
            if request_id in self._delta_ids and (deltas := self._unread.get(request_id)):
                deltas.append(output)
                self._unmerged_counts[request_id] = count = self._unmerged_counts[request_id] + 1
                # Merging in groups avoids copying the whole text again for every token.
                if count == _DELTAS_MERGED_AT_ONCE:
                    deltas[-count:] = [_merge(deltas[-count:])]
                    self._unmerged_counts[request_id] = 0
            else:
                self._unread[request_id] = [output]
                self._unmerged_counts[request_id] = 1

    def fail(self, error: Exception) -> None:
        with self._lock:
            self._error = error

    def take(self) -> list[RequestOutput]:
        """One output for each request that advanced. Raises the error, if any, once all else is read."""
        with self._lock:
            unread, self._unread = self._unread, {}
            if not unread and self._error is not None:
                raise self._error
        outputs = [deltas[0] if len(deltas) == 1 else _merge(deltas) for deltas in unread.values()]
        self.unfinished_count -= sum(output.finished for output in outputs)
        return outputs


def raise_if_failed(output: RequestOutput) -> None:
    if isinstance(output, FailedOutput):
        # A copy, since the traceback holds the output, and that would be a cycle.
        raise copy.copy(output.error)


def _merge(deltas: list[RequestOutput]) -> RequestOutput:
    parts_by_index: dict[int, list[CompletionOutput]] = {}
    for delta in deltas:
        for part in delta.outputs:
            parts_by_index.setdefault(part.index, []).append(part)
    completions = []
    for _, parts in sorted(parts_by_index.items()):
        completion = dataclasses.replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=[token_id for part in parts for token_id in part.token_ids],
        )
        if completion.logprobs is not None:
            completion.logprobs = [entries for part in parts for entries in part.logprobs or ()]
        completions.append(completion)
    return dataclasses.replace(deltas[-1], outputs=completions, prompt_logprobs=deltas[0].prompt_logprobs)
