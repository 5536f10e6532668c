"""Convolutions into new tensors, for those that no kernel of ours writes in place.

Each takes the window, two operands, a bias that only the first uses, and the result's shape.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import depthwise_kernels as kernels
from torch_ext._ops.depthwise_kernels import Window
from torch_ext._ops.layout import empty_in_format_of


class _Stock:
    """Stock pads both sides alike, so the rest is added to the image."""

    def __init__(self, window: Window, image: Sequence[int], weight: Sequence[int]) -> None:
        axes = len(window) // 4
        before, after = window[axes : 3 * axes : 2], window[axes + 1 : 3 * axes : 2]
        even = [*map(min, before, after)]
        self.sides = [pads[d] - even[d] for d in reversed(range(axes)) for pads in (before, after)]
        self.options = window[:axes], even, window[-axes:], False, [0] * axes, image[1] // weight[1]

    def padded(self, image: Tensor) -> Tensor:
        return F.pad(image, self.sides) if any(self.sides) else image

    def backward(self, loss: Tensor, image: Tensor, weight: Tensor, which: int) -> Tensor:
        wanted = [place == which for place in range(3)]
        found: Tensor = torch.ops.aten.convolution_backward(
            loss, self.padded(image), weight, None, *self.options, wanted
        )[which]
        return found


def convolve(
    window: Window, image: Tensor, weight: Tensor, bias: Tensor | None, _: object
) -> Tensor:
    if weight.size(1) == 1:
        return kernels.forward_3d(image, weight, bias, window)  # type: ignore[no-any-return]
    stock = _Stock(window, image.shape, weight.shape)
    return torch.convolution(stock.padded(image), weight, bias, *stock.options)


def input_gradient(
    window: Window, loss: Tensor, weight: Tensor, _: None, shape: Sequence[int]
) -> Tensor:
    if weight.size(1) == 1:
        return kernels.transposed_3d(loss, weight, window, shape)
    stock = _Stock(window, shape, weight.shape)
    gradient = stock.backward(loss, empty_in_format_of(loss, shape), weight, 0)
    return F.pad(gradient, [-side for side in stock.sides]) if any(stock.sides) else gradient


def weight_gradient(
    window: Window, loss: Tensor, image: Tensor, _: None, shape: Sequence[int]
) -> Tensor:
    weight = empty_in_format_of(image, shape)
    if shape[1] == 1:
        return kernels.backward_3d(loss, image, weight, None, window, False, True, False)[1]  # type: ignore[no-any-return]
    return _Stock(window, image.shape, shape).backward(loss, image, weight, 1)
