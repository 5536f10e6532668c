"""The activations that operators can fuse."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops.dispatch import kernel_op
from torch_ext._ops.layout import empty_with_strides_of

# An activation's code is its index, as in csrc/common/activation_kind.h.
ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu")

# Likewise for csrc/elementwise/problem.h.
ARITHMETIC: tuple[str, ...] = "copy", "add", "multiply", "gradient", "clip", "clip_gradient"
ARITHMETIC += "subtract", "divide", "least", "greatest"
ARITHMETIC += "equal", "unequal", "greater", "at_least", "less", "at_most", "both", "either"

# Those whose derivative can be read off their output as well as their input.
CLAMPS = (ACTIVATIONS.index("relu"), ACTIVATIONS.index("relu6"))

# Those whose derivative is one bit of information.
PIECEWISE_LINEAR = (*CLAMPS, ACTIVATIONS.index("leaky_relu"))


def activation_code(op: str, name: str | None, argument: str = "activation") -> int:
    if name not in ACTIVATIONS:
        raise ValueError(
            f"torch_ext.{op}: expected {argument} to be one of {ACTIVATIONS}, got {name!r}"
        )
    return ACTIVATIONS.index(name)


def stock_activation(input: Tensor, code: int, negative_slope: float) -> Tensor:
    name = ACTIVATIONS[code]
    if name is None:
        return input
    if name == "leaky_relu":
        return F.leaky_relu(input, negative_slope)
    function: Callable[[Tensor], Tensor] = getattr(F, name)
    return function(input)


def describe_activation(name: str | None, negative_slope: float) -> str:
    """The end of a module's `extra_repr`."""
    slope = f", negative_slope={negative_slope}" if name == "leaky_relu" else ""
    return "" if name is None else f", activation={name!r}{slope}"


activation_forward = kernel_op(
    "activation", "_activation_forward", lambda input, *_: empty_with_strides_of(input)
)
activation_backward = kernel_op(
    "activation",
    "_activation_backward",
    lambda grad_output, input, *_: empty_with_strides_of(input),
)
