"""Which record stands in for a stock layer, and if none does, why."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import stand_in
from torch_ext._ops.op import RECORDS, Step
from torch_ext.nn._converted import STOCK_CLASSES, Layer

StepMaker = Callable[[Module], Step | None]

ATTACHMENT = "_call_impl"  # the instance attribute that accelerates a module
REPLAYED = "_is_replayed"  # and one that `cuda_graphs` gives dense convolutions, for their plans
_BEHAVIOUR = (
    "forward",
    "_conv_forward",
    "_output_padding",
    "_check_input_dim",
    "_apply_instance_norm",
    "_handle_no_batch_input",
    "__getattr__",
    "__getattribute__",
)


def record_for(kind: type[Module]) -> type[Step] | None:
    return next((record for record in RECORDS.values() if record.stands_for(kind)), None)


def _stock_base(kind: type[Module]) -> type[Module]:
    """The nearest class that a record stands for, or else the class itself."""
    return next(filter(record_for, kind.__mro__), kind)


def _only_configures(kind: type[Module], stock: type[Module]) -> bool:
    """Whether a subclass leaves its base's `forward` alone, and all that it reads."""
    added = (vars(base) for base in kind.__mro__ if base not in stock.__mro__)
    return not any(
        name in _BEHAVIOUR or (not name.startswith("__") and inspect.isdatadescriptor(value))
        for members in added
        for name, value in members.items()
    )


def why_left(layer: Module) -> str | None:
    """None if `accelerate` gives the layer our kernels."""
    kind = type(layer)
    record = record_for(stock := _stock_base(kind))
    if record is None:
        return "we have no kernel for it"
    if refusal := record.refusal(layer):
        return refusal
    if torch.nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    if STOCK_CLASSES.get(kind) is not stock and not _only_configures(kind, stock):
        return f"it is a subclass of {stock.__name__} with code of its own"
    return (
        "its forward was replaced"
        if "forward" in vars(layer) or stand_in.is_patched(stock)
        else None
    )


def _step_maker(kind: type[Module]) -> StepMaker | None:
    if issubclass(kind, Layer):
        return kind._step if kind in STOCK_CLASSES else None  # type: ignore[return-value]
    record = record_for(stock := _stock_base(kind))
    if record is None or not _only_configures(kind, stock):
        return None
    return functools.partial(
        stand_in.step_for if kind is stock else _step_for_subclass, record, stock
    )


def _step_for_subclass(record: type[Step], stock: type[Module], layer: Module) -> Step | None:
    is_same = _only_configures(type(layer), stock)
    return stand_in.step_for(record, stock, layer) if is_same else None


# From a class to what makes its layers' steps. That gives None for a layer that has changed beyond
# what we follow.
step_maker: Callable[..., StepMaker | None] = functools.lru_cache(256)(_step_maker)


def own_forward(layer: Module, input: Tensor) -> Tensor:
    """What stands in for the `forward` of a layer that keeps its class."""
    make = step_maker(type(layer))
    step = make(layer) if make else None
    output = stand_in.call_for_stock(input, step)
    if step is None or output is None:
        return type(layer).forward(layer, input)  # type: ignore[no-any-return]
    for name in step.children_after(layer):
        output = getattr(layer, name)(output)
    return output


def layer_forward(layer: Module, input: Tensor) -> Tensor:
    """The same as source to be read, so that the layer can fuse with its children."""
    return own_forward(layer, input)
