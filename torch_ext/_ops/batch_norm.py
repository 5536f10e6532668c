"""Batch normalisation, fused with a residual and an activation."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import collectives, dispatch
from torch_ext._ops.activation import PIECEWISE_LINEAR, activation_code, stock_activation
from torch_ext._ops.layout import empty_in_format_of, is_channels_last

_OP = "batch_norm"

# The bits of the backward op's `needs`.
_INPUT, _RESIDUAL, _WEIGHT, _BIAS, _MOMENTS = 1, 2, 4, 8, 16


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(input, running_mean, ..., eps) + residual)`.

    Args:
        input: (N, C, ...), with any strides. The result keeps its memory format.
        running_mean, running_var: (C,). Updated in place if `training`, and used if not.
        weight, bias: (C,). These four have the input's dtype, or fp32 for a 16-bit input.
        training: whether to normalise by the batch's own statistics.
        momentum: the batch's share in the updated running statistics.
        eps: added to the variance.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
        residual: of the input's shape and dtype, added before the activation.
    """
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    call = torch.ops.torch_ext.batch_norm if dispatch.is_traced(input, weight) else normalize_now
    result: Tensor = call(
        *arguments, activation=activation, negative_slope=negative_slope, residual=residual
    )
    return result


def layer_batch_norm(input: Tensor, *arguments: Any) -> Tensor:
    """Takes the arguments of `normalize_now`. Those that only the layers use are `momentum=None`, a
    batch counter and the name of a process group."""
    call = torch.ops.torch_ext._batch_norm_layer if dispatch.is_traced(input) else normalize_now
    result: Tensor = call(input, *arguments)
    return result


def plan(
    input: Tensor, *, residual: bool = False, backward: bool = False, limits: Sequence[int] = ()
) -> dict[str, Any]:
    """The kernel, split and workspace of a training call; `limits` as for depthwise's `plan`."""
    return dict(json.loads(torch.ops.torch_ext._batch_norm_plan(input, residual, backward, limits)))


class _Options(NamedTuple):
    training: bool
    momentum: float | None
    eps: float
    activation: int
    negative_slope: float
    group: str | None
    wants_mask: bool
    moments: Tensor | None  # of the input, where the convolution before has measured them


def normalize_now(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    group: str | None = None,
    moments: Tensor | None = None,
) -> Tensor:
    if type(input) is not Tensor:
        dispatch.expect_tensors(_OP, input=input)
    code = activation_code(_OP, activation)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"torch_ext.{_OP}: expected a positive eps, got {eps}")
    if (running_mean is None) != (running_var is None):
        got = "only the variance" if running_mean is None else "only the mean"
        raise ValueError(
            f"torch_ext.{_OP}: expected both running_mean and running_var or neither, got {got}"
        )
    if momentum is None and num_batches_tracked is None:
        raise TypeError(f"torch_ext.{_OP}: expected momentum to be a number, got None")
    dimensions, elements = input.dim(), input.numel()
    if dimensions == 1 and elements == 0:  # which stock lets through
        return input.clone()
    if training and group is None and dimensions > 1 and elements == input.shape[1] > 0:
        raise ValueError(
            f"torch_ext.{_OP}: Expected more than 1 value per channel when training, "
            f"got input size {input.shape}"
        )
    if residual is not None and residual.dtype != input.dtype and dispatch.autocast_dtype(input):
        promoted = torch.promote_types(input.dtype, residual.dtype)  # as `+` would
        input, residual = input.to(promoted), residual.to(promoted)

    differentiates = dispatch.needs_gradient(input, residual, weight, bias)
    wants_mask = differentiates and residual is not None and code in PIECEWISE_LINEAR
    options = _Options(training, momentum, eps, code, negative_slope, group, wants_mask, moments)
    buffers = running_mean, running_var, num_batches_tracked
    arguments = input, residual, weight, bias, *buffers, options
    if not covers(input):
        return _stock(*arguments)
    transforms = dispatch.in_func_transform()
    if differentiates and not transforms:
        return _apply(*arguments)
    results: tuple[Tensor, ...] = (_TransformableBatchNorm.apply if transforms else _forward)(
        *arguments
    )
    return results[0]


def _stock(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    options: _Options,
) -> Tensor:
    if options.group is not None:
        raise RuntimeError(
            f"torch_ext.{_OP}: expected a device that our kernels cover for a synchronised norm, "
            f"got {input.device}"
        )
    momentum = options.momentum
    if momentum is None:
        momentum = 0.0 if counter is None else 1 / (int(counter) + 1)
    parameters = running_mean, running_var, weight, bias
    output = F.batch_norm(input, *parameters, options.training, momentum, options.eps)
    if options.training and counter is not None:
        counter.add_(1)
    output = output if residual is None else output + residual
    return stock_activation(output, options.activation, options.negative_slope)


def _forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    options: _Options,
) -> Any:
    """Returns the output, the statistics (mean and inverse deviation) and the mask."""
    training, momentum, eps, code, slope, group, wants_mask, moments = options
    tensors = input, residual, weight, bias, running_mean, running_var
    if not training:
        return _infer(*tensors, eps, code, slope, wants_mask)
    if group is not None:
        moments = collectives.all_gather(_moments(input), group)
    settings = momentum is None, momentum or 0.0, eps, code, slope, wants_mask
    results = _train(*tensors, counter, moments, *settings)
    updated = [t for t in (running_mean, running_var, counter) if t is not None]
    torch.autograd.graph.increment_version(updated)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    input, residual, weight, bias = inputs[:4]
    ctx.options = options = inputs[-1]
    statistics, mask = results[1], results[2] if options.wants_mask else None
    kept_residual = residual if options.activation and mask is None else None
    ctx.save_for_backward(input, kept_residual, weight, bias, statistics, mask)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        results = _forward(*inputs)
        _save(ctx, inputs, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        gradient, saved, options = grad_outputs[0], ctx.saved_tensors, ctx.options
        needs_input, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():
            return (*_differentiable_backward(ctx, gradient, saved), None, None, None, None)

        # With no activation, the residual's gradient is the incoming one.
        passes_through = needs_residual and not options.activation
        images = _INPUT * needs_input + _RESIDUAL * (needs_residual and not passes_through)
        parameters = _WEIGHT * needs_weight + _BIAS * needs_bias
        settings = options.training, options.activation, options.negative_slope
        needs = parameters + (images if options.group is None else _MOMENTS)
        grad_input, grad_residual, grad_weight, grad_bias, local = _backward(
            gradient, *saved, None, *settings, needs
        )
        if options.group is not None:
            total = collectives.all_sum(local, options.group)
            if images:
                grad_input, grad_residual = _backward(gradient, *saved, total, *settings, images)[
                    :2
                ]
        grad_residual = gradient if passes_through else grad_residual
        return grad_input, grad_residual, grad_weight, grad_bias, None, None, None, None


def finish_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    moments: Tensor,
    training: bool,
    *needed: bool,
) -> tuple[Tensor | None, ...]:
    """The second pass alone: the gradients of the input, the weight and the bias, if `needed`."""
    needs = _INPUT * needed[0] + _WEIGHT * needed[1] + _BIAS * needed[2]
    found = _backward(
        gradient, input, None, weight, bias, statistics, None, moments, training, 0, 0.0, needs
    )
    return found[0], found[2], found[3]


class _TransformableBatchNorm(_BatchNorm):
    """The form that torch.func needs. It is not the only one because it is slower to apply."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])
        _save(ctx, inputs, output)


def _differentiable_backward(ctx: Any, gradient: Tensor, saved: Any) -> tuple[Tensor | None, ...]:
    """The backward formula in stock operators, for higher derivatives."""
    input, residual, weight, bias, statistics, mask = saved
    options, needed = ctx.options, ctx.needs_input_grad[:4]
    if options.group is not None:
        raise RuntimeError(
            f"torch_ext.{_OP}: expected a first derivative of a synchronised norm, got create_graph"
        )
    shape = [-1] + [1] * (input.dim() - 2)
    axes = [0, *range(2, input.dim())]
    x, gradient = input.to(statistics.dtype), gradient.to(statistics.dtype)
    mean, invstd = statistics.view(2, *shape)
    if options.training:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        invstd = (variance + options.eps).rsqrt()
    normalized = (x - mean) * invstd
    scale = 1 if weight is None else weight.view(shape)

    if mask is not None:
        settings = False, options.activation, options.negative_slope, _RESIDUAL
        with torch.no_grad():
            slopes = _backward(torch.ones_like(input), *saved, None, *settings)[1]
        gradient = gradient * slopes
    elif options.activation:
        z = normalized * scale + (0 if bias is None else bias.view(shape))
        z = z if residual is None else z + residual
        activate = functools.partial(
            stock_activation, code=options.activation, negative_slope=options.negative_slope
        )
        (gradient,) = torch.func.vjp(activate, z)[1](gradient)

    products, direct = gradient * normalized, gradient
    if options.training:
        direct = gradient - gradient.mean(axes, True) - normalized * products.mean(axes, True)
    found = direct * invstd * scale, gradient, products.sum(axes), gradient.sum(axes)
    return tuple(value if need else None for value, need in zip(found, needed, strict=True))


def _mask_bytes(input: Tensor) -> int:
    """The rule of Problem::mask_bytes in csrc/batch_norm/problem.h."""
    batch, channels, plane = input.size(0), input.size(1), math.prod(input.shape[2:])
    if is_channels_last(input) or plane <= 1:
        return batch * plane * ((channels + 7) // 8) + 4
    return batch * channels * (plane // 8 + 2) + 4


def _fake_statistics(input: Tensor, *_: Any) -> Tensor:
    torch._check(
        input.dim() > 1,
        lambda: f"torch_ext.{_OP}: expected input of shape [N, C, ...], got {list(input.shape)}",
    )
    return input.new_empty(
        (2, input.size(1)), dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _fake_forward(input: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    statistics, wants_mask = _fake_statistics(input), others[-1]
    return (
        empty_in_format_of(input, input.shape),
        statistics,
        input.new_empty(_mask_bytes(input) if wants_mask else 0, dtype=torch.uint8),
    )


def fake_moments(input: Tensor, sets: int = 1) -> Tensor:
    return input.new_empty((sets, 3, input.size(1)), dtype=torch.float64)


def _fake_backward(
    grad_output: Tensor, input: Tensor, residual: Any, weight: Tensor, bias: Tensor, *others: Any
) -> tuple[Tensor | None, ...]:
    needs = others[-1]
    return (
        empty_in_format_of(input, input.shape) if needs & _INPUT else None,
        empty_in_format_of(input, input.shape) if needs & _RESIDUAL else None,
        weight.new_empty(weight.shape) if needs & _WEIGHT else None,
        bias.new_empty(bias.shape) if needs & _BIAS else None,
        fake_moments(input) if needs & _MOMENTS else None,
    )


_apply = dispatch.direct_apply(_BatchNorm)
_train = dispatch.kernel_op(_OP, "_batch_norm_train", _fake_forward)
_infer = dispatch.kernel_op(_OP, "_batch_norm_infer", _fake_forward)
measure = dispatch.kernel_op(_OP, "_batch_norm_measure", _fake_statistics)
_moments = dispatch.kernel_op(_OP, "_batch_norm_moments", fake_moments)
_backward = dispatch.kernel_op(_OP, "_batch_norm_backward", _fake_backward)

dispatch.define_composite_op(
    f"{_OP}(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
    "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05, *, "
    "str? activation=None, float negative_slope=0.01, Tensor? residual=None) -> Tensor",
    normalize_now,
)
dispatch.define_composite_op(
    "_batch_norm_layer(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor? weight, Tensor? bias, bool training, float? momentum, float eps, str? activation, "
    "float negative_slope, Tensor? residual, Tensor(c!)? num_batches_tracked, "
    "str? group) -> Tensor",
    normalize_now,
)
