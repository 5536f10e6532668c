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
_LARGE_IMAGES = 2**21  # elements, from which a layer takes the GPU longer than the host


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
        self.has_entered = (
            is_carried(input, place)
            and is_last_image(input)
            and self.computes_in(input) is input.dtype
        )
        return input if self.has_entered else None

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
        rounded = self.weight.to(dtype=input.dtype)
        flow.tensor = products.stock(input, rounded, None, self._window)
        return input, self.weight, rounded

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, rounded), gradient, window = kept, flow.tensor, self._window
        addend, flow.addend = flow.addend, None
        is_large = max(input.numel(), gradient.numel()) >= _LARGE_IMAGES
        is_wanted = is_large or addend is not None
        if is_wanted and products.is_over_pixels(rounded, window) and _are_last(input, gradient):
            # cuBLAS costs the host more than cuDNN, but can add and widen as it writes.
            rows, grad_weight = _rows_of(gradient), None
            if needs[1]:
                grad_weight = products.weight_gradient(rows, _rows_of(input), weight.dtype)
                grad_weight = grad_weight.as_strided(rounded.shape, rounded.stride())
            if addend is not None and flow.owns_addend and _are_last(addend):
                _rows_of(addend).addmm_(rows, rounded.flatten(1))
                flow.tensor, addend = addend, None
            elif needs[0]:
                flow.tensor = torch.empty_like(input)
                torch.mm(rows, rounded.flatten(1), out=_rows_of(flow.tensor))
        else:
            flow.tensor, grad_weight = products.convolution_backward(
                gradient, input, rounded, window, *needs
            )
        if addend is not None:
            flow.tensor += addend
        return (grad_weight,)


def is_last_image(input: Tensor) -> bool:
    return input.dim() == 4 and input.numel() > 0 and layout.is_only_last(input)


def is_carried(input: Tensor, place: Place) -> bool:
    """Whether a stock convolution there stays in its run. A compiler has no host time to save."""
    is_inside = place.before is not None or place.residual is input
    return place.residual is not None and is_inside and type(input) is Tensor


def _are_last(*images: Tensor) -> bool:
    return all(map(layout.is_only_last, images))


def _rows_of(image: Tensor) -> Tensor:
    """A row for each pixel of a channels-last image."""
    channels = image.size(1)
    return image.as_strided((image.numel() // channels, channels), (channels, 1))
