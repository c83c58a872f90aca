"""Runs a causal language model in two stages, so that only the rows that are wanted get logits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


class _DecodedError(Exception):
    """Leaves the model's forward once its decoder has run."""

    def __init__(self, output: Any) -> None:
        self.output = output


class Stages:
    """Both stages call the model's own forward, which may scale or cap the logits in any way.

    The decoder is the first inner model that it calls: `body` stops after that, and `head` skips it.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._intercept: Callable[[Callable[[], Any]], Any] | None = None
        self._output_type: Any = tuple
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and module is not model:
                vars(module)["forward"] = partial(self._call_inner, module.forward)

    def whole(self, token_ids: Tensor) -> Tensor:
        """The logits of one sequence, at the positions that the model gives it by itself."""
        return self._run(None, token_ids)

    def body(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""

        def stop_after(decode: Callable[[], Any]) -> None:
            raise _DecodedError(decode())

        try:
            self._run(stop_after, token_ids, position_ids=positions[None])
        except _DecodedError as decoded:
            self._output_type = type(decoded.output)
            hidden: Tensor = decoded.output[0][0]
            return hidden
        raise LookupError("it has no decoder apart from its output layer")

    def head(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""
        output = (hidden[None],) if self._output_type is tuple else self._output_type(last_hidden_state=hidden[None])
        return self._run(lambda _: output, torch.zeros(len(hidden), dtype=torch.long, device=hidden.device))

    def _run(self, intercept: Callable[[Callable[[], Any]], Any] | None, token_ids: Tensor, **inputs: Any) -> Tensor:
        self._intercept = intercept
        with torch.no_grad():
            logits: Tensor = self._model(input_ids=token_ids[None], use_cache=False, **inputs)[0][0]
        return logits

    def _call_inner(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        intercept, self._intercept = self._intercept, None
        call = partial(forward, *arguments, **keywords)
        return intercept(call) if intercept else call()
