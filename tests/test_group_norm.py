"""What is peculiar to group norm and instance norm, and where they are found."""

import copy

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_ext
from tests.cases.group_norm import CASES, group, instance
from tests.checks import (
    DTYPES,
    assert_close,
    check,
    kernel_ops,
    message_of,
    noise,
    short,
    stock_ops,
)
from tests.layouts import DENSE, channels_last
from tests.test_blocks import image, pair, step
from tests.test_convnext import compare as compare_with_float64
from tests.test_patterns import LAYERS, compare
from tests.test_squeeze_excite import compare_compiled
from torch_ext.functional import group_norm, instance_norm

NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4),
    "tracking": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
}
every_norm = pytest.mark.parametrize("norm", NORMS)


@pytest.mark.parametrize("switches", [0, 1], ids=["joined", "separate"])
@pytest.mark.parametrize("shape", [(2, 38, 65, 67), (2, 1100, 8, 9)], ids=str)
def test_a_cpu_cuts_planes_into_groups_and_parts(shape, switches, switch):
    switch(switches)
    check(group(shape, 2, activation="silu"), "cpu", torch.float32, DENSE["contiguous"])


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cpu_with_joined_passes(case, dtype):
    check(case, "cpu", dtype, DENSE["contiguous"])


@pytest.mark.parametrize("channels", [10, 14, 70])
def test_a_cpu_with_outliers_at_the_corners_of_every_plane(channels):
    x = noise(2, channels, 40, 50, seed=0).float()
    x[..., 0, 0] += 1e5
    x[..., -1, -1] += 1e5
    torch.testing.assert_close(
        group_norm(x, 1).double(), nn.functional.group_norm(x.double(), 1), rtol=2e-6, atol=1e-8
    )


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("case", [group((3, 8, 40, 50), 2), instance((3, 8, 40, 50))], ids=str)
def test_a_large_mean_a_constant_group_and_an_outlier_first(case, layout, device):
    arguments = case.arguments(device, torch.float32, DENSE[layout])
    values = arguments["input"].data
    values[0] += 1e4
    values[1], values[2, :, 0, 0] = 3.0, 1e5
    found = case.ours(**arguments, **case.keywords())
    exact = case.stock(**{k: v.double() for k, v in arguments.items()}, **case.keywords())
    torch.testing.assert_close(found[0].double(), exact[0], rtol=0, atol=1e-3)
    assert_close(found[1:], exact[1:].cpu())


@settings(max_examples=30)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=3), st.data())
def test_any_shape(device, plane, data):
    batch, groups, size = (data.draw(st.integers(1, most)) for most in (4, 6, 9))
    case = group((batch, groups * size, *plane), groups, eps=0.01, activation="silu")
    dtype, layout = (data.draw(st.sampled_from(some)) for some in (DTYPES, [*DENSE.values()]))
    check(case, device, dtype, layout)


class Block(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 1), NORMS[norm](), LAYERS[activation]()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


@every_norm
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu"])
def test_takes_its_residual_and_activation(norm, activation, layout, device):
    called, _ = compare(lambda: Block(norm, activation), device, DENSE[layout](image()))
    assert called["_group_norm_backward"] == 1
    ours, stock = (one.to(device) for one in pair(lambda: Block(norm, activation)))
    x, found = DENSE[layout](image()).to(device).requires_grad_(), []
    for model in (ours, stock):
        y = model(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        found.append(
            (y.is_contiguous(), torch.autograd.grad(slope.square().sum(), x), model.state_dict())
        )
    torch.testing.assert_close(*found)
    if x.is_contiguous():
        with stock_ops() as left:
            ours(x)
        assert not left.keys() & {"add", activation, "group_norm", "instance_norm"}


@every_norm
def test_the_backend_finds_it(norm, device):
    assert compare_compiled(lambda: Block(norm, "silu"), False, device)["_group_norm_backward"] == 1


@pytest.mark.parametrize("norm", ["group", "instance"])
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("has_reader", [False, True])
def test_autocast_gives_stocks_dtypes_and_strides(norm, layout, has_reader, device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 4, 3, bias=False), NORMS[norm](), nn.SiLU(), nn.Conv2d(4, 4, 3)]
    model = nn.Sequential(*layers[: 3 + has_reader]).bfloat16().double()
    x = DENSE[layout](noise(3, 4, 12, 12, seed=0).bfloat16().double())
    model = model if x.is_contiguous() else model.to(memory_format=torch.channels_last)
    called = compare_with_float64(model, x, device, torch.float32, torch.bfloat16)
    assert called["_group_norm_backward"] == 1


@pytest.mark.parametrize("name", ["AutoencoderKL", "UNet2DModel"])
def test_diffusers(name, device):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    options = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    ends = (
        ("DownEncoderBlock2D", "UpDecoderBlock2D")
        if name == "AutoencoderKL"
        else ("DownBlock2D", "UpBlock2D")
    )
    options |= {"down_block_types": ends[:1] * 2, "up_block_types": ends[1:] * 2}
    stock = getattr(diffusers, name)(**options).to(
        device, torch.float64, memory_format=torch.channels_last
    )
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    arguments = (
        channels_last(noise(2, 3, 16, 16, seed=0)).to(device),
        *[7] * (name == "UNet2DModel"),
    )
    found = []
    for model in (stock, ours):
        with kernel_ops() as called:
            y = model(*arguments).sample
        found.append((y, torch.autograd.grad(y.square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*found)
    assert called["_group_norm_forward"] == sum(
        isinstance(m, nn.GroupNorm) for m in stock.modules()
    )
    with stock_ops() as before:
        stock(*arguments)
    with stock_ops() as left:
        ours(*arguments)
    blocks = sum(type(one).__name__ == "ResnetBlock2D" for one in stock.modules())
    assert before["silu"] - left["silu"] >= 2 * blocks > 0


@pytest.mark.parametrize(
    "name, arguments", [("GroupNorm", (2, 4)), ("InstanceNorm2d", (4, 1e-3, 0.3, True, True))]
)
def test_our_layers_are_stocks_with_an_activation(name, arguments, device):
    ours = getattr(torch_ext.nn, name)(*arguments, activation="silu").to(device, torch.float64)
    stock = nn.Sequential(getattr(nn, name)(*arguments), nn.SiLU()).to(device, torch.float64)
    x = image().to(device)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.state_dict(), stock[0].state_dict())
    if name != "GroupNorm":
        torch.testing.assert_close(ours.eval()(x[0]), stock.eval()(x[0]))
    torch.testing.assert_close(step(torch_ext.revert(ours).train(), x), step(stock.train(), x))
    assert [type(one) for one in ours] == [type(one) for one in stock]


def test_messages():
    x, vector = torch.zeros(2, 4, 3), torch.zeros(4)
    calls = [
        lambda: group_norm(x, 3),
        lambda: group_norm(x, 2.0),
        lambda: group_norm(vector, 1),
        lambda: group_norm(x, 2, vector[:3]),
        lambda: group_norm(x, 2, activation="swish"),
        lambda: instance_norm(x[..., :1]),
        lambda: instance_norm(x, use_input_stats=False),
        lambda: instance_norm(x, vector, vector[:3]),
        lambda: torch_ext.nn.InstanceNorm3d(4)(x),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.group_norm: expected num_groups to divide the 4 channels of input, got 3
TypeError: torch_ext.group_norm: expected num_groups to be one integer, got 2.0
RuntimeError: torch_ext.group_norm: expected input of shape [N, C, ...], with N, C and a plane below 2^30, got [4]
RuntimeError: torch_ext.group_norm: expected weight of shape [4], got [3]
ValueError: torch_ext.group_norm: expected activation to be one of (None, 'relu', 'relu6', 'leaky_relu', 'silu', 'hardswish', 'gelu'), got 'swish'
ValueError: torch_ext.instance_norm: expected input of shape [N, C, ...] with more than one value in a plane, got [2, 4, 1]
TypeError: torch_ext.instance_norm: expected running_mean to be a tensor, got NoneType
RuntimeError: torch_ext.instance_norm: expected running_var to be floating and of shape [4], got torch.float32 and [3]
ValueError: torch_ext.instance_norm: expected input of 4 or 5 dimensions, got [2, 4, 3]""",
    )
