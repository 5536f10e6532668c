"""The 1x1 kernel ops in stock operators, so that a CPU can test all that lies around them."""

import contextlib

import torch
import torch.nn.functional as F

from tests.layouts import channels_last
from torch_ext._ops import pointwise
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


def forward(x, weight, widens, statistics, scale, shift, *activation):
    if statistics is not None:
        x = stock_activation(normalized(x, statistics, scale, shift), *activation).to(x.dtype)
    y = channels_last(F.conv2d(x.double(), weight.to(x.dtype).double()).to(x.dtype))
    variance, mean = torch.var_mean(y.double(), PIXELS, correction=0)
    moments = moments_of(y, mean, variance * y[:, 0].numel())
    return y, moments if widens else moments.new_empty(0, 3, x.size(1))


def backward(x, weight, widens, statistics, scale, shift, code, slope, g, given):
    dtype, a, g = x.dtype, x.double(), g.double()
    rounded = weight.to(dtype).double()
    if statistics is not None and widens:
        g = finished(g, F.conv2d(a, rounded).to(dtype).double(), statistics, scale, given)
    dx = F.conv_transpose2d(g, rounded)
    moments = dx.new_zeros(int(not widens), 3, weight.size(1 - widens))
    if statistics is not None and not widens:
        z = normalized(x, statistics, scale, shift)
        a = stock_activation(z, code, slope)
        dx = torch.ops.torch_ext._activation_backward(dx, z, code, slope)
        centred = x.double() - statistics[0].view(-1, 1, 1)
        moments = moments_of(x, dx.sum(PIXELS), (dx * centred).sum(PIXELS))
        dx = finished(dx, x.double(), statistics, scale, moments)
    grad_weight = torch.einsum("nohw,nihw->oi", g, a).view(weight.shape)
    return channels_last(dx.to(dtype)), torch.empty_like(weight).copy_(grad_weight), moments


@contextlib.contextmanager
def installed(monkeypatch):
    monkeypatch.setattr(pointwise, "DEVICE", "cpu")
    with torch.library._scoped_library("torch_ext", "IMPL") as library:
        library.impl("_pointwise_forward", forward, "CPU")
        library.impl("_pointwise_backward", backward, "CPU")
        yield
