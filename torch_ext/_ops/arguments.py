"""Reading the sizes that functions take as one number or one for each axis."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Proxy

Size = int | Sequence[int]


def integers(op: str, name: str, value: Any, axes: int) -> tuple[int, ...]:
    """One for each axis. Symbolic sizes stay symbolic."""
    if type(value) is int:
        return (value,) * axes
    if isinstance(value, Proxy):  # which may stand for one size or for all
        return value  # type: ignore[return-value]
    values = value if isinstance(value, (tuple, list)) else (value,)
    try:
        if len(values) in (1, axes):
            return tuple(map(_integer, values)) * (axes // len(values))
    except TypeError:
        pass
    expected = ("one integer", "one or two integers", "one or three integers")[axes - 1]
    raise TypeError(f"torch_ext.{op}: expected {name} to be {expected}, got {value!r}")


def shape_of(op: str, name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, Proxy):
        return value  # type: ignore[return-value]
    try:
        return tuple(map(_integer, value if isinstance(value, (tuple, list)) else (value,)))
    except TypeError:
        raise TypeError(f"torch_ext.{op}: expected {name} to be integers, got {value!r}") from None


def expect_number(op: str, name: str, value: object) -> None:
    if type(value) is not float and not hasattr(value, "__float__"):
        raise TypeError(f"torch_ext.{op}: expected {name} to be a number, got {value!r}")


def _integer(value: Any) -> Any:
    return value if isinstance(value, (int, torch.SymInt, Proxy)) else operator.index(value)


def axes_of(op: str) -> int:
    """Of a name such as conv2d."""
    return int(op[-2])
