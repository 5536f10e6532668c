"""Running steps in the place of stock layers, with the same results down to their strides."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops import dispatch, layout
from torch_ext._ops.op import Step
from torch_ext._ops.run import run

_OWN_METHODS: dict[type, tuple[object, object]] = {}
_ORDERS: dict[Hashable, tuple[int, ...]] = {}


def is_patched(kind: Any) -> bool:
    """Whether the class's methods are not those in its file."""
    forward, helper = kind.forward, getattr(kind, "_conv_forward", None)
    known = _OWN_METHODS.get(kind)
    if known is not None:
        return forward is not known[0] or helper is not known[1]
    codes = (getattr(one, "__code__", None) for one in (forward, helper or forward))
    home = getattr(inspect.getmodule(kind), "__file__", None)
    if any(code is None or code.co_filename != home for code in codes):
        return True
    _OWN_METHODS[kind] = forward, helper
    return False


def step_for(record: type[Step], stock: type, layer: torch.nn.Module) -> Step | None:
    """None if the layer or its class has changed in a way that only stock code follows."""
    if is_patched(stock) or record.refusal(layer) is not None:
        return None
    step = record.from_layer(layer)
    step.is_stand_in = True
    return step


def call_for_stock(input: Tensor, step: Step | None) -> Tensor | None:
    """None if the stock layer had better run."""
    if step is None or not isinstance(input, Tensor):
        return None
    if dispatch.is_traced(input, *step.tensors()):
        return step.as_op(input) if step.has_usual_strides(input) else None
    return run_for_stock(input, (step,))


def run_for_stock(input: Tensor, steps: Sequence[Step]) -> Tensor:
    """A later `view` may rely on stock's strides, which vary with the device, dtype and layout.

    For an unusual input, stock is therefore run once and its order in memory is remembered.
    """
    for step in steps:
        if not step.has_usual_strides(input) and steps[-1].is_stand_in:
            break
    else:
        return run(input, steps)
    twins, facts = zip(*(step.probe() for step in steps), strict=True)
    key = *map(type, steps), facts, layout.pattern_of(input), dispatch.autocast_dtype(input)
    output = run(input, steps)
    if dispatch.in_func_transform():
        return output
    if key not in _ORDERS:
        with torch.no_grad():
            input = input.as_strided(input.shape, input.stride(), 0)  # cuDNN needs it aligned
            for twin in twins:
                input = twin.reference(twin.check(input))
        _ORDERS[key] = layout.order_of(input)
    return layout.in_order(output, _ORDERS[key])
