"""Fills a Transformers module from our checkpoint. Its matrices stay packed, and run on our ops."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from octavo.models.builder import LayerBuilder
from octavo.models.fallback.proxy_tensor import ProxyTensor, owner, parameter_groups, set_tensor
from octavo.models.fallback.stored_names import StoredNames
from octavo.models.vocabulary import are_equal
from octavo.ops.interface import Layer, Projection
from octavo.weights.forms import FloatWeight, Weight

# Never quantised while loading: they are tiny, and a small error picks another expert.
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


class Loader:
    def __init__(self, builder: LayerBuilder, model: PreTrainedModel, stored: Mapping[str, StoredNames]) -> None:
        self._builder = builder
        self._checkpoint = builder.checkpoint
        self._ops = builder.ops
        self._model = model
        self._stored = stored

    def load(self, packable: Collection[str]) -> None:
        for names, shape in self._untie(parameter_groups(self._model)):
            if names[0] not in packable:
                tensor = self._dense(names, shape).to(self._ops.device)
            elif len(shape) == 3:
                tensor = self._stack(names, shape)
            else:
                tensor = self._matrix(names, shape)
            for name in names:
                set_tensor(self._model, name, tensor)
        for name, buffer in list(self._model.named_buffers()):
            if name in self._stored:
                buffer.copy_(self._dense([name], buffer.shape))
            else:
                self._ignore(name)
            setattr(owner(self._model, name), name.rpartition(".")[2], buffer.to(self._ops.device))
        self._ignore_leftovers()

    def _untie(self, groups: list[tuple[list[str], torch.Size]]) -> Iterator[tuple[list[str], torch.Size]]:
        """As in Transformers, tied tensors that are all stored, and differ, are not tied."""
        for names, shape in groups:
            stored = list(filter(self._has, dict.fromkeys(self._name([name]) for name in names)))
            if len(stored) > 1 and not self._are_equal(stored, shape):
                yield from (([name], shape) for name in names)
            else:
                yield names, shape

    def _are_equal(self, stored: Sequence[str], shape: torch.Size) -> bool:
        if len(shape) != 2:
            tensors = [self._checkpoint.tensor(name, *shape) for name in stored]
            return all(torch.equal(tensors[0], other) for other in tensors[1:])
        first, *others = [self._read(name, *shape) for name in stored]
        return all(are_equal(first, other) for other in others)

    def _has(self, name: str) -> bool:
        is_matrix = name.endswith(".weight") and self._checkpoint.has_matrix(name.removesuffix(".weight"))
        return is_matrix or self._checkpoint.has_tensor(name)

    def _name(self, names: Sequence[str]) -> str:
        """If the tensor is missing, the name for the checkpoint to report."""
        candidates = [stored for name in names for stored in self._stored[name].whole]
        return next(filter(self._has, candidates), candidates[0])

    def _read(self, name: str, outputs: int, inputs: int) -> Weight:
        if name.endswith(".weight"):
            return self._checkpoint.matrix(name.removesuffix(".weight"), outputs, inputs)
        return FloatWeight(self._checkpoint.tensor(name, outputs, inputs))

    def _experts(self, names: Sequence[str], shape: torch.Size) -> Iterator[list[Weight]]:
        """For each expert, the matrices whose rows make it up."""
        name, experts, (_, outputs, inputs) = self._name(names), self._stored[names[0]].experts, shape
        if self._has(name) or not experts:
            return ([FloatWeight(part)] for part in self._checkpoint.tensor(name, *shape))
        return ([self._read(part, outputs // len(parts), inputs) for part in parts] for parts in experts)

    def _dense(self, names: Sequence[str], shape: torch.Size) -> Tensor:
        if len(shape) == 3:
            return torch.stack(
                [torch.cat([part.dequantize() for part in parts]) for parts in self._experts(names, shape)]
            )
        if len(shape) == 2:
            return self._read(self._name(names), *shape).dequantize().clone()
        return self._checkpoint.tensor(self._name(names), *shape).to(torch.float32, copy=True)

    def _stack(self, names: Sequence[str], shape: torch.Size) -> Tensor:
        stack, convert = _empty(shape, self._ops.device), self._builder.conversion.convert
        stack.experts = [
            self._bind(shape[1:], self._ops.linear([Projection(self._ops.matrix(convert(part))) for part in parts]))
            for parts in self._experts(names, shape)
        ]
        return stack

    def _matrix(self, names: Sequence[str], shape: torch.Size) -> Tensor:
        modules = [owner(self._model, name) for name in names]
        weight = self._read(self._name(names), *shape)
        if names[0].split(".")[-2] not in _ROUTER_NAMES:
            is_vocabulary = isinstance(modules[0], nn.Embedding) or modules[0] is self._model.get_output_embeddings()
            weight = self._builder.conversion.convert(weight, is_vocabulary=is_vocabulary)
        matrix = self._ops.matrix(weight)
        return self._bind(shape, self._ops.linear([Projection(matrix)]), self._ops.embedding(matrix))

    def _bind(self, shape: torch.Size, linear: Layer, embedding: Layer | None = None) -> ProxyTensor:
        ops, proxy, (outputs, inputs) = self._ops, _empty(shape, self._ops.device), shape

        def project(x: Tensor) -> Tensor:
            if not x.numel():
                return x.new_empty(*x.shape[:-1], outputs)
            return ops.to_tensor(linear(ops.from_tensor(x.reshape(-1, inputs)))).view(*x.shape[:-1], outputs)

        proxy.project = project
        if embedding is not None:
            select = ops.program(embedding, 1)
            proxy.look_up = lambda rows: ops.to_tensor(select(rows.flatten().int().cpu().numpy())).view(*rows.shape, -1)
        return proxy

    def _ignore(self, prefix: str) -> None:
        self._builder.ignore(prefix)
        self._builder.ignore(prefix.removeprefix(f"{self._model.base_model_prefix}."))

    def _ignore_leftovers(self) -> None:
        """What Transformers passes over too: old checkpoints' masks, and layers that draft further tokens."""
        model, config = self._model, self._model.config.get_text_config()
        prefixes = [f"{name}.{mask}" for name, _ in model.named_modules() for mask in ("bias", "masked_bias")]
        prefixes += ["mtp.", "model.mtp."]
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        for prefix in prefixes:
            is_mask = "att" in prefix.split(".")[-2]
            if is_mask or any(re.search(pattern, prefix) for pattern in patterns):
                self._ignore(prefix)
        for draft in range(getattr(config, "num_nextn_predict_layers", 0) or 0):
            self._builder.ignore(f"model.layers.{config.num_hidden_layers + draft}.")


def _empty(shape: torch.Size, device: torch.device) -> ProxyTensor:
    def refuse() -> NoReturn:
        raise RuntimeError("The Transformers module reads the values of a packed matrix, as it did not when probed.")

    return ProxyTensor.over(torch.zeros((), device=device).expand(shape), refuse)
