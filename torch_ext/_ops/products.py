"""Stock's product in a linear layer or a dense convolution, each way, without autograd."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import layout

_convolution_backward = torch.ops.aten.convolution_backward.default.op


class Window(NamedTuple):
    """The same for both axes. A linear layer has the default one."""

    stride: int = 1
    padding: int = 0
    groups: int = 1


class Gradients(NamedTuple):
    input: Tensor
    weight: Tensor | None


def keeps_channels_last(input: Tensor, dtype: torch.dtype) -> bool:
    """Whether stock's convolution is sure to."""
    return not input.is_cuda or (dtype is not torch.float64 and torch._C._get_cudnn_enabled())


def stock(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    if weight.dim() == 2:
        return F.linear(input, weight, bias)
    return F.conv2d(input, weight, bias, window.stride, window.padding, 1, window.groups)


def is_over_pixels(weight: Tensor, window: Window) -> bool:
    """Whether a convolution is a linear layer on each pixel. In fp32 they differ, as to TF32."""
    is_matrix = weight.shape[2:] == (1, 1) and weight.stride()[:2] == (weight.size(1), 1)
    return is_matrix and window == (1, 0, 1) and weight.itemsize == 2


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """Of rows, or of a channels-last image."""
    if is_over_pixels(weight, window):
        return layout.as_image(F.linear(layout.as_rows(input), weight.flatten(1), bias))
    return stock(input, weight, bias, window)


def backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    window: Window,
    needs_input: bool,
    needs_weight: bool,
    stored_as: torch.dtype,
) -> Gradients:
    """`stored_as` is the dtype of the weight before autocast."""
    needs = needs_input, needs_weight
    if weight.dim() == 2:
        return _linear_backward(gradient, input, weight, *needs, stored_as)
    if not is_over_pixels(weight, window):
        return convolution_backward(gradient, input, weight, window, *needs)
    rows = layout.as_rows(gradient), layout.as_rows(input), weight.flatten(1)
    grad_input, grad_weight = _linear_backward(*rows, *needs, stored_as)
    return Gradients(
        layout.as_image(grad_input) if needs_input else grad_input,
        None if grad_weight is None else grad_weight.as_strided(weight.shape, weight.stride()),
    )


def convolution_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, window: Window, *needs: bool
) -> Gradients:
    sizes = (window.stride,) * 2, (window.padding,) * 2, (1, 1), False, (0, 0), window.groups
    found = _convolution_backward(gradient, input, weight, None, *sizes, (*needs, False))
    return Gradients(*found[:2])


def _linear_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needs_input: bool,
    needs_weight: bool,
    stored_as: torch.dtype,
) -> Gradients:
    rows, grad_input, grad_weight = gradient.flatten(0, -2), gradient, None
    if needs_input:  # the cast undoes an autocast that is on only for backward
        grad_input = torch.mm(rows, weight).view_as(input).to(dtype=weight.dtype)
    if needs_weight:
        grad_weight = weight_gradient(rows, input.flatten(0, -2), stored_as)
    return Gradients(grad_input, grad_weight)


def weight_gradient(gradient: Tensor, input: Tensor, stored_as: torch.dtype) -> Tensor:
    """Of matrices. cuBLAS can write fp32 at once, where a compiler fuses that cast with others."""
    if stored_as is not input.dtype and type(input) is Tensor and input.is_cuda:
        return torch.mm(gradient.t(), input, out_dtype=stored_as)
    return torch.mm(gradient.t(), input)
