"""Depthwise convolution."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import depthwise_autograd as kernels
from torch_ext._ops import dispatch
from torch_ext._ops.activation import activation_code
from torch_ext._ops.arguments import Size, integers
from torch_ext._ops.depthwise_autograd import Window

_NAMES = {1: "depthwise_conv1d", 2: "depthwise_conv2d"}
_PADDINGS = {1: ("same", "valid", "causal"), 2: ("same", "valid")}


def depthwise_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv1d(input, weight, bias, stride, padding, dilation, groups=C))`.

    As `depthwise_conv2d`, for an input of (N, C, L) or (C, L) and a weight of
    (C * multiplier, 1, K). `padding` may also be "causal": all of it goes before the sequence.
    """
    call = _call_op if dispatch.is_traced(input, weight) else _convolve
    return call(1, input, weight, bias, stride, padding, dilation, activation, negative_slope, out)


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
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
    call = _call_op if dispatch.is_traced(input, weight) else _convolve
    return call(2, input, weight, bias, stride, padding, dilation, activation, negative_slope, out)


def try_shortcut(layer: Any, input: Tensor) -> Tensor | None:
    """Runs a layer's everyday call, which has nothing to parse or trace; None for any other.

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
    kept_as = dtype if lower is None else torch.float32 if dtype in (lower, torch.float32) else None
    if (
        weight.dtype is not kept_as
        or (bias is not None and bias.dtype is not kept_as)
        or len(shape) != 4
        or shape[1] != layer.groups
        or dispatch.in_func_transform()
        or not covers(input)
    ):
        return None
    if lower is not None and dtype is not lower:  # as after a residual sum in fp32
        input = input.to(lower)
    activation, slope = layer._activation_and_slope()
    code = 0 if activation is None else activation_code(_NAMES[2], activation)
    apply = kernels.apply if torch.is_grad_enabled() else kernels.forward
    return apply(input, weight, bias, window, code, slope)


def plan(
    input: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    backward: bool = False,
    limits: Sequence[int] = (),
) -> dict[str, Any]:
    """The kernel, tile and workspace of a call, on the input's device or on a GPU with `limits`:
    its multiprocessors, shared bytes a block, compute capability and largest cluster."""
    window = _window(input.dim() - 2, weight, stride, padding, dilation)
    described = torch.ops.torch_ext._depthwise_plan(input, weight, window, backward, limits)
    return dict(json.loads(described))


def cast_arguments(
    op: str, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Applies autocast, under which the kernels round fp32 parameters as they load them."""
    dtype, lower = input.dtype, dispatch.autocast_dtype(input)
    if lower is not None and dtype is not lower and dtype in dispatch.AUTOCAST_SOURCES:
        input, dtype = input.to(lower), lower

    def cast(name: str, value: Tensor) -> Tensor:
        if dtype is lower and value.dtype in dispatch.AUTOCAST_SOURCES:
            return value if value.dtype is torch.float32 else value.to(dtype)
        expected, got = (str(t.dtype).removeprefix("torch.") for t in (input, value))
        raise RuntimeError(
            f"torch_ext.{op}: expected {name} to be {expected} like input, got {got}"
        )

    return (
        input,
        weight if weight.dtype is dtype else cast("weight", weight),
        bias if bias is None or bias.dtype is dtype else cast("bias", bias),
    )


def _window(axes: int, weight: Tensor, stride: Size, padding: Size | str, dilation: Size) -> Window:
    op = _NAMES[axes]
    stride, dilation = (
        integers(op, "stride", stride, axes),
        integers(op, "dilation", dilation, axes),
    )
    if not isinstance(padding, str):
        pads = integers(op, "padding", padding, axes)
        return (*stride, *(pads[0], pads[0], pads[-1], pads[-1])[: 2 * axes], *dilation)
    if padding not in _PADDINGS[axes]:
        *others, last = map(repr, _PADDINGS[axes])
        raise ValueError(
            f"torch_ext.{op}: expected padding to be numbers, {', '.join(others)} or {last}, "
            f"got {padding!r}"
        )
    if padding == "valid" or weight.dim() != 2 + axes:
        return (*stride, *(0, 0) * axes, *dilation)
    if padding == "same" and stride != (1,) * axes:
        raise RuntimeError(f"torch_ext.{op}: expected stride 1 with padding='same', got {stride}")
    sides: list[int] = []
    for step, size in zip(dilation, weight.shape[2:], strict=True):
        total = step * (int(size) - 1)
        sides += (total, 0) if padding == "causal" else (total // 2, total - total // 2)
    return (*stride, *sides, *dilation)


def _convolve(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    op = _NAMES[axes]
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        dispatch.expect_tensors(op, input=input, weight=weight)
    if input.dim() == 1 + axes:
        options = weight, bias, stride, padding, dilation, activation, negative_slope
        batch = _convolve(axes, input[None], *options, None if out is None else out[None])
        return batch.squeeze(0) if out is None else out

    settings = _window(axes, weight, stride, padding, dilation), activation_code(op, activation)
    if out is not None:
        dispatch.expect_no_gradient_with_out(op, input, weight, bias, out)
    if not covers(input):
        stock = kernels.stock(input, weight, bias, *settings, negative_slope)
        return stock if out is None else dispatch.copy_to_out(op, stock, out)

    arguments = *cast_arguments(op, input, weight, bias), *settings, negative_slope
    if out is not None:
        kernels.forward_out(*arguments, out)
        torch.autograd.graph.increment_version(out)
        return out
    apply = kernels.apply if dispatch.needs_gradient(input, weight, bias) else kernels.forward
    result: Tensor = (
        kernels.TransformableDepthwise.apply if dispatch.in_func_transform() else apply
    )(*arguments)
    return result


def _call_op(axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    """Takes the arguments of `_convolve`, and shows the public op to whatever records the call."""
    op = _NAMES[axes]
    stride, padding, dilation, activation, negative_slope, out = others
    window = (
        integers(op, "stride", stride, axes),
        padding if isinstance(padding, str) else integers(op, "padding", padding, axes),
        integers(op, "dilation", dilation, axes),
    )
    keywords = {"activation": activation, "negative_slope": negative_slope}
    result: Tensor = out
    if out is None:
        result = getattr(torch.ops.torch_ext, op)(input, weight, bias, *window, **keywords)
    else:
        getattr(torch.ops.torch_ext, f"_{op}_into")(out, input, weight, bias, *window, **keywords)
    return result


def _convolve_into(axes: int, out: Tensor, /, *arguments: Any, **keywords: Any) -> None:
    keywords["out"] = out
    _convolve(axes, *arguments, **keywords)


def _define_ops(axes: int, op: str) -> None:
    size = f"int[{axes}]"
    for overload, padding in (("", f"{size} padding=0"), (".padding", 'str padding="valid"')):
        arguments = (
            f"Tensor input, Tensor weight, Tensor? bias=None, {size} stride=1, {padding}, "
            f"{size} dilation=1, *, str? activation=None, float negative_slope=0.01"
        )
        dispatch.define_composite_op(
            f"{op}{overload}({arguments}) -> Tensor", functools.partial(_convolve, axes)
        )
        # Not an `out=` overload, for which older compilers insist on a contiguous tensor.
        dispatch.define_composite_op(
            f"_{op}_into{overload}(Tensor(a!) result, {arguments}) -> ()",
            functools.partial(_convolve_into, axes),
        )


for _axes, _op in _NAMES.items():
    _define_ops(_axes, _op)
