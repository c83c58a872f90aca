"""A tensor that replaces a matrix in a Transformers module, and sends its products to a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_DESCRIPTIONS = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__)
_PRODUCTS = (Tensor.__matmul__, Tensor.matmul, torch.matmul)
_TRANSPOSES = (Tensor.t, Tensor.T.__get__)  # type: ignore[attr-defined]
_CASTS = (Tensor.to, Tensor.float, Tensor.type, Tensor.type_as)


class ProxyTensor(Tensor):
    """It works at the level of `linear` and `embedding`, so a subclass of their modules keeps its own forward."""

    project: Callable[[Tensor], Tensor]
    look_up: Callable[[Tensor], Tensor]
    # For a stack of matrices.
    experts: Sequence[ProxyTensor] = ()
    # For the transpose of a matrix: that matrix.
    original: ProxyTensor | None = None
    # Called when the model reads the tensor's own values.
    on_read: Callable[[], None]

    @classmethod
    def over(cls, values: Tensor, on_read: Callable[[], None]) -> ProxyTensor:
        proxy = values.as_subclass(cls)
        proxy.on_read = on_read
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        second = args[1] if len(args) > 1 and isinstance(args[1], cls) else None
        if func in _PRODUCTS and second is not None and second.original is not None:
            return second.original.project(args[0])
        if func is functional.linear and second is not None and second.original is None:
            product = second.project(args[0])
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return product if bias is None else product + bias
        if func is functional.embedding and second is not None and kwargs.get("max_norm") is None:
            return second.look_up(args[0])
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and args[0].experts and _is_one_index(args[1]):
            return args[0].experts[int(args[1])]
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if func in _TRANSPOSES and args[0].original is None and not args[0].experts:
            transpose = cls.over(result, args[0].on_read)
            transpose.original = args[0]
            return transpose
        is_attribute = func.__name__ == "__get__" and not isinstance(result, Tensor)
        if not (is_attribute or func in _DESCRIPTIONS or (func in _CASTS and result is args[0])):
            for argument in (*args, *kwargs.values()):
                for value in argument if isinstance(argument, list | tuple) else (argument,):
                    if isinstance(value, cls):
                        value.on_read()
        return result


def _is_one_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)


def parameter_groups(model: nn.Module) -> list[tuple[list[str], torch.Size]]:
    """Each parameter's names, of which a tied one has several, and its shape."""
    groups: dict[int, tuple[list[str], torch.Size]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), ([], parameter.shape))[0].append(name)
    return list(groups.values())


def owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    parameters: dict[str, Any] = owner(model, name)._parameters
    parameters[name.rpartition(".")[2]] = tensor
