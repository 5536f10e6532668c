"""Depthwise convolution's kernel ops, and their derivatives."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext._ops.activation import CLAMPS, activation_backward, stock_activation
from torch_ext._ops.layout import empty_in_format_of, empty_with_strides_of

# For one axis or two: each stride, then the padding before and after each, then each dilation.
Window = tuple[int, ...]


def stock(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, code: int, slope: float
) -> Tensor:
    axes = len(window) // 4
    before, after = window[axes : 3 * axes : 2], window[axes + 1 : 3 * axes : 2]
    if before != after:
        input = F.pad(input, [pad for d in reversed(range(axes)) for pad in (before[d], after[d])])
        before = (0,) * axes
    convolve = F.conv1d if axes == 1 else F.conv2d
    output = convolve(input, weight, bias, window[:axes], before, window[-axes:], input.size(1))
    return stock_activation(output, code, slope)


def differentiable_backward(
    function: Callable[..., Tensor], ctx: Any, gradient: Tensor, tensors: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Backward through `function` of stock operators, for higher derivatives."""
    # Views cut the graph: an input computed from the weight must not add to its gradient here.
    views: list[Any] = [t if t is None else t.view_as(t).to(gradient.dtype) for t in tensors]
    with torch.autocast(gradient.device.type, enabled=False):
        output = function(*views, *ctx.options)
    wanted = list(itertools.compress(views, ctx.needs_input_grad))
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], output if inputs[4] in CLAMPS else None)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        (gradient,) = grad_outputs
        input, weight, bias, output = ctx.saved_tensors
        window, code, slope = ctx.options
        if torch.is_grad_enabled():
            return differentiable_backward(stock, ctx, gradient, (input, weight, bias))
        if output is not None:
            gradient, code = activation_backward(gradient, output, code, slope), 0
        needed = ctx.needs_input_grad[:3]
        return (
            *backward(gradient, input, weight, bias, window, *needed, code, slope),
            None,
            None,
            None,
        )


class TransformableDepthwise(_Depthwise):
    """The form that torch.func needs. It is not the only one because it is slower to apply."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return forward(*inputs)


def fake_forward(input: Tensor, weight: Tensor, bias: Any, window: Window, *_: Any) -> Tensor:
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


def fake_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    needs_input: bool,
    needs_weight: bool,
    needs_bias: bool = True,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    return (
        empty_in_format_of(input, input.shape) if needs_input else None,
        empty_with_strides_of(weight) if needs_weight else None,
        empty_with_strides_of(bias) if needs_bias and bias is not None else None,
    )


_NAME = "depthwise_conv2d"
apply = dispatch.direct_apply(_Depthwise)
forward = dispatch.kernel_op(_NAME, "_depthwise_forward", fake_forward)
forward_out = dispatch.kernel_op(_NAME, "_depthwise_forward_out", lambda *_: None)
backward = dispatch.kernel_op(_NAME, "_depthwise_backward", fake_backward)
backward_out = dispatch.kernel_op(_NAME, "_depthwise_backward_out", lambda *_: None)
