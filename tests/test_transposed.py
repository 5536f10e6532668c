"""Transposed depthwise convolutions of volumes, which accelerate and the backend take."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests.checks import DTYPES, assert_close, kernel_ops, noise, poisoned_allocations
from tests.layouts import DENSE, channels_last


def upsampler(k=3, stride=2, padding=1, **others):
    torch.manual_seed(0)
    return nn.ConvTranspose3d(6, 6, k, stride, padding, groups=6, **others)


def accelerated(layer):
    return torch_ext.accelerate(nn.Sequential(copy.deepcopy(layer), nn.AvgPool3d(1)))[0]


def step(model, x, **keywords):
    """The results, and how often the forward ran our kernel."""
    x = x.detach().requires_grad_()
    with kernel_ops() as called:
        y = model(x, **keywords)
    count, gradient = called["_depthwise3d_backward"], noise(*y.shape, seed=1).bfloat16().to(y)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], gradient)], count


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(1, 9)] * 3),
    st.sampled_from([3, 5]),
    st.sampled_from([(1, 1, 1), (1, 2, 2), (2, 2, 2)]),
    st.sampled_from(DTYPES),
    st.sampled_from([*DENSE.values()]),
    st.data(),
)
def test_any_shape(device, sizes, k, stride, dtype, layout, data):
    padding = [data.draw(st.integers(0, k // 2)) for _ in stride]
    extra = [data.draw(st.integers(0, step - 1)) for step in stride]
    stock = upsampler(k, stride, padding, output_padding=extra, bias=data.draw(st.booleans()))
    stock, x = stock.to(device, dtype), layout(noise(2, 6, *sizes, seed=0)).to(device, dtype)
    with poisoned_allocations():
        found, count = step(accelerated(stock), x)
    theirs, exact = step(stock, x)[0], step(copy.deepcopy(stock).double(), x.double())[0]
    assert count == 1
    assert found[0].is_contiguous() == theirs[0].is_contiguous()
    for results in zip(found, exact, theirs, strict=True):
        assert_close(*results, roundings=2)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(dtype, layout, device):
    stock, x = upsampler().to(device), DENSE[layout](noise(2, 6, 4, 5, 6, seed=0)).to(device, dtype)
    with torch.autocast(device, torch.bfloat16):
        (found, count), (expected, _) = step(accelerated(stock), x), step(stock, x)
    assert (count, found[0].stride()) == (1, expected[0].stride())
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


def test_unbatched_inputs_second_derivatives_and_flops(device):
    stock = upsampler().to(device, torch.float64)
    ours, x = accelerated(stock), noise(6, 2, 3, 2, seed=0).to(device).requires_grad_()
    # Higher derivatives are stock's, which on a GPU do not repeat bit for bit.
    assert torch.autograd.gradgradcheck(ours, [x], fast_mode=True, nondet_tol=1e-12)
    torch.testing.assert_close(step(ours, x)[0], step(stock, x)[0])
    counts = []
    for model in (ours, stock):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    assert step(ours, x)[1] == 1


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"k": 2}, {}),
        ({"padding": 2}, {}),
        ({"dilation": 3, "output_padding": 2}, {}),
        ({}, {"output_size": (8, 7, 8)}),
    ],
    ids=str,
)
def test_other_calls_are_left_to_stock(options, keywords, device):
    stock, x = upsampler(**options).to(device, torch.float64), noise(1, 6, 4, 4, 4, seed=0)
    found, count = step(accelerated(stock), x.to(device), **keywords)
    torch.testing.assert_close(found, step(stock, x.to(device), **keywords)[0])
    assert count == 0


@pytest.mark.parametrize("x", [torch.ones(1, 3, 4, 4, 4), torch.ones(1, 6, 4, 4, 4).double()])
def test_a_bad_input_gets_stocks_error(x):
    messages = []
    for model in (upsampler(), accelerated(upsampler())):
        with pytest.raises(RuntimeError) as error:
            model(x)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = upsampler(5).weight

    def forward(self, x):
        return F.conv_transpose3d(x, self.weight, stride=2, padding=2, groups=6).relu()


@pytest.mark.parametrize("make", [upsampler, Functional])
@pytest.mark.parametrize("compiles", [False, True])
def test_either_front_end_finds_it(compiles, make, device):
    torch.compiler.reset()
    stock = nn.Sequential(make()).to(device, torch.float64)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    if compiles:
        ours = torch.compile(ours, backend="torch_ext", fullgraph=True, dynamic=True)
    for width in (4, 5):
        x = channels_last(noise(2, 6, 3, 7, width, seed=0)).to(device)
        step(ours, x)
        found, count = step(ours, x)
        torch.testing.assert_close(found, step(stock, x)[0])
        assert count == 1
