"""Where a checkpoint keeps each tensor of a Transformers module, whose names have changed over its releases."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from octavo.models.fallback.architecture import ObstacleError


@dataclass(frozen=True)
class StoredNames:
    # The names that the whole tensor may have, the likeliest first.
    whole: list[str]
    # Or, for a stack of experts, the matrices whose rows make up each one.
    experts: list[list[str]]


def find_stored_names(model: PreTrainedModel) -> dict[str, StoredNames]:
    """Found by asking Transformers how it would save each tensor."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    vars(model)["_weight_conversions"] = [entry for entry in conversions if not isinstance(entry, PrefixChange)]
    return {name: _find(model, name, tensor) for name, tensor in model.state_dict().items()}


def _find(model: PreTrainedModel, name: str, tensor: Tensor) -> StoredNames:
    if not tensor.is_floating_point():
        raise ObstacleError(f"its checkpoint holds a table of integers ({name})")
    # Numbered values show how a stack is cut up.
    marked = torch.arange(len(tensor) * 12.0).view(-1, 4, 3) if tensor.ndim == 3 else tensor
    obstacle = ObstacleError(f"Transformers rearranges the tensor {name} as it loads it")
    try:
        saved: dict[str, Tensor] = revert_weight_conversion(model, {name: marked})
    except Exception as error:  # Each conversion fails in a way of its own.
        raise obstacle from error
    if len(saved) == 1 and next(iter(saved.values())) is marked:
        names = [*saved, name]
        # A checkpoint of the decoder alone lacks the prefix.
        return StoredNames([*names, *(entry.removeprefix(f"{model.base_model_prefix}.") for entry in names)], [])
    if tensor.ndim != 3 or any(part.ndim != 2 or not key.endswith(".weight") for key, part in saved.items()):
        raise obstacle
    parts = sorted(saved, key=lambda key: float(saved[key][0, 0]))
    if not torch.equal(torch.cat([saved[key] for key in parts]), marked.flatten(0, 1)):
        raise obstacle
    count = len(parts) // len(tensor)
    return StoredNames([name], [parts[start : start + count] for start in range(0, len(parts), count)])
