"""A 3x3 depthwise convolution whose channels gate one another."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import depthwise_autograd, dispatch
from torch_ext._ops.activation import (
    activation_backward,
    activation_code,
    activation_forward,
    stock_activation,
)
from torch_ext._ops.arguments import Size, integers
from torch_ext._ops.depthwise import cast_arguments
from torch_ext._ops.layout import empty_in_format_of

_OP = "depthwise_conv2d_glu"


def depthwise_conv2d_glu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Size | str = 1,
    *,
    input_activation: str | None = None,
    gate: str | None = "silu",
    interleaved: bool = False,
    negative_slope: float = 0.01,
) -> Tensor:
    """`a * gate(b)`, where `a, b = depthwise_conv2d(input_activation(input), ...).chunk(2, 1)`.

    Args:
        input: (N, C, H, W) or (C, H, W), with an even C and any strides.
        weight: (C, 1, 3, 3).
        bias: (C,).
        padding: one number, one each for height and width, "same" or "valid".
        input_activation: any activation that `depthwise_conv2d` takes.
        gate: likewise.
        interleaved: whether `a` is the even channels and `b` the odd ones, rather than halves.
        negative_slope: for "leaky_relu".
    """
    if isinstance(padding, str):
        padding = {"same": 1, "valid": 0}.get(padding, padding)
    call: Any = getattr(torch.ops.torch_ext, _OP) if dispatch.is_traced(input, weight) else _gate
    result: Tensor = call(
        input,
        weight,
        bias,
        integers(_OP, "padding", padding, 2),
        input_activation=input_activation,
        gate=gate,
        interleaved=interleaved,
        negative_slope=negative_slope,
    )
    return result


def _gate(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Sequence[int] = (1, 1),
    *,
    input_activation: str | None = None,
    gate: str | None = "silu",
    interleaved: bool = False,
    negative_slope: float = 0.01,
) -> Tensor:
    dispatch.expect_tensors(_OP, input=input, weight=weight)
    codes = (
        activation_code(_OP, input_activation, "input_activation"),
        activation_code(_OP, gate, "gate"),
    )
    batch, apply = input[None] if input.dim() == 3 else input, _stock
    if covers(input):
        batch, weight, bias = cast_arguments(_OP, batch, weight, bias)
        apply = _TransformableGlu.apply if dispatch.in_func_transform() else _apply
    output = apply(batch, weight, bias, padding, *codes, negative_slope, bool(interleaved))
    return output.squeeze(0) if input.dim() == 3 else output


def _stock(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    padding, input_code, gate_code, slope, interleaved = options
    activated = stock_activation(input, input_code, slope)
    both = F.conv2d(activated, weight, bias, 1, padding, 1, input.size(1))
    values, gates = (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
    return values * stock_activation(gates, gate_code, slope)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3])


class _Glu(torch.autograd.Function):
    """Keeps only its arguments. Backward computes both activations and the convolution again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _kernel(*inputs, None)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        (gradient,) = grad_outputs
        input, weight, bias = tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return depthwise_autograd.differentiable_backward(_stock, ctx, gradient, tensors)
        (pad_h, pad_w), input_code, gate_code, slope, interleaved = ctx.options
        activated = activation_forward(input, input_code, slope) if input_code else input
        gradient = _kernel(
            activated, weight, bias, (pad_h, pad_w), 0, gate_code, slope, interleaved, gradient
        )
        window = 1, 1, pad_h, pad_h, pad_w, pad_w, 1, 1
        grad_input, *of_parameters = depthwise_autograd.backward(
            gradient, activated, weight, bias, window, *ctx.needs_input_grad[:3]
        )
        del gradient, activated  # so that the last step can have their memory
        if input_code and grad_input is not None:
            grad_input = activation_backward(grad_input, input, input_code, slope)
        return grad_input, *of_parameters, *[None] * len(ctx.options)


class _TransformableGlu(_Glu):
    """The form that torch.func needs. It is not the only one because it is slower to apply."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _kernel(*inputs, None)


def _fake(input: Tensor, weight: Tensor, bias: Any, padding: Sequence[int], *others: Any) -> Tensor:
    sizes = [size + 2 * pad - 2 for size, pad in zip(input.shape[2:], padding, strict=False)]
    torch._check(
        input.dim() == 4 and input.size(1) % 2 == 0 and all(size > 0 for size in sizes),
        lambda: (
            f"torch_ext.{_OP}: expected input of shape [N, C, H, W] or [C, H, W], with an even C, "
            f"that is 3x3 or larger once padded, got {list(input.shape)}"
        ),
    )
    channels = input.size(1) // 2 if others[-1] is None else input.size(1)
    return empty_in_format_of(input, [input.size(0), channels, *sizes])


_apply = dispatch.direct_apply(_Glu)
_kernel = dispatch.kernel_op(_OP, "_glu", _fake)
dispatch.define_composite_op(
    f"{_OP}(Tensor input, Tensor weight, Tensor? bias=None, int[2] padding=1, *, "
    'str? input_activation=None, str? gate="silu", bool interleaved=False, '
    "float negative_slope=0.01) -> Tensor",
    _gate,
)
