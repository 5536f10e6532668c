"""What is peculiar to the convolution and the pooling of volumes, and where they are found."""

import copy

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_ext
from tests.cases.depthwise3d import STRIDES, conv3d
from tests.cases.pool import adaptive, pool
from tests.checks import DTYPES, check, kernel_ops, message_of, noise, stock_ops
from tests.layouts import DENSE, channels_last
from torch_ext import functional
from torch_ext.functional import adaptive_avg_pool3d, avg_pool3d, depthwise_conv3d

dtypes, layouts = st.sampled_from(DTYPES), st.sampled_from([*DENSE.values()])


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@settings(max_examples=60)
@given(
    triples(1, 20), st.sampled_from([3, 5]), st.sampled_from(STRIDES), dtypes, layouts, st.data()
)
def test_any_shape_with_a_cubic_filter(device, sizes, k, stride, dtype, layout, data):
    padding = tuple(data.draw(st.integers(max(k - size + 1, 0) // 2, k // 2)) for size in sizes)
    shape = data.draw(st.integers(1, 3)), data.draw(st.integers(2, 9)), *sizes
    check(conv3d(shape, k, stride=stride, padding=padding), device, dtype, layout)


@settings(max_examples=40)
@given(triples(1, 4), triples(1, 3), triples(0, 3), triples(1, 2), triples(0, 6), dtypes, layouts)
def test_any_filter(device, k, stride, padding, dilation, spare, dtype, layout):
    sizes = (
        step * (taps - 1) + 1 + more for taps, step, more in zip(k, dilation, spare, strict=True)
    )
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    check(conv3d((2, 3, *sizes), k, multiplier=1 + spare[0] % 2, **window), device, dtype, layout)


@settings(max_examples=60)
@given(triples(1, 4), triples(1, 3), triples(4, 9), st.booleans(), st.booleans(), dtypes, layouts)
def test_any_pooling(device, k, stride, sizes, pads, counts, dtype, layout):
    padding = tuple(size // 2 * pads for size in k)
    options = {"count_include_pad": counts, "ceil_mode": sizes[0] % 2 == 0}
    check(pool((2, 8, *sizes), k, stride, padding, **options), device, dtype, layout)
    check(adaptive((2, 6, *sizes), k), device, dtype, layout)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "case", [conv3d((2, 4, 7, 8, 10), k, padding=1) for k in (3, 5, 2)], ids=str
)
def test_an_infinity_reaches_only_its_windows(case, layout, device):
    arguments = case.arguments(device, torch.bfloat16, DENSE[layout])
    arguments["input"].data[0, 1, 0, 7, 9] = arguments["input"].data[1, 2, 3, 3, 3] = torch.inf
    exact = case.stock(**{k: v.double().cpu() for k, v in arguments.items()}, **case.keywords())
    assert torch.equal(case.ours(**arguments, **case.keywords()).isfinite().cpu(), exact.isfinite())


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "k, family",
    [(3, "volume_walk"), (7, "volume_generic"), ((1, 3, 3), "direct"), ((5, 1, 1), "direct")],
)
def test_flat_filters_take_the_kernels_of_images(k, family, layout, capsys):
    layer = nn.Conv3d(8, 8, k, padding="same", groups=8).cuda()
    torch_ext.explain(layer, DENSE[layout](torch.randn(2, 8, 6, 6, 6, device="cuda")))
    assert family in capsys.readouterr().out


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("name", ["depthwise_conv3d", "avg_pool3d", "adaptive_avg_pool3d"])
def test_out_may_have_any_strides(name, layout, device):
    x = DENSE[layout](noise(2, 4, 5, 6, 7, seed=0).to(device))
    other = noise(4, 1, 3, 3, 3, seed=1).to(device) if "conv" in name else 2
    expected = getattr(functional, name)(x, other)
    buffer = x.new_zeros(*expected.shape, 2)
    getattr(functional, name)(x, other, out=buffer[..., 1])
    assert torch.equal(buffer[..., 1], expected) and not buffer[..., 0].any()


class MedNeXtBlock(nn.Module):
    def __init__(self, width=4, k=3, stride=1):
        super().__init__()
        self.conv = nn.Conv3d(width, width, k, stride, k // 2, groups=width)
        self.norm = nn.GroupNorm(width, width)
        self.mlp = nn.Sequential(nn.Conv3d(width, 8, 1), nn.GELU(), nn.Conv3d(8, width, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.AvgPool3d(stride)

    def forward(self, x):
        return self.shortcut(x) + self.mlp(self.norm(self.conv(x)))


def mednext():
    return nn.Sequential(
        MedNeXtBlock(), MedNeXtBlock(k=5, stride=2), nn.AdaptiveAvgPool3d((2, 1, None))
    )


def monai_network(name):
    nets = pytest.importorskip("monai.networks.nets")
    if name == "UNet":
        return nets.UNet(3, 4, 2, (4, 8, 8), (2, 2), num_res_units=2)
    if name == "DynUNet":
        return nets.DynUNet(3, 4, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 8, 8], res_block=True)
    return nets.MedNeXt(
        3, 4, 4, 2, 2, 2, 2, 3, blocks_down=(1,), blocks_bottleneck=1, blocks_up=(1,)
    )


def results_of(model, x):
    with kernel_ops() as called:
        y = model(x)
    gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()], allow_unused=True)
    return (y, y.stride(), gradients), called


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("name", ["blocks", "UNet", "DynUNet", "MedNeXt"])
def test_real_networks_match_stock_in_float64(name, layout, device):
    torch.manual_seed(0)
    stock = (mednext() if name == "blocks" else monai_network(name)).to(device, torch.float64)
    if layout == "channels_last":
        stock.to(memory_format=torch.channels_last_3d)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    x = DENSE[layout](noise(2, 4, 8, 8, 8, seed=0)).to(device).requires_grad_()
    (expected, _), (found, called) = results_of(stock, x), results_of(ours, x)
    torch.testing.assert_close(found, expected)
    layers = [*stock.modules()]
    assert [type(one) for one in ours.modules()] == [type(one) for one in layers]
    norms = sum(isinstance(one, (nn.GroupNorm, nn.InstanceNorm3d)) for one in layers)
    depthwise, transposed = (
        sum(type(one) is kind and one.groups > 1 for one in layers)
        for kind in (nn.Conv3d, nn.ConvTranspose3d)
    )
    assert called["_group_norm_forward"] == norms > 0
    assert called["_depthwise3d_forward"] == depthwise
    assert called["_depthwise3d_backward"] == transposed == (name == "MedNeXt")
    assert called["_pool"] == 2 * (name == "blocks")


@pytest.mark.parametrize("layout", DENSE)
def test_autocast_gives_stocks_dtypes_and_strides(layout, device):
    torch.manual_seed(0)
    x = DENSE[layout](noise(2, 4, 8, 8, 8, seed=0)).to(device, torch.bfloat16)
    for stock in (nn.Conv3d(4, 4, 3, groups=4), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(2)):
        ours = torch_ext.accelerate(copy.deepcopy(stock.to(device)))
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(ours(x), stock(x), check_stride=True, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("layout", DENSE)
def test_the_backend_finds_them(layout, device):
    torch.manual_seed(0)
    torch.compiler.reset()
    stock = mednext().to(device, torch.float64)
    ours = torch.compile(copy.deepcopy(stock), backend="torch_ext", fullgraph=True)
    x = DENSE[layout](noise(2, 4, 8, 8, 8, seed=0)).to(device).requires_grad_()
    ours(x)
    (expected, _), (found, called) = results_of(stock, x), results_of(ours, x)
    torch.testing.assert_close(found[::2], expected[::2])
    assert (called["_depthwise3d_forward"], called["_pool"]) == (2, 1)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_our_layer_is_stocks_with_an_activation(mode, device):
    window = {"kernel_size": 3, "stride": (1, 2, 2), "padding": 1, "padding_mode": mode}
    ours = torch_ext.nn.DepthwiseConv3d(4, **window, multiplier=2, activation="gelu")
    stock = nn.Sequential(nn.Conv3d(4, 8, **window, groups=4), nn.GELU())
    stock[0].load_state_dict(ours.state_dict())
    ours, stock = (one.to(device, torch.float64) for one in (ours, stock))
    x = channels_last(noise(2, 4, 4, 5, 6, seed=0)).to(device)
    with stock_ops() as left:
        torch.testing.assert_close(ours(x[0]), stock(x[0]))
    assert left["conv3d"] == 1
    torch.testing.assert_close(torch_ext.revert(ours)(x), stock(x))
    assert [type(one) for one in ours] == [type(one) for one in stock]


def test_messages():
    x, weight = torch.zeros(2, 4, 3, 5, 5), torch.zeros(4, 1, 3, 3, 3)
    calls = [
        lambda: depthwise_conv3d(x[0, 0], weight),
        lambda: depthwise_conv3d(x, weight[..., 0]),
        lambda: depthwise_conv3d(x, weight, stride=(1, 2)),
        lambda: depthwise_conv3d(x, weight, dilation=2),
        lambda: depthwise_conv3d(x, weight, padding="causal"),
        lambda: depthwise_conv3d(x, weight, weight[0, 0, 0, 0]),
        lambda: depthwise_conv3d(x, weight, padding=2**12),
        lambda: depthwise_conv3d(x, weight, out=x),
        lambda: torch_ext.nn.DepthwiseConv3d(2, 3)(x),
        lambda: avg_pool3d(x[0, 0], 2),
        lambda: avg_pool3d(x, 4),
        lambda: avg_pool3d(x.long(), 2),
        lambda: adaptive_avg_pool3d(x, (1, 1)),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.depthwise_conv3d: expected input of shape [N, C, D, H, W] or [C, D, H, W], got [3, 5, 5]
RuntimeError: torch_ext.depthwise_conv3d: expected weight of shape [a multiple of the input's 4 channels, 1, kD, kH, kW], got [4, 1, 3, 3]
TypeError: torch_ext.depthwise_conv3d: expected stride to be one or three integers, got (1, 2)
RuntimeError: torch_ext.depthwise_conv3d: expected a padded input depth of at least 5, which the dilated filter spans, got 3
ValueError: torch_ext.depthwise_conv3d: expected padding to be numbers, 'same' or 'valid', got 'causal'
RuntimeError: torch_ext.depthwise_conv3d: expected bias of shape [4], got [3]
RuntimeError: torch_ext.depthwise_conv3d: expected volumes of under 2^30 voxels, got input [2, 4, 3, 5, 5] and output [2, 4, 8193, 8195, 8195]
RuntimeError: torch_ext.depthwise_conv3d: expected out of shape [2, 4, 1, 3, 3], got [2, 4, 3, 5, 5]
RuntimeError: torch_ext.nn.DepthwiseConv3d: expected input with 2 channels, got shape [2, 4, 3, 5, 5]
RuntimeError: torch_ext.avg_pool3d: expected input of shape [N, C, D, H, W] or [C, D, H, W], with D, H, W from 1 to 2^30 - 1, got [3, 5, 5]
RuntimeError: torch_ext.avg_pool3d: expected a kernel_size that fits the padded input, [3, 5, 5], got [4, 4, 4]
RuntimeError: torch_ext.avg_pool3d: expected input to be float16, bfloat16, float32 or float64, got int64
TypeError: torch_ext.adaptive_avg_pool3d: expected output_size to be one or three integers, got (1, 1)""",
    )
