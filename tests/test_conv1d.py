"""What is peculiar to depthwise convolution of sequences."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_ext
from tests.cases.activation import ACTIVATIONS
from tests.cases.depthwise import conv1d
from tests.checks import DTYPES, H100, RTX_4090, assert_close, check, check_on_gpu, message_of
from tests.layouts import DENSE, LAYOUTS, poison
from torch_ext._ops.depthwise import plan
from torch_ext.functional import depthwise_conv1d
from torch_ext.nn import DepthwiseConv1d

pytestmark = pytest.mark.usefixtures("no_small_kernels")


@st.composite
def convolutions(draw):
    shape = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 3, 8])),
        draw(st.integers(1, 40) | st.integers(150, 1300)),
    )
    k, stride, dilation = (
        draw(st.integers(1, 36) | st.integers(37, 135)),
        *(draw(st.sampled_from([1, 1, 1, 2, 5])) for _ in range(2)),
    )
    padding = draw(
        st.integers(0, k + 1) | st.sampled_from(["causal", "same" if stride == 1 else 0])
    )
    assume(isinstance(padding, str) or shape[2] + 2 * padding > dilation * (k - 1))
    activation = draw(st.sampled_from([None, *ACTIVATIONS]))
    return conv1d(
        shape, k, stride=stride, padding=padding, dilation=dilation, activation=activation
    )


@given(
    case=convolutions(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from([*DENSE.values(), *LAYOUTS.values()]),
)
def test_any_convolution(case, dtype, layout, device):
    check(case, device, dtype, layout)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("k", [33, 48, 49, 64, 65, 127, 128, 129])
@pytest.mark.parametrize(
    "shape, padding, activation",
    [
        ((3, 8, 1531), "same", None),
        ((1, 3, 1100), "causal", "silu"),
        ((2, 3, 701), "valid", None),  # each sequence lies otherwise on the 16-byte grid
        ((5, 8, 67), "same", "gelu"),
        ((5, 8, 20), "causal", None),
    ],
    ids=str,
)
def test_long_filters(shape, padding, activation, k, dtype, device):
    check(conv1d(shape, k, padding=padding, activation=activation), device, dtype)


def test_plans_of_long_filters():
    lines = []
    for length, k in [(1000, 33), (1000, 128), (1000, 129), (64, 51), (63, 51)]:
        for dtype in (torch.bfloat16, torch.float32):
            x, weight = torch.empty(2, 8, length, dtype=dtype), torch.empty(8, 1, k, dtype=dtype)
            chosen = plan(x, weight, 1, "same", backward=True, limits=RTX_4090)
            assert chosen["shared_bytes"] <= RTX_4090[1]
            lines.append(f"{k} taps on {length}, {dtype}: {chosen['kernel']}")
    assert_expected_inline(
        "\n".join(lines),
        """\
33 taps on 1000, torch.bfloat16: conv1d_mma
33 taps on 1000, torch.float32: conv1d_fma
128 taps on 1000, torch.bfloat16: conv1d_mma
128 taps on 1000, torch.float32: conv1d_fma
129 taps on 1000, torch.bfloat16: direct_stride1
129 taps on 1000, torch.float32: direct_stride1
51 taps on 64, torch.bfloat16: conv1d_mma
51 taps on 64, torch.float32: conv1d_fma
51 taps on 63, torch.bfloat16: direct_stride1
51 taps on 63, torch.float32: direct_stride1""",
    )


@pytest.mark.parametrize("batch", [1, 8, 48, 80, 180])
def test_causal_kernels_cut_their_sequences_to_fit_the_workspace(batch):
    x = torch.empty_permuted((batch, 4096, 2048), (0, 2, 1), dtype=torch.bfloat16)
    chosen = plan(x, x.new_empty(4096, 1, 4), 1, "causal", backward=True, limits=H100)
    assert chosen["kernel"] == "conv1d_causal" and chosen["workspace_bytes"] <= 15e6


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("k, activation", [(4, "silu"), (31, None), (75, None)])
@pytest.mark.parametrize("position", [0, 400, 998])
def test_an_infinity_reaches_only_the_windows_that_hold_it(position, k, activation, layout, device):
    case = conv1d((2, 8, 999), k, padding="causal", activation=activation)
    arguments = case.arguments(device, torch.bfloat16, DENSE[layout])
    gradient = DENSE[layout](torch.ones_like(arguments["input"]))
    with torch.no_grad():
        arguments["input"][1, 1, position] = gradient[0, 1, position] = torch.inf
    output = case.ours(**arguments, **case.keywords())
    (grad_input,) = torch.autograd.grad(output, arguments["input"], gradient)
    after, before = (torch.zeros(2, 8, 999, dtype=torch.bool, device=device) for _ in range(2))
    after[1, 1, position : position + k] = before[0, 1, max(position - k + 1, 0) : position + 1] = (
        True
    )
    assert torch.equal(~output.isfinite(), after)
    assert torch.equal(~grad_input[0].isfinite(), before[0])


@pytest.mark.parametrize("of_out", LAYOUTS)
@pytest.mark.parametrize("of_input", DENSE)
def test_out_in_any_layout_leaves_its_gaps_alone(of_input, of_out, device):
    case = conv1d((2, 6, 701), 4, padding=3)
    arguments = case.arguments(device, torch.bfloat16, DENSE[of_input])
    with torch.no_grad():
        exact = case.stock(**{n: t.double() for n, t in arguments.items()}, padding=3)
        out = LAYOUTS[of_out](poison(arguments["input"], exact.shape))
        assert depthwise_conv1d(**arguments, padding=3, out=out) is out
    assert_close(out, exact)
    memory = out.new_empty(0).set_(out.untyped_storage())
    assert memory.isnan().sum() == memory.numel() - out.numel()


def test_a_cropped_and_transposed_sequence(device):
    def cropped(tensor):
        return poison(tensor, [2, 64, 50])[..., :42].transpose(1, 2).copy_(tensor)

    check(conv1d((2, 42, 64), 4, padding="causal"), device, torch.bfloat16, cropped)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("k, padding", [(4, "causal"), (4, 3), (31, "same"), (51, "same")])
def test_sizes_that_fill_the_gpu(k, padding, layout):
    check_on_gpu(conv1d((24, 512, 1000), k, padding=padding), torch.bfloat16, DENSE[layout])


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("k, dilation", [(4, 1), (9, 1), (3, 4)])
def test_over_two_billion_elements(k, dilation, layout):
    order = (0, 1, 2) if layout == "contiguous" else (0, 2, 1)
    x = torch.empty_permuted((33, 64, 2**20), order, dtype=torch.half, device="cuda")
    weight = torch.randn(64, 1, k, dtype=torch.half, device="cuda")
    y = depthwise_conv1d(x.normal_().requires_grad_(), weight, None, 1, "causal", dilation)
    tail = x[-1:].detach().float().contiguous().requires_grad_()
    exact = F.conv1d(F.pad(tail, ((k - 1) * dilation, 0)), weight.float(), None, 1, 0, dilation, 64)
    assert_close(y[-1:], exact)
    found, expected = torch.autograd.grad([y, exact], [x, tail], [y, y[-1:].float()])
    assert_close(found[-1:], expected)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_layer_and_accelerate(mode, device):
    options = {
        "stride": 2,
        "dilation": 2,
        "padding_mode": mode,
        "device": device,
        "dtype": torch.float64,
    }
    stock = torch.nn.Conv1d(4, 8, 3, padding=3, groups=4, **options)
    x = torch.randn(2, 4, 20, device=device, dtype=torch.float64)
    causal = DepthwiseConv1d(4, 3, padding="causal", multiplier=2, activation="silu", **options)
    causal.load_state_dict(stock.state_dict())
    padded = F.pad(x, (4, 0), "constant" if mode == "zeros" else mode)
    assert_close(causal(x), F.silu(F.conv1d(padded, stock.weight, stock.bias, 2, 0, 2, 4)))
    expected = stock(x)
    assert type(torch_ext.accelerate(stock)) is DepthwiseConv1d
    assert_close(stock(x), expected)
    assert type(torch_ext.accelerate(torch.nn.Conv1d(4, 4, 3, groups=2))) is torch.nn.Conv1d


def test_error_messages():
    x, w, out = torch.ones(2, 4, 5), torch.ones(4, 1, 3), torch.zeros(2, 4, 4)
    calls = [
        lambda: depthwise_conv1d(x[None], w),
        lambda: depthwise_conv1d(x, w[:, 0]),
        lambda: depthwise_conv1d(x, w.half()),
        lambda: depthwise_conv1d(x, w, torch.ones(3)),
        lambda: depthwise_conv1d(x, w, stride=(1, 1)),
        lambda: depthwise_conv1d(x, w, stride=0),
        lambda: depthwise_conv1d(x, w, stride=2, padding="same"),
        lambda: depthwise_conv1d(x, w, padding="left"),
        lambda: depthwise_conv1d(x, w, dilation=3),
        lambda: depthwise_conv1d(x, w, out=out),
        lambda: DepthwiseConv1d(8, 3)(x),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.depthwise_conv1d: expected input of shape [N, C, L] or [C, L], got [1, 2, 4, 5]
RuntimeError: torch_ext.depthwise_conv1d: expected weight of shape [a multiple of the input's 4 channels, 1, K], got [4, 3]
RuntimeError: torch_ext.depthwise_conv1d: expected weight to be float32 like input, got float16
RuntimeError: torch_ext.depthwise_conv1d: expected bias of shape [4], got [3]
TypeError: torch_ext.depthwise_conv1d: expected stride to be one integer, got (1, 1)
RuntimeError: torch_ext.depthwise_conv1d: expected stride along the length from 1 to 2^30 - 1, got 0
RuntimeError: torch_ext.depthwise_conv1d: expected stride 1 with padding='same', got (2,)
ValueError: torch_ext.depthwise_conv1d: expected padding to be numbers, 'same', 'valid' or 'causal', got 'left'
RuntimeError: torch_ext.depthwise_conv1d: expected a padded input length of at least 7, which the dilated filter spans, got 5
RuntimeError: torch_ext.depthwise_conv1d: expected out of shape [2, 4, 3], got [2, 4, 4]
RuntimeError: torch_ext.nn.DepthwiseConv1d: expected input with 8 channels, got shape [2, 4, 5]""",
    )
    assert not out.any()
