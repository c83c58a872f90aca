"""Runs a model over a few tokens with made-up weights, to learn its attention and to see that it can be packed.

A step packs pieces of many sequences into one row. That is right only if, attention aside, a token's result
follows from its id and its position alone. So the probe puts a function of single tokens in attention's place,
and checks that a token's results stay the same whatever stands beside it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from octavo.models.fallback.architecture import ObstacleError
from octavo.models.fallback.attention import AttentionCall, MaskRule, connect
from octavo.models.fallback.proxy_tensor import ProxyTensor, owner, parameter_groups, set_tensor
from octavo.models.fallback.stages import Stages
from octavo.ops.interface import AttentionSpec

_TOKEN_IDS = (11, 23, 7, 31, 17, 29)
_SHUFFLE = (3, 5, 0, 4, 2, 1)
# As a fraction of the largest value. Rounding gives about a hundredth of it.
_TOLERANCE = 1e-3
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_BIASES = "it adds a bias, such as ALiBi, or a mask of its own to the attention scores"
_REFUSED_OPTIONS = {"s_aux": "it has attention sinks", "position_bias": _BIASES, "alibi": _BIASES}


@dataclass(frozen=True)
class Findings:
    vocabulary_size: int
    # The module and the shape of each call of attention, in order.
    attention: list[tuple[str, AttentionSpec]]
    # The parameters that the model uses only as our ops can, so that they may be packed.
    packable: frozenset[str]


def probe(model: PreTrainedModel, context_length: int) -> Findings:
    """The model is of no use afterwards."""
    names = {module: name for name, module in model.named_modules()}
    packable = _invent_weights(model)
    calls: list[AttentionCall] = []
    attention: list[tuple[str, AttentionSpec]] = []

    def describe(call: AttentionCall) -> Tensor:
        attention.append((names[call.module], _describe(call, context_length)))
        return attend_alone(call)

    def attend_alone(call: AttentionCall) -> Tensor:
        calls.append(call)
        group = call.queries.shape[1] // call.keys.shape[1]
        scores = (call.queries.tanh() + call.keys.tanh().repeat_interleave(group, 1)).mean(2, keepdim=True)
        return call.values.repeat_interleave(group, 1) + scores

    def results(logits: Tensor) -> list[Tensor]:
        found = [logits, *(heads for call in calls for heads in (call.queries, call.keys, call.values))]
        calls.clear()
        return found

    stages, token_ids = Stages(model), torch.tensor(_TOKEN_IDS)
    connect(model, describe)
    try:
        expected = results(stages.whole(token_ids))
    except (AttributeError, TypeError) as error:
        if MaskRule.__name__ in str(error):
            raise ObstacleError(_BIASES) from None
        raise
    if not attention:
        raise ObstacleError("none of its layers calls Transformers' attention interface")
    if not all(result.isfinite().all() for result in expected):
        raise ObstacleError("its results in a trial run were not finite")

    connect(model, attend_alone)
    shuffled, alone = torch.tensor(_SHUFFLE), torch.tensor(_SHUFFLE[:1])
    last = torch.tensor([context_length - 1])
    for rows, others, obstacle in (
        (torch.arange(len(token_ids)), last[:0], "it does not count positions from 0, or its logits need more inputs"),
        (shuffled, last[:0], "it mixes tokens outside attention, or does not follow the positions that it is given"),
        (alone, last[:0], "its results depend on the length of the sequence"),
        (shuffled, last, "its results depend on the length of the sequence"),
    ):
        hidden = stages.body(torch.cat([token_ids[rows], token_ids[: len(others)]]), torch.cat([rows, others]))
        found = results(stages.head(hidden))
        if len(found) != len(expected) or not all(
            _is_close(actual[: len(rows)], wanted[rows]) for actual, wanted in zip(found, expected, strict=True)
        ):
            raise ObstacleError(obstacle)
    return Findings(expected[0].shape[1], attention, frozenset(packable))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _describe(call: AttentionCall, context_length: int) -> AttentionSpec:
    for name, value in call.options.items():
        if value is not None and name in _REFUSED_OPTIONS:
            raise ObstacleError(_REFUSED_OPTIONS[name])
        if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
            raise ObstacleError(f"its attention takes an input that ours does not ({name})")
    if any(heads.ndim != 3 or len(heads) != len(_TOKEN_IDS) for heads in (call.queries, call.keys, call.values)):
        raise ObstacleError("its attention does not have one query, key and value for each token")
    _, query_heads, key_size = call.queries.shape
    _, kv_heads, value_size = call.values.shape
    scale = call.options.get("scaling")
    return AttentionSpec(
        query_heads,
        kv_heads,
        max(key_size, value_size),
        key_size**-0.5 if scale is None else float(scale),
        _window(call, context_length),
        call.options.get("softcap"),
    )


def _window(call: AttentionCall, context_length: int) -> int | None:
    """Read from the mask, as eager attention does, because not every model passes its window on."""
    not_causal = ObstacleError("its tokens attend to later ones, as in an encoder")
    if call.mask is None:
        if not call.options.get("is_causal", getattr(call.module, "is_causal", True)):
            raise not_causal
        return call.options.get("sliding_window")
    if not isinstance(call.mask, MaskRule):
        raise ObstacleError(_BIASES)
    keys, zero, last = torch.arange(context_length), torch.tensor(0), context_length - 1
    seen = {query: call.mask.is_visible(zero, zero, torch.tensor(query), keys) for query in (0, last - 1, last)}
    if seen[0].expand(context_length)[1:].any():
        raise not_causal
    window = int(seen[last].sum())
    if not all(torch.equal(visible, (keys <= query) & (keys > query - window)) for query, visible in seen.items()):
        raise ObstacleError("its attention is chunked, or otherwise neither full nor a sliding window")
    return window if window < context_length else None


def _invent_weights(model: nn.Module) -> set[str]:
    """Takes next to no memory. A name leaves the set that is returned when the model reads that tensor's values."""
    groups = parameter_groups(model)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2 * max(sum(shape) for _, shape in groups) + len(groups), generator=generator)
    packable: set[str] = set()
    for index, (names, shape) in enumerate(groups):
        own = noise[index:]
        if len(shape) < 2:
            tensor = 1 + own[: shape.numel()].reshape(shape).tanh() / 4
        else:
            # Its rows overlap.
            tensor = (own[: sum(shape)] / math.sqrt(shape[-1])).as_strided(shape, (1,) * len(shape))
        is_layer = all(isinstance(owner(model, name), nn.Linear | nn.Embedding) for name in names)
        if len(shape) == 3 or (len(shape) == 2 and is_layer):
            packable.update(names)
            tensor = _invent_matrix(tensor, own, partial(packable.difference_update, names))
        for name in names:
            set_tensor(model, name, tensor)
    return packable


def _invent_matrix(values: Tensor, noise: Tensor, on_read: partial[None]) -> ProxyTensor:
    matrix = ProxyTensor.over(values, on_read)
    if values.ndim == 3:
        matrix.experts = [_invent_matrix(part, noise[index:], on_read) for index, part in enumerate(values)]
        return matrix
    outputs, inputs = values.shape

    def project(x: Tensor) -> Tensor:
        total = (x * noise[:inputs]).sum(-1, keepdim=True) / math.sqrt(inputs)
        return torch.tanh((x[..., torch.arange(outputs) % inputs] + total) * noise[:outputs] / 2)

    matrix.project = project
    matrix.look_up = lambda rows: values[rows] * math.sqrt(inputs)
    return matrix
