"""What is peculiar to max pooling: its winners, and the norm that it applies."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import torch_ext
from tests.cases.activation import ACTIVATIONS
from tests.cases.max_pool import max_pool
from tests.checks import DTYPES, Case, check, kernel_ops, message_of, noise, short
from tests.hosted import norm_vectors, our_norm, stock_norm
from tests.layouts import DENSE, channels_last
from tests.test_patterns import compare
from torch_ext._ops.max_pool import MaxPool
from torch_ext._ops.run import run
from torch_ext.functional import max_pool2d

WINDOWS = [(3, 2, 1), (2, 2, 0), (3, 1, 1), (4, 3, 2)]


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("size", [(9, 10), (14, 24)], ids=str)
def test_ties_nans_and_infinities_have_stocks_winner(size, window, dtype, layout, device):
    values = torch.tensor([0.0, -0.0, 1, 1, -1, torch.nan, torch.inf, *[-torch.inf] * 3])
    x = values[torch.randint(10, (3, 8, *size))].to(dtype)
    x[0, :4], x[1] = -torch.inf, x[1].nan_to_num(0, 2, -2)
    ours, stock = DENSE[layout](x).to(device, copy=True).requires_grad_(), x.requires_grad_()
    found, expected = max_pool2d(ours, *window), F.max_pool2d(stock, *window)
    gradient = torch.randint(1, 9, expected.shape).to(dtype)
    found.backward(DENSE[layout](gradient).to(device)), expected.backward(gradient)
    torch.testing.assert_close(
        (found.cpu(), ours.grad.cpu()), (expected, stock.grad), rtol=0, atol=0, equal_nan=True
    )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 14), pairs(1, 5), pairs(1, 4), pairs(0, 2), pairs(1, 3), st.booleans(), st.data())
def test_any_window(device, size, kernel, stride, padding, dilation, ceil_mode, data):
    padding = tuple(min(pad, k // 2) for pad, k in zip(padding, kernel, strict=True))
    assume(all(s >= d * (k - 1) + 1 for s, d, k in zip(size, dilation, kernel, strict=True)))
    shape = 2, data.draw(st.sampled_from([3, 8])), *size
    case = max_pool(shape, kernel, stride, padding, dilation=dilation, ceil_mode=ceil_mode)
    check(case, device, torch.float16, data.draw(st.sampled_from([*DENSE.values()])))


def test_a_window_of_nothing_but_padding(device):
    x = torch.ones(1, 2, 2, 2, device=device, requires_grad=True)
    output = max_pool2d(x, 2, 1, 1, 3)
    assert (output == -torch.inf).all()
    for creates_graph in (True, False):
        assert not torch.autograd.grad(output.sum(), x, create_graph=creates_graph)[0].any()


def test_keeps_a_byte_for_each_output(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = max_pool2d(torch.randn(2, 8, 12, 12, device=device, requires_grad=True), 3, 2, 1)
    assert sum(tensor.nbytes for tensor in saved) == output.numel()


class Stem(Case):
    buffers = "mean", "var"

    def tensors(self):
        """Whole numbers, so that no rounding of the norm makes a tie or crosses a kink."""
        vectors = norm_vectors(self.shape[1], seed=2)
        vectors["scale"][::2] *= -1
        return {"input": (2 * noise(*self.shape, seed=1)).round().clamp(-3, 3), **vectors}

    @staticmethod
    def ours(input, window, norm, **vectors):
        return run(input, [our_norm(vectors, *norm), MaxPool(*window)])

    @staticmethod
    def stock(input, window, norm, **vectors):
        return F.max_pool2d(stock_norm(input, vectors, *norm), *window)

    def kinks(self, arguments):
        """The gradient is dropped where the winner is near a kink, or on a smooth one's flat."""
        values = self.stock(**arguments, **self.options)
        return [1], ((values < 0.05) | ((values - 3).abs() < 0.05)).double()


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize(
    "window, norm",
    [
        *((window, (True, "relu")) for window in WINDOWS),
        *((WINDOWS[0], (False, name)) for name in (None, *ACTIVATIONS)),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [(11, 14), (10, 16)], ids=str)
def test_applies_the_norm_before_it(size, window, norm, dtype, layout, device):
    case = Stem((3, 16, *size), {"window": window, "norm": norm})
    check(case, device, dtype, DENSE[layout], roundings=2)


def test_a_stem_keeps_no_activated_tensor(device):
    def stem():
        return nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))

    called, left = compare(stem, device)
    assert called["_max_pool_forward"] and not (called["_batch_norm_train"] or left["max_pool2d"])
    model, saved = torch_ext.accelerate(stem().to(device)), []
    x = channels_last(torch.randn(2, 4, 8, 8, device=device))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [x.data_ptr()]
    assert type(model[2]) is nn.MaxPool2d


def test_layers():
    x, stock = torch.randn(2, 3, 9, 9), nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    ours = torch_ext.nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    with kernel_ops() as called:
        assert torch.equal(ours(x), stock(x))
    assert called["_max_pool_forward"] == 1
    assert type(torch_ext.revert(ours)) is nn.MaxPool2d

    model = torch_ext.accelerate(nn.Sequential(nn.MaxPool2d(2)))
    assert torch.equal(model(x.long()), F.max_pool2d(x.long(), 2))
    model[0].return_indices = True
    torch.testing.assert_close(model(x), F.max_pool2d(x, 2, return_indices=True))


def test_messages():
    x = torch.ones(2, 3, 4, 5)
    calls = [
        lambda: max_pool2d(x, 0),
        lambda: max_pool2d(x, 2, 0),
        lambda: max_pool2d(x, 2.5),
        lambda: max_pool2d(x, 2, padding=2),
        lambda: max_pool2d(x, 2, dilation=(1, -1)),
        lambda: max_pool2d(x, 3, dilation=2),
        lambda: max_pool2d(x[0, 0], 2),
        lambda: max_pool2d(x.long(), 2),
        lambda: torch_ext.nn.MaxPool2d(2, return_indices=True)(x),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.max_pool2d: expected a positive kernel_size, got [0, 0]
RuntimeError: torch_ext.max_pool2d: expected a positive stride, got [0, 0]
TypeError: torch_ext.max_pool2d: expected kernel_size to be one or two integers, got 2.5
RuntimeError: torch_ext.max_pool2d: expected padding from 0 to half of kernel_size [2, 2], got [2, 2]
RuntimeError: torch_ext.max_pool2d: expected a positive dilation, got [1, -1]
RuntimeError: torch_ext.max_pool2d: expected a dilated kernel_size that fits the padded input, got [3, 3] for shape [2, 3, 4, 5]
RuntimeError: torch_ext.max_pool2d: expected input of shape [N, C, H, W] or [C, H, W], with only N as 0, got [4, 5]
RuntimeError: torch_ext.max_pool2d: expected input to be float16, bfloat16, float32 or float64, got int64
ValueError: torch_ext.nn.MaxPool2d: expected return_indices=False, got True; use torch.nn.MaxPool2d for the indices""",
    )
