"""Gives our causal convolution to the layers of transformers that call functions of their own.

Each model's file defines `causal_conv1d_fn` and `causal_conv1d_update`, and passes them a layer's
weight. During the call of an accelerated layer each is replaced by a switch, which is stock for
other threads.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import causal, causal_states, dispatch, run

_IS_OURS = contextvars.ContextVar("is_ours", default=False)


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **_: object,
) -> Tensor | None:
    is_known = (
        activation in causal.ACTIVATION_NAMES
        and dilation == 1
        and (cu_seqlens is None or seq_idx is not None)
    )
    if not (is_known and dispatch.are_ordinary(hidden_states, weight, bias)):
        return None
    if seq_idx is not None:  # a cache's tokens may have been put first, and go with the first
        if (cached := hidden_states.size(2) - seq_idx.size(-1)) > 0:
            seq_idx = torch.cat([seq_idx[:, :1].expand(-1, cached), seq_idx], 1)
        seq_idx = seq_idx.expand(len(hidden_states), -1)
    return run.call(hidden_states, causal.Causal(weight, bias, seq_idx, None, activation))


def _decode(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: object,
) -> Tensor | None:
    """Stock's state is part of the autograd graph, and ours is not."""
    tensors = hidden_states, conv_state, weight, bias
    is_plain = dispatch.are_ordinary(*tensors) and not dispatch.needs_gradient(*tensors)
    if others or activation not in causal.ACTIVATION_NAMES or not is_plain:
        return None
    return causal_states.update(hidden_states, conv_state, weight, bias, activation)


# Each gives None for a call that it leaves to stock.
_OURS: dict[str, Callable[..., Tensor | None]] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _decode,
}


def _switch(
    name: str, stock: Callable[..., Tensor], /, *arguments: object, **keywords: object
) -> Tensor:
    is_ours = not torch.compiler.is_compiling() and _IS_OURS.get()
    output = _OURS[name](*arguments, **keywords) if is_ours else None
    return stock(*arguments, **keywords) if output is None else output


class _Switches:
    """They are in a file's globals only while they are needed, since pickle looks there."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names, self._lock, self._users = names, threading.Lock(), 0
        self._stock: dict[str, Any] = {}

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._stock = {name: self._names[name] for name in _OURS}
                self._names |= {
                    name: functools.partial(_switch, name, one) for name, one in self._stock.items()
                }
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._names |= self._stock


@functools.cache
def _switches_in(file: str) -> _Switches | None:
    """None unless it has both functions as we know them."""
    if not file.startswith("transformers."):
        return None
    names: dict[str, Any] = getattr(sys.modules.get(file), "__dict__", {})
    for name, ours in _OURS.items():
        theirs = getattr(names.get(name), "forward", names.get(name))  # `kernels` makes it a module
        if not callable(theirs) or _first_names(theirs) != _first_names(ours):
            return None
    return _Switches(names)


def _switches_of(module: Module) -> _Switches | None:
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _switches_in(owner.__module__)


def _first_names(function: Callable[..., object]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"][:4]


def filters_of(module: Module) -> Iterator[Module]:
    """The children whose weights it passes to those functions."""
    if _switches_of(module) is not None:
        convolutions = (one for one in module.children() if isinstance(one, torch.nn.Conv1d))
        yield from (one for one in convolutions if one.groups == one.in_channels)


def is_mixer(module: Module) -> bool:
    return next(filters_of(module), None) is not None


def serve(module: Module, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
    """Calls a mixer, with the switches set to ours."""
    token = _IS_OURS.set(True)
    try:
        with _switches_of(module) or contextlib.nullcontext():  # its class may have changed
            return Module._call_impl(module, *arguments, **keywords)
    finally:
        _IS_OURS.reset(token)
