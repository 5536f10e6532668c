"""Depthwise convolution."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import covers
from torch_ext.ops import dispatch
from torch_ext.ops.activation import CLAMPS, activation_backward, activation_code, stock_activation
from torch_ext.ops.arguments import integers
from torch_ext.ops.layout import empty_in_format_of, empty_with_strides_of

_OP = "depthwise_conv2d"

Pair = int | Sequence[int]
# Stride (h, w), padding (top, bottom, left, right) and dilation (h, w).
Window = tuple[int, ...]


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv2d(input, weight, bias, stride, padding, dilation, groups=C))`.

    Args:
        input: (N, C, H, W) or (C, H, W), with any strides. The result keeps its memory format.
        weight: (C * multiplier, 1, kH, kW).
        bias: (C * multiplier,).
        stride: one number, or one each for height and width.
        padding: as `stride`, or "same" or "valid".
        dilation: as `stride`.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
        out: receives the result, whatever its strides. Such a call is not differentiable.
    """
    if not dispatch.is_traced(input, weight):
        return _convolve(
            input, weight, bias, stride, padding, dilation, activation, negative_slope, out
        )
    padding = padding if isinstance(padding, str) else _pair("padding", padding)
    arguments = input, weight, bias, _pair("stride", stride), padding, _pair("dilation", dilation)
    if out is not None:
        torch.ops.torch_ext._depthwise_conv2d_into(
            out, *arguments, activation=activation, negative_slope=negative_slope
        )
        return out
    result: Tensor = torch.ops.torch_ext.depthwise_conv2d(
        *arguments, activation=activation, negative_slope=negative_slope
    )
    return result


def try_shortcut(layer: Any, input: Tensor) -> Tensor | None:
    """Runs a layer's everyday call, which has nothing to parse, cast or trace; None for any other.

    Each Python step on the way to a small kernel costs several times what it costs in a loop.
    """
    weight, bias = layer.weight, layer.bias
    if dispatch.is_traced(input, weight) or type(input) is not Tensor:
        return None
    match layer.padding_mode, layer.stride, layer.padding, layer.dilation:
        case "zeros", (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w):
            window = stride_h, stride_w, pad_h, pad_h, pad_w, pad_w, dilation_h, dilation_w
        case _:
            return None
    dtype, lower, shape = input.dtype, dispatch.autocast_dtype(input), input.shape
    kept_as = dtype if lower is None else torch.float32 if lower is dtype else None
    if (
        weight.dtype is not kept_as
        or (bias is not None and bias.dtype is not kept_as)
        or len(shape) != 4
        or shape[1] != layer.in_channels
        or dispatch.in_func_transform()
        or not covers(input)
    ):
        return None
    code = 0 if layer.activation is None else activation_code(_OP, layer.activation)
    apply = _apply if torch.is_grad_enabled() else _forward
    return apply(input, weight, bias, window, code, layer.negative_slope)


def plan(
    input: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    *,
    backward: bool = False,
    limits: Sequence[int] = (),
) -> dict[str, Any]:
    """The kernel, tile and workspace of a call, on the input's device or on a GPU with `limits`:
    its multiprocessors, shared bytes a block and compute capability."""
    window = _window(weight, stride, padding, dilation)
    described = torch.ops.torch_ext._depthwise_plan(input, weight, window, backward, limits)
    return dict(json.loads(described))


def _pair(name: str, value: Any) -> tuple[int, ...]:
    return integers(_OP, name, value, 2)


def _window(weight: Tensor, stride: Pair, padding: Pair | str, dilation: Pair) -> Window:
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if not isinstance(padding, str):
        height, width = _pair("padding", padding)
        return (*stride, height, height, width, width, *dilation)
    if padding not in ("same", "valid"):
        raise ValueError(
            f"torch_ext.{_OP}: expected padding to be numbers, 'same' or 'valid', got {padding!r}"
        )
    if padding == "valid" or weight.dim() != 4:
        return (*stride, 0, 0, 0, 0, *dilation)
    if stride != (1, 1):
        raise RuntimeError(f"torch_ext.{_OP}: expected stride 1 with padding='same', got {stride}")
    height, width = (d * (int(k) - 1) for d, k in zip(dilation, weight.shape[2:], strict=True))
    return (*stride, height // 2, height - height // 2, width // 2, width - width // 2, *dilation)


def _cast_parameter(name: str, value: Tensor, input: Tensor, autocasts: bool) -> Tensor:
    """For a parameter whose dtype is not the input's."""
    if autocasts and value.dtype is torch.float32:
        return value  # the kernels round it as they load it
    if autocasts and value.dtype in (torch.float16, torch.bfloat16):
        return value.to(input.dtype)
    expected, got = (str(t.dtype).removeprefix("torch.") for t in (input, value))
    raise RuntimeError(f"torch_ext.{_OP}: expected {name} to be {expected} like input, got {got}")


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        dispatch.expect_tensors(_OP, input=input, weight=weight)
    if input.dim() == 3:
        options = stride, padding, dilation, activation, negative_slope
        batch = _convolve(input[None], weight, bias, *options, None if out is None else out[None])
        return batch.squeeze(0) if out is None else out

    window = _window(weight, stride, padding, dilation)
    code = activation_code(_OP, activation)
    if out is not None:
        dispatch.expect_no_gradient_with_out(_OP, input, weight, bias, out)
    if not covers(input):
        stock = _stock(input, weight, bias, window, code, negative_slope)
        return stock if out is None else dispatch.copy_to_out(_OP, stock, out)

    dtype, lower = input.dtype, dispatch.autocast_dtype(input)
    if lower is not None and dtype is not lower and dtype in dispatch.AUTOCAST_SOURCES:
        input, dtype = input.to(lower), lower
    if weight.dtype is not dtype:
        weight = _cast_parameter("weight", weight, input, dtype is lower)
    if bias is not None and bias.dtype is not dtype:
        bias = _cast_parameter("bias", bias, input, dtype is lower)

    arguments = input, weight, bias, window, code, negative_slope
    if out is not None:
        _forward_out(*arguments, out)
        torch.autograd.graph.increment_version(out)
        return out
    apply = _apply if dispatch.needs_gradient(input, weight, bias) else _forward
    result: Tensor = (_TransformableDepthwise.apply if dispatch.in_func_transform() else apply)(
        *arguments
    )
    return result


def _stock(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, code: int, slope: float
) -> Tensor:
    top, bottom, left, right = window[2:6]
    if (top, left) != (bottom, right):
        input = F.pad(input, (0, right - left, 0, bottom - top))
    output = F.conv2d(input, weight, bias, window[:2], (top, left), window[6:], input.size(1))
    return stock_activation(output, code, slope)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], output if inputs[4] in CLAMPS else None)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        (gradient,) = grad_outputs
        input, weight, bias, output = ctx.saved_tensors
        window, code, slope = ctx.options
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, gradient, input, weight, bias)
        if code:
            # Convolving again costs two passes over memory, and saves keeping a second tensor.
            values = _forward(input, weight, bias, window, 0, slope) if output is None else output
            gradient = activation_backward(gradient, values, code, slope)
        wanted_bias = bias if needed[2] else None
        gradients = _backward(gradient, input, weight, wanted_bias, window, needed[0], needed[1])
        return (*gradients, None, None, None)


class _TransformableDepthwise(_Depthwise):
    """The form that torch.func needs. It is not the only one because it is slower to apply."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _forward(*inputs)


def _differentiable_backward(
    ctx: Any, gradient: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Backward through stock operators, for higher derivatives."""
    # Views cut the graph: an input computed from the weight must not add to its gradient here.
    views: list[Any] = [
        t if t is None else t.view_as(t).to(input.dtype) for t in (input, weight, bias)
    ]
    with torch.autocast(input.device.type, enabled=False):
        output = _stock(*views, *ctx.options)
    wanted = list(itertools.compress(views, ctx.needs_input_grad))
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _fake_forward(input: Tensor, weight: Tensor, bias: Any, window: Window, *_: Any) -> Tensor:
    torch._check(
        input.dim() == 4 and weight.dim() == 4,
        lambda: (
            f"torch_ext.{_OP}: expected input of shape [N, C, H, W] or [C, H, W] and a 4D "
            f"weight, got {list(input.shape)} and {list(weight.shape)}"
        ),
    )
    sizes = [input.size(0), weight.size(0)]
    for d in range(2):
        padded = input.size(2 + d) + window[2 + 2 * d] + window[3 + 2 * d]
        spare = padded - window[6 + d] * (weight.size(2 + d) - 1) - 1
        torch._check(
            window[d] > 0 and spare >= 0,
            lambda: (
                f"torch_ext.{_OP}: expected a positive stride and a filter that fits the "
                f"padded input, got input {list(input.shape)} and weight {list(weight.shape)}"
            ),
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
) -> tuple[Tensor | None, ...]:
    return (
        empty_in_format_of(input, input.shape) if needs_input else None,
        empty_with_strides_of(weight) if needs_weight else None,
        None if bias is None else empty_with_strides_of(bias),
    )


_apply = dispatch.direct_apply(_Depthwise)
_forward = dispatch.kernel_op(_OP, "_depthwise_forward", _fake_forward)
_forward_out = dispatch.kernel_op(_OP, "_depthwise_forward_out", lambda *_: None)
_backward = dispatch.kernel_op(_OP, "_depthwise_backward", _fake_backward)
backward_out = dispatch.kernel_op(_OP, "_depthwise_backward_out", lambda *_: None)


def _convolve_into(out: Tensor, /, *arguments: Any, **keywords: Any) -> None:
    keywords["out"] = out
    _convolve(*arguments, **keywords)


def _define_ops() -> None:
    for overload, padding in (("", "int[2] padding=0"), (".padding", 'str padding="valid"')):
        arguments = (
            f"Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, {padding}, "
            "int[2] dilation=1, *, str? activation=None, float negative_slope=0.01"
        )
        dispatch.define_composite_op(f"{_OP}{overload}({arguments}) -> Tensor", _convolve)
        # Not an `out=` overload, for which older compilers insist on a contiguous tensor.
        dispatch.define_composite_op(
            f"_{_OP}_into{overload}(Tensor(a!) result, {arguments}) -> ()", _convolve_into
        )


_define_ops()
