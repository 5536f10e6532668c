"""A convolution that cuDNN multiplies, carried inside a run so that a residual block stays whole.

The block is then one autograd node, and its first convolution adds the residual's gradient.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import dispatch, layout, products
from torch_ext._ops.op import Flow, Kept, Place, Step, Tensors
from torch_ext._ops.pointwise_kernels import output_sizes

HALVES = torch.float16, torch.bfloat16


@dataclasses.dataclass(eq=False)
class Dense(Step):
    """A pattern fills in the fields of a blank step."""

    weight: Any = None
    stride: int = 1
    padding: int = 0
    groups: int = 1

    name = "conv2d"
    differentiable = ("weight",)
    is_optional = is_stock = adds_gradient = True
    why_left = "it is not depthwise"

    has_entered = False

    @property
    def _window(self) -> products.Window:
        return products.Window(self.stride, self.padding, self.groups)

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        is_inside = place.before is not None or place.residual is input
        self.has_entered = (
            place.residual is not None
            and is_inside
            and type(input) is Tensor  # a compiler has no host time to save
            and self._keeps_format(input)
            and self.computes_in(input) is input.dtype
        )
        return input if self.has_entered else None

    def _keeps_format(self, input: Tensor) -> bool:
        if input.dim() != 4 or input.numel() == 0:
            return False
        return layout.is_only_last(input) or (input.is_contiguous() and self.weight.stride(3) == 1)

    def takes(self, input: Tensor) -> bool:
        return self.has_entered

    def computes_in(self, input: Tensor) -> torch.dtype | None:
        """None unless that has 16 bits, on a device that the kernels cover."""
        weight, lower = self.weight, dispatch.autocast_dtype(input)
        dtype = lower or input.dtype
        fits = weight.dtype is dtype or (lower is not None and weight.dtype is torch.float32)
        is_ours = fits and dtype in HALVES and input.device == weight.device and covers(input)
        return dtype if is_ours else None

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        return output_sizes(sizes, self.weight.shape, self.stride, self.padding)

    def reference(self, input: Tensor) -> Tensor:
        return products.stock(input, self.weight, None, self._window)

    def tensors(self) -> Tensors:
        return (self.weight,)

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input = flow.tensor
        rounded = self.weight.to(input.dtype)
        flow.tensor = products.stock(input, rounded, None, self._window)
        return input, self.weight, rounded

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, _, weight), gradient = kept, flow.tensor
        addend, flow.addend = flow.addend, None
        accumulates = flow.owns_addend and self._is_a_matrix_product(weight, gradient, addend)
        flow.tensor, grad_weight = products.convolution_backward(
            gradient, input, weight, self._window, needs[0] and not accumulates, needs[1]
        )
        if addend is not None and accumulates:
            _rows_of(addend).addmm_(_rows_of(gradient), weight.flatten(1))
            flow.tensor = addend
        elif addend is not None:
            flow.tensor += addend
        return (grad_weight,)

    def _is_a_matrix_product(self, weight: Tensor, *images: Tensor | None) -> bool:
        return (
            self._window == products.Window()
            and weight.shape[2:] == (1, 1)
            and all(one is not None and layout.is_only_last(one) for one in images)
        )


def _rows_of(image: Tensor) -> Tensor:
    """A row for each pixel of a channels-last image."""
    channels = image.size(1)
    return image.as_strided((image.numel() // channels, channels), (channels, 1))
