"""Depthwise convolution's kernel ops, with their fakes and their counts of operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from torch_ext._ops import dispatch
from torch_ext._ops.batch_norm_kernels import fake_moments
from torch_ext._ops.layout import empty_in_format_of, empty_with_strides_of, is_channels_last

# For one to three axes: each stride, then the padding before and after each, then each dilation.
Window = tuple[int, ...]


class Hosting(NamedTuple):
    norms: bool = False  # in training: applying the one before, and measuring for the one after
    running: bool = False  # applying the one before in evaluation
    folds: bool = False  # the one after, in inference

    def pays(self, has_help: bool) -> bool:
        """Tensor cores, which take no running statistics, gain only where the step before them
        measures the first norm and finishes its gradient."""
        return self.running or (self.norms and has_help)


def finishes_norms(input: Tensor) -> bool:
    """Whether a backward that hosts norms can also finish the gradient of the one after."""
    return input.is_cuda and input.itemsize == 2


def hosting(input: Tensor, weight: Tensor, window: Window) -> Hosting:
    """What the kernel for a batch of images can do for the norms beside it."""
    batch, channels, height, width = shape = input.shape
    filters = weight.shape
    if len(filters) != 4 or filters[0] != channels:
        return Hosting()
    if not input.is_cuda:
        return Hosting(True, True, True)
    is_last = is_channels_last(input)
    # A compiled graph keeps the answer for other sizes, which holds for all but huge ones.
    is_huge = batch * (height + width) >= 2**28 or channels * height * width >= 2**28
    if is_huge or not (is_last or input.is_contiguous()):
        return Hosting()
    if type(input) is not Tensor:
        shape = torch.Size(
            [
                dispatch.size_hint(batch),
                int(channels),
                dispatch.size_hint(height),
                dispatch.size_hint(width),
            ]
        )
        window = tuple(map(int, window))
    return _ask_planner(shape, is_last, input.itemsize, (int(filters[2]), int(filters[3])), window)


@functools.lru_cache(maxsize=1024)
def _ask_planner(*problem: object) -> Hosting:
    with torch.utils._python_dispatch._disable_current_modes():
        return Hosting(*torch.ops.torch_ext._depthwise_hosts(*problem))


def _fake_forward(
    input: Tensor, weight: Tensor, bias: object, window: Window, *_: object
) -> Tensor:
    axes = len(window) // 4

    def message(expected: str) -> Callable[[], str]:
        return lambda: (
            f"torch_ext.depthwise_conv{axes}d: expected {expected}, got input {list(input.shape)} "
            f"and weight {list(weight.shape)}"
        )

    torch._check(
        input.dim() == weight.dim() == 2 + axes,
        message(f"input of {1 + axes} or {2 + axes} dimensions and weight of {2 + axes}"),
    )
    sizes = [input.size(0), weight.size(0)]
    for d in range(axes):
        padded = input.size(2 + d) + window[axes + 2 * d] + window[axes + 2 * d + 1]
        spare = padded - window[3 * axes + d] * (weight.size(2 + d) - 1) - 1
        torch._check(
            window[d] > 0 and spare >= 0,
            message("a positive stride and a filter that fits the padded input"),
        )
        sizes.append(spare // window[d] + 1)
    return empty_in_format_of(input, sizes)


def _fake_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    needs_input: bool,
    needs_weight: bool,
    needs_bias: bool = True,
    *_: object,
) -> tuple[Tensor | None, ...]:
    return (
        empty_in_format_of(input, input.shape) if needs_input else None,
        empty_with_strides_of(weight) if needs_weight else None,
        empty_with_strides_of(bias) if needs_bias and bias is not None else None,
    )


def _fake_backward_3d(*arguments: Any) -> tuple[Tensor | None, ...]:
    of_input, *others = _fake_backward(*arguments)
    return of_input, *(one if one is None else one.new_empty(one.shape) for one in others)


def _fake_normed_forward(input: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, measures = others
    return _fake_forward(input, *others), fake_moments(input, int(measures))


def _fake_normed_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    statistics: Tensor | None,
    *others: Any,
) -> tuple[Tensor | None, ...]:
    needs_weight, needs_bias = others[4:6]
    of_input, *of_filter = _fake_backward(
        gradient, input, weight, bias, window, True, needs_weight, needs_bias
    )
    return of_input, fake_moments(input, int(statistics is not None)), *of_filter


Shape = Sequence[int]


def forward_flops(input: Shape, weight: Shape, output: Shape) -> int:
    return int(flop_counter.conv_flop_count(list(input), list(weight), list(output)))


def _count_forward(input: Shape, weight: Shape, *others: Any, out_shape: Any, **_: object) -> int:
    """The output is the only result, the first of two, or else the last tensor argument."""
    shapes = [*others, *(out_shape if type(out_shape) is tuple else [out_shape])[:1]]
    return forward_flops(input, weight, [one for one in shapes if isinstance(one, torch.Size)][-1])


def _count_backward(
    gradient: Shape, input: Shape, weight: Shape, *_: object, out_shape: Any
) -> int:
    of_input, *_, of_weight, _ = out_shape
    mask = [of_input is not None, of_weight is not None]
    formula = flop_counter.flop_registry[
        torch.ops.aten.convolution_backward
    ]  # so that it is stock's
    unused = [None] * 4
    return int(
        formula(
            gradient, input, weight, *unused, False, None, input[1], mask, out_val=(input, weight)
        )
    )


_OP, _OPS = "depthwise_conv2d", torch.ops.torch_ext
forward = dispatch.kernel_op(_OP, "_depthwise_forward", _fake_forward)
forward_out = dispatch.kernel_op(_OP, "_depthwise_forward_out", lambda *_: None)
backward = dispatch.kernel_op(_OP, "_depthwise_backward", _fake_backward)
backward_out = dispatch.kernel_op(_OP, "_depthwise_backward_out", lambda *_: None)
normed_forward = dispatch.kernel_op(_OP, "_depthwise_normed_forward", _fake_normed_forward)
normed_backward = dispatch.kernel_op(_OP, "_depthwise_normed_backward", _fake_normed_backward)
normed_infer = dispatch.kernel_op(_OP, "_depthwise_normed_infer", _fake_forward)
forward_3d = dispatch.kernel_op("depthwise_conv3d", "_depthwise3d_forward", _fake_forward)
backward_3d = dispatch.kernel_op("depthwise_conv3d", "_depthwise3d_backward", _fake_backward_3d)
flop_counter.register_flop_formula(
    [
        _OPS._depthwise3d_forward,
        _OPS._depthwise_forward,
        _OPS._depthwise_forward_out,
        _OPS._depthwise_normed_forward,
        _OPS._depthwise_normed_infer,
    ]
)(_count_forward)
flop_counter.register_flop_formula(
    [_OPS._depthwise_backward, _OPS._depthwise_normed_backward, _OPS._depthwise3d_backward]
)(_count_backward)


def transposed_3d(gradient: Tensor, weight: Tensor, window: Window, sizes: Shape) -> Tensor:
    """The gradient of an input of these `sizes`."""
    like = empty_in_format_of(gradient, sizes)
    found: Tensor = backward_3d(gradient, like, weight, None, window, True, False, False)[0]
    return found
