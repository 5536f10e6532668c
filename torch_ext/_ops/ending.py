"""The residual sum and the activation that end a step, and what backward keeps of them."""

from typing import NamedTuple

from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext._ops.activation import (
    ACTIVATIONS,
    PIECEWISE_LINEAR,
    activation_backward,
    activation_forward,
    stock_activation,
)


class Remains(NamedTuple):
    """What is kept for backward."""

    residual: Tensor | None = None  # for a smooth activation's second derivative
    value: Tensor | None = None  # that gives the activation's slope


class Ending(NamedTuple):
    code: int
    negative_slope: float
    has_residual: bool
    is_kept: bool  # there is an activation, and backward must apply its slope before the kernel

    @property
    def kernels_code(self) -> int:
        """A ReLU's slope can be read off the result. Any other needs what comes before it."""
        return 0 if self.is_kept and ACTIVATIONS[self.code] != "relu" else self.code

    def finish(self, output: Tensor) -> Tensor:
        if self.kernels_code == self.code:
            return output
        activated: Tensor = activation_forward(output, self.code, self.negative_slope)
        return activated

    def keep(self, residual: Tensor | None, output: Tensor) -> Remains:
        if not self.is_kept:
            return Remains()
        return Remains(None if self.code in PIECEWISE_LINEAR else residual, output)

    def backward(self, gradient: Tensor, value: Tensor | None) -> Tensor:
        if value is not None:
            gradient = activation_backward(gradient, value, self.code, self.negative_slope)
        return gradient

    def restore(self, residual: Tensor | None, gradient: Tensor) -> Tensor | None:
        return dispatch.zeros_for(gradient) if self.has_residual and residual is None else residual

    def replay(self, output: Tensor, kept: Remains) -> Tensor:
        """Without the residual, the activation's input takes its value from what was kept."""
        if self.has_residual and kept.residual is None and kept.value is not None:
            output = output - output.detach() + kept.value.detach()
        return stock_activation(output, self.code, self.negative_slope)
