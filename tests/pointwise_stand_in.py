"""The 1x1 kernel ops in stock operators, so that a CPU can test all that lies around them."""

import contextlib

import torch
import torch.nn.functional as F

from tests.layouts import channels_last
from torch_ext._ops import depthwise_kernels, pointwise
from torch_ext._ops.activation import stock_activation

PIXELS = 0, 2, 3


def columns(*vectors):
    return [vector.double().view(-1, 1, 1) for vector in vectors]


def normalized(x, statistics, scale, shift):
    mean, invstd, scale, shift = columns(*statistics, scale, shift)
    return (x.double() - mean) * invstd * scale + shift


def moments_of(like, first, second):
    return torch.stack([torch.full_like(first, like[:, 0].numel()), first, second])[None]


def finished(g, x, statistics, scale, moments):
    mean, invstd, scale, count, sum, product = columns(*statistics, scale, *moments[0])
    return (g - (sum + (x - mean) * product * invstd**2) / count) * invstd * scale


def seen(x, weight, gate, statistics, scale, shift, *activation):
    """The input as the convolution multiplies it."""
    if statistics is not None:
        x = stock_activation(normalized(x, statistics, scale, shift), *activation).to(x.dtype)
    return (x if gate is None else x * gate[..., None, None])[:, : weight.size(1)].double()


def tiled_forward(x, weight, stride, *others):
    *before, measures = others
    y = F.conv2d(seen(x, weight, *before), weight.to(x.dtype).double(), None, stride).to(x.dtype)
    variance, mean = torch.var_mean(y.double(), PIXELS, correction=0)
    return channels_last(y), moments_of(y, mean, variance * y[:, 0].numel())[: int(measures)]


def tiled_infer(*arguments):
    *convolution, mean, variance, scale, shift, eps, code, slope, residual = arguments
    y, _ = tiled_forward(*convolution, False)
    z = normalized(y, (mean, (variance.double() + eps).rsqrt()), scale, shift)
    z = z if residual is None else z + residual
    return channels_last(stock_activation(z, code, slope).to(y.dtype))


def tiled_backward(x, weight, stride, gate, statistics, scale, shift, code, slope, g, *others):
    y, *after, addend, needs_input, needs_weight = others
    g = g.double() if y is None else finished(g.double(), y.double(), *after)
    a = seen(x, weight, gate, statistics, scale, shift, code, slope)
    grad_weight = torch.nn.grad.conv2d_weight(a, weight.shape, g, stride)
    dx = torch.nn.grad.conv2d_input(a.shape, weight.to(x.dtype).double(), g, stride)
    moments = dx.new_zeros(0, 3, x.size(1))
    if needs_input and statistics is not None and gate is None:
        z = normalized(x, statistics, scale, shift)
        dx = torch.ops.torch_ext._activation_backward(dx, z, code, slope)
        centred = x.double() - statistics[0].view(-1, 1, 1)
        moments = moments_of(x, dx.sum(PIXELS), (dx * centred).sum(PIXELS))
    dx = channels_last((dx if addend is None else dx + addend).to(x.dtype))
    grad_weight = torch.empty_like(weight).copy_(grad_weight)
    return dx if needs_input else None, grad_weight if needs_weight else None, moments


def thin_forward(x, weight, widens, *norm):
    y, moments = tiled_forward(x, weight, 1, None, *norm, widens)
    return y, moments if widens else moments.new_empty(0, 3, x.size(1))


def thin_backward(
    x, weight, widens, statistics, scale, shift, code, slope, g, given, addend=None, finishes=True
):
    absent, norm = (None, None, None, 0, 0.0), (statistics, scale, shift, code, slope)
    after = None, None, None, None
    if widens and statistics is not None:
        after = thin_forward(x, weight, True, *absent)[0], statistics, scale, given
    before = absent if widens else norm
    dx, grad_weight, moments = tiled_backward(
        x, weight, 1, None, *before, g, *after, addend, True, True
    )
    if widens:
        return dx, grad_weight, moments.new_empty(0, 3, weight.size(0))
    if finishes:
        dx = channels_last(
            finished(dx.double(), x.double(), statistics, scale, moments).to(x.dtype)
        )
    return dx, grad_weight, moments


def stem_input(image, filter, stride, padding, is_bfloat):
    shape = torch.ops.torch_ext._stem_input(
        image.to("meta"), filter, stride, padding, is_bfloat
    ).shape
    after = [size - old - padding for size, old in zip(shape, image.shape, strict=True)]
    padded = F.pad(image, (padding, after[3], padding, after[2], 0, after[1] + padding))
    return channels_last(padded.to(torch.bfloat16 if is_bfloat else torch.float16))


def gates(x, *arguments):
    _, saved = torch.ops.torch_ext._squeeze_excite_forward(x, *arguments, None, 0, 0.0)
    gate = F.hardsigmoid if arguments[6] else torch.sigmoid
    return gate(saved[:, x.size(1) : 2 * x.size(1)]).to(x.dtype), saved


def depthwise_backward(g, x, weight, bias, window, statistics, *others):
    norm, needs, after = (statistics, *others[:4]), others[4:6], others[6:]
    if after:
        g = finished(g.double(), after[0].double(), *after[1:]).to(g.dtype)
    if statistics is not None:
        return torch.ops.torch_ext._depthwise_normed_backward(
            g, x, weight, bias, window, *norm, *needs
        )
    dx, *found = depthwise_kernels.backward(g, x, weight, bias, window, True, *needs, 0, 0.0)
    return dx, None, *found


OPS = {"_pointwise_forward": thin_forward, "_pointwise_backward": thin_backward}
OPS |= {f"_pointwise_{op.__name__}": op for op in (tiled_forward, tiled_infer, tiled_backward)}
OPS |= {"_stem_input": stem_input, "_squeeze_excite_gates": gates}


@contextlib.contextmanager
def installed(monkeypatch):
    monkeypatch.setattr(pointwise, "DEVICE", "cpu")
    monkeypatch.setattr(depthwise_kernels, "finishes_norms", lambda input: input.itemsize == 2)
    monkeypatch.setattr(depthwise_kernels, "normed_backward", depthwise_backward)
    with torch.library._scoped_library("torch_ext", "IMPL") as library:
        for name, op in OPS.items():
            library.impl(name, op, "CPU")
        yield
