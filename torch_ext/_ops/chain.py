"""A depthwise convolution fused with the batch norms on either side of it.

The convolution normalises and activates its input as it loads it, so that tensor is neither written
nor saved, and it sums its output for the next norm. Backward does the like. In inference the second
norm is folded into the filter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import batch_norm, depthwise_autograd, dispatch
from torch_ext._ops.activation import activation_code, stock_activation
from torch_ext._ops.batch_norm import fake_moments, normalize_now
from torch_ext._ops.depthwise import cast_arguments, depthwise_conv2d
from torch_ext._ops.depthwise_autograd import Window
from torch_ext._ops.layout import empty_in_format_of, is_channels_last

_OP = "depthwise_conv2d"
_WIDEST_PLANE = 896
_NO_NORM = None, None, None, None, 0.0, 0, 0.0


class Norm(NamedTuple):
    """The arguments of `layer_batch_norm` after its input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    negative_slope: float
    residual: Tensor | None
    counter: Tensor | None
    group: str | None


def normed_depthwise(
    input: Tensor,
    first: Norm | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    second: Norm | None,
) -> Tensor:
    """`second(depthwise_conv2d(first(input), ...))` for a batch of images and norms without a
    residual. Whatever the kernels cannot fuse runs as a call of its own."""
    window = *stride, padding[0], padding[0], padding[1], padding[1], *dilation
    norms, folds = _kernel_abilities(input, weight, window)
    if first is not None and not (norms and _is_plain(first, input) and _keeps_dtype(input)):
        input, first = normalize_now(input, *first), None
    tensors = [input, weight, bias, *(first or ())[2:4], *(second or ())[2:4]]
    infers = not (dispatch.needs_gradient(*tensors) or (first is not None and first.training))
    folds = folds and infers and second is not None and not second.training and _is_plain(second)
    measures = norms and second is not None and second.training and second.group is None
    if first is None and not (folds or measures):
        output = depthwise_conv2d(input, weight, bias, stride, padding, dilation)
        return output if second is None else normalize_now(output, *second)

    convolution = *cast_arguments(_OP, input, weight, bias), window
    if infers and not measures:
        output = _infer(*convolution, *_running(first), *_running(second if folds else None))
        return output if second is None or folds else normalize_now(output, *second)
    affine = (None, None) if first is None else (first.weight, first.bias)
    output, moments = _apply(*convolution[:3], *affine, window, first, measures)
    if second is None:
        return output  # type: ignore[no-any-return]
    return normalize_now(output, *second, moments if measures else None)


def _kernel_abilities(input: Tensor, weight: Tensor, window: Window) -> tuple[bool, bool]:
    """Whether the convolution's kernel can apply and measure norms, and whether it can fold one.

    This foresees the choice of csrc/depthwise/plan.cpp, which a compiler's fakes cannot ask.
    """
    batch, channels, height, width = input.shape
    filters, _, size, size_w = weight.shape
    if batch == 0 or filters != channels or dispatch.in_func_transform() or not covers(input):
        return False, False
    if not input.is_cuda:
        return True, True
    stride, pad_h, pad_w = window[0:5:2]
    item_bytes = (dispatch.autocast_dtype(input) or input.dtype).itemsize
    if not (
        size == size_w
        and size in (3, 5, 7)
        and stride == window[1] <= 2
        and window[6:] == (1, 1)
        and max(pad_h, pad_w) <= size // 2
        and input.dtype is not torch.float64
        and batch * (height + width + size) < 2**29
        and channels * height * width < 2**28
    ):
        return False, False
    if not is_channels_last(input):
        return False, input.is_contiguous() and width <= _WIDEST_PLANE
    has_pixels = channels * item_bytes % 4 == 0
    uses_tensor_cores = item_bytes == 2 and stride == 1 and size > 3
    return has_pixels and size <= 5 and not uses_tensor_cores, has_pixels


def _is_plain(norm: Norm, input: Tensor | None = None) -> bool:
    """Anything else is synchronised, or is an error for the norm's own call to report."""
    tracks = norm.running_mean is not None and norm.running_var is not None
    if not norm.training:
        return tracks and norm.eps >= 0
    has_values = input is None or input.numel() > input.size(1)
    return norm.group is None and norm.eps > 0 and has_values


def _keeps_dtype(input: Tensor) -> bool:
    return dispatch.autocast_dtype(input) in (None, input.dtype) or input.dtype is torch.float64


def _running(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return _NO_NORM
    return *norm[:4], norm.eps, activation_code("batch_norm", norm.activation), norm.negative_slope


class _NormedDepthwise(torch.autograd.Function):
    """Returns the convolution's output, and its moments for the second norm to import."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        input, weight, bias, norm_weight, norm_bias, window, norm, measures = inputs
        statistics, activation = None, (0, 0.0)
        if norm is not None:
            activation = activation_code("batch_norm", norm.activation), norm.negative_slope
            buffers = norm.running_mean, norm.running_var, norm.counter
            settings = norm.training, norm.momentum is None, norm.momentum or 0.0, norm.eps
            statistics = batch_norm.measure(input, norm_weight, norm_bias, *buffers, *settings)
            if norm.training:
                torch.autograd.graph.increment_version([t for t in buffers if t is not None])
            ctx.training, ctx.eps = norm.training, norm.eps
        before = statistics, norm_weight, norm_bias
        output, moments = _forward(input, weight, bias, window, *before, *activation, measures)
        ctx.window, ctx.activation = window, activation
        ctx.save_for_backward(input, weight, bias, *before)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return output, moments

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        gradient, needed = grad_outputs[0], ctx.needs_input_grad
        if gradient is None:
            return (None,) * len(needed)
        input, weight, bias, statistics, *affine = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_backward(
                ctx, gradient, statistics, (input, weight, bias, *affine)
            )
        convolution = input, weight, bias, ctx.window
        if statistics is None:
            return *depthwise_autograd.backward(gradient, *convolution, *needed[:3]), *[None] * 5
        gradient, moments, *of_filter = _backward(
            gradient, *convolution, statistics, *affine, *ctx.activation, *needed[1:3]
        )
        of_input, *of_norm = batch_norm.finish_backward(
            gradient, input, *affine, statistics, moments, ctx.training, needed[0], *needed[3:5]
        )
        return of_input, *of_filter, *of_norm, None, None, None


def _differentiable_backward(
    ctx: Any, gradient: Tensor, statistics: Tensor | None, tensors: tuple[Any, ...]
) -> Any:
    """In stock operators, for higher derivatives."""

    def stock(x: Tensor, weight: Tensor, bias: Any, scale: Any, shift: Any) -> Tensor:
        if statistics is not None:
            x, (mean, invstd) = x.to(statistics.dtype), statistics[..., None, None]
            if ctx.training:
                variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
                invstd = (variance + ctx.eps).rsqrt()
            x = (x - mean) * invstd
            x = x if scale is None else x * scale[:, None, None]
            x = stock_activation(x if shift is None else x + shift[:, None, None], *ctx.activation)
        return depthwise_autograd.stock(x.to(weight.dtype), weight, bias, ctx.window, 0, 0.0)

    ctx.options = ()
    return depthwise_autograd.differentiable_backward(stock, ctx, gradient, tensors)


def _fake_forward(input: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return depthwise_autograd.fake_forward(input, *others), fake_moments(input, int(others[-1]))


def _fake_backward(gradient: Tensor, input: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    of_filter = depthwise_autograd.fake_backward(gradient, input, *others[:3], False, *others[-2:])
    return empty_in_format_of(input, input.shape), fake_moments(input), *of_filter[1:]


_apply: Any = dispatch.direct_apply(_NormedDepthwise)
_forward = dispatch.kernel_op(_OP, "_depthwise_normed_forward", _fake_forward)
_backward = dispatch.kernel_op(_OP, "_depthwise_normed_backward", _fake_backward)
_infer = dispatch.kernel_op(_OP, "_depthwise_normed_infer", depthwise_autograd.fake_forward)
