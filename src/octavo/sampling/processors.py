"""Calls a request's own logits processors."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch

from octavo.errors import GenerationError
from octavo.sampling_params import LogitsProcessor


def apply_processors(
    processors: Sequence[LogitsProcessor],
    prompt_token_ids: list[int],
    output_token_ids: list[int],
    logits: torch.Tensor,
) -> torch.Tensor:
    """`logits` is one row, which they may change in place."""
    shape, device = logits.shape, logits.device
    for processor in processors:
        histories = (prompt_token_ids, output_token_ids) if _takes_prompt(processor) else (output_token_ids,)
        logits = processor(*map(list, histories), logits)
        if not isinstance(logits, torch.Tensor) or logits.shape != shape:
            raise GenerationError(f"A logits processor must return a tensor of the shape {list(shape)}.")
    return logits.detach().to(device, torch.float32)


def _takes_prompt(processor: LogitsProcessor) -> bool:
    # A module's own signature says nothing.
    function = processor.forward if isinstance(processor, torch.nn.Module) else processor
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 3
