"""What is peculiar to layer norm, RMS norm and the global response norm."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_ext
from tests.cases.layer_norm import layer, rms
from tests.cases.response_norm import Response
from tests.checks import DTYPES, assert_close, check, message_of, noise, short
from tests.layouts import DENSE
from tests.test_blocks import image, step
from tests.test_patterns import compare
from torch_ext.functional import global_response_norm, layer_norm, rms_norm

rows_and_channels = pytest.mark.parametrize("dim", [1, 2])


@rows_and_channels
def test_a_mean_that_dwarfs_the_spread(dim, device):
    case = layer((4, 96, 96), dim=dim)
    arguments = case.arguments(device, torch.float32)
    arguments["input"].data += 1e4
    found = layer_norm(**arguments, **case.keywords())
    exact = case.stock(**{k: v.double() for k, v in arguments.items()}, **case.keywords())
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-3)


@rows_and_channels
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_a_constant_row_and_an_outlier_that_comes_first(dim, dtype, device):
    case = layer((3, 40, 40), dim=dim)
    arguments = case.arguments(device, dtype)
    values = arguments["input"].data
    values[0], values[1].select(dim - 1, 0)[:] = 3.0, 6e3
    found = layer_norm(**arguments, **case.keywords())
    exact = case.stock(**{k: v.double() for k, v in arguments.items()}, **case.keywords())
    assert_close(found, exact.cpu())


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@rows_and_channels
def test_a_bad_value_spoils_only_its_own_row(value, dim, device):
    x = noise(4, 24, 24, seed=1).to(device, torch.float32)
    x[1, 2, 3] = value
    found = layer_norm(x, [24], dim=dim)
    assert found.isnan().sum() == 24 and found.isnan().all(dim).sum() == 1


@pytest.mark.parametrize("layout", DENSE)
def test_a_response_of_large_halves_and_of_a_channel_of_zeros(layout, device):
    case = Response((2, 8, 56, 56))
    arguments = case.arguments(device, torch.float16, DENSE[layout])
    arguments["input"].data[0], arguments["input"].data[:, 3] = 30, 0
    exact = {k: v.detach().cpu().double().requires_grad_() for k, v in arguments.items()}
    gradient = noise(*case.shape, seed=5).half()
    global_response_norm(**arguments).backward(gradient.to(device))
    case.stock(**exact).backward(gradient.double())
    for name in arguments:
        assert_close(arguments[name].grad, exact[name].grad, name=name)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.data())
def test_any_shape(device, shape, data):
    dim, make = data.draw(st.integers(0, 2)), data.draw(st.sampled_from([layer, rms]))
    case = make(tuple(shape), dim=dim, count=data.draw(st.integers(1, 3 - dim)), eps=0.01)
    dtype, layout = (data.draw(st.sampled_from(some)) for some in (DTYPES, [*DENSE.values()]))
    check(case, device, dtype, layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_the_default_eps_of_rms_norm_is_stocks(dtype, device):
    x = (noise(3, 16, seed=1) * 3e-4).to(device, dtype)
    torch.testing.assert_close(rms_norm(x, 16), F.rms_norm(x, [16]))


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_stock_layers_keep_their_class_and_get_our_kernels(kind, device):
    model = torch_ext.accelerate(nn.Sequential(kind(4)))
    assert type(model[0]) is kind
    called, left = compare(lambda: nn.Sequential(kind(image().shape[-2:])), device)
    assert called["_layer_norm_backward"] == 1 and not left.keys() & {"layer_norm", "rms_norm"}


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_nested_tensors_are_left_to_stock(layout):
    stock = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)
    torch.testing.assert_close(ours(x).unbind(), stock(x).unbind())


@pytest.mark.parametrize(
    "make, make_theirs",
    [
        (lambda: torch_ext.nn.LayerNorm(4, 1e-6, dim=1), lambda: timm.layers.LayerNorm2d(4)),
        (lambda: torch_ext.nn.RMSNorm(4, 1e-6, dim=1), lambda: timm.layers.RmsNorm2d(4)),
        (lambda: torch_ext.nn.LayerNorm(image().size(3)), lambda: nn.LayerNorm(image().size(3))),
        (
            lambda: torch_ext.nn.GlobalResponseNorm(4),
            lambda: timm.layers.grn.GlobalResponseNorm(4, channels_last=False),
        ),
    ],
)
def test_our_layers_load_their_namesakes_and_revert(make, make_theirs, device):
    ours, theirs = (one().to(device, torch.float64) for one in (make, make_theirs))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = image().to(device)
    torch.testing.assert_close(step(ours, x), step(theirs, x))
    reverted = torch_ext.revert(ours)
    assert not any("torch_ext" in type(one).__module__ for one in reverted.modules())
    torch.testing.assert_close(reverted(x), theirs(x))


def test_messages():
    x, vector = torch.zeros(2, 4, 3, 5), torch.zeros(4)
    calls = [
        lambda: layer_norm(x, [4]),
        lambda: layer_norm(x, [], dim=1),
        lambda: layer_norm(x, 4, dim=7),
        lambda: layer_norm(x, 4, dim=1.0),
        lambda: layer_norm(x, "4"),
        lambda: layer_norm(x, 5, vector),
        lambda: layer_norm(x, 4, vector.double(), dim=1),
        lambda: layer_norm(x, 4, 1.0, dim=1),
        lambda: layer_norm(x, 5, eps=None),
        lambda: rms_norm(x.long(), 5),
        lambda: global_response_norm(x[0], vector, vector),
        lambda: global_response_norm(x, vector[:3], vector),
        lambda: global_response_norm(x, vector, None),
        lambda: global_response_norm(x, vector, vector, "small"),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.layer_norm: expected input with normalized_shape [4] at the end, got shape [2, 4, 3, 5]
RuntimeError: torch_ext.layer_norm: expected input with normalized_shape [] from dim 1 on, got shape [2, 4, 3, 5]
RuntimeError: torch_ext.layer_norm: expected input with normalized_shape [4] from dim 7 on, got shape [2, 4, 3, 5]
TypeError: torch_ext.layer_norm: expected dim to be an integer, got 1.0
TypeError: torch_ext.layer_norm: expected normalized_shape to be integers, got '4'
RuntimeError: torch_ext.layer_norm: expected weight of shape [5], got [4]
RuntimeError: torch_ext.layer_norm: expected weight to be float32 like input, got float64
TypeError: torch_ext.layer_norm: expected weight to be a tensor, got float
TypeError: torch_ext.layer_norm: expected eps to be a number, got None
RuntimeError: torch_ext.rms_norm: expected input to be float16, bfloat16, float32 or float64, got int64
RuntimeError: torch_ext.global_response_norm: expected input of shape [N, C, H, W], got [4, 3, 5]
RuntimeError: torch_ext.global_response_norm: expected weight of shape [4], got [3]
TypeError: torch_ext.global_response_norm: expected bias to be a tensor, got NoneType
TypeError: torch_ext.global_response_norm: expected eps to be a number, got 'small'""",
    )
