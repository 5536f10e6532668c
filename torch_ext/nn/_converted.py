"""What a layer that `accelerate` converted owes to the stock class that it had."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

_STOCK = [
    getattr(torch.nn, name)
    for name in dir(torch.nn)
    if name.startswith(("Conv", "AvgPool", "AdaptiveAvgPool", "BatchNorm", "SyncBatchNorm"))
]


def _own_methods(kind: type) -> tuple[object, object] | None:
    methods = getattr(kind, "forward", None), getattr(kind, "_conv_forward", None)
    home = inspect.getfile(kind)
    files = (getattr(getattr(one, "__code__", None), "co_filename", "") for one in methods if one)
    return methods if all(file == home for file in files) else None


_METHODS = {kind: _own_methods(kind) for kind in _STOCK}


def is_patched(kind: Any) -> bool:
    """Whether someone has changed what a stock class computes."""
    methods = _METHODS[kind]
    return (
        methods is None
        or kind.forward is not methods[0]
        or getattr(kind, "_conv_forward", None) is not methods[1]
    )


class Default:
    """An attribute of our layer that yields to a user's own of that name, child or parameter."""

    def __init__(self, value_of: Callable[[Any], object]) -> None:
        self._value_of = value_of

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Module | None, owner: type) -> Any:
        if layer is None:
            return self
        try:
            return Module.__getattr__(layer, self._name)
        except AttributeError:
            return self._value_of(layer)
