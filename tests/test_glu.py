"""What is peculiar to the gated convolution."""

import copy
import pickle
import runpy

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_ext
from tests.cases.glu import glu
from tests.checks import DTYPES, assert_close, check, check_on_gpu, message_of
from tests.layouts import DENSE, LAYOUTS
from torch_ext.functional import depthwise_conv2d_glu
from torch_ext.nn import DepthwiseConv2dGLU


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    activations=st.tuples(*[st.sampled_from([None, "silu", "gelu"])] * 2),
    interleaved=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from([*DENSE.values(), *LAYOUTS.values()]),
)
def test_any_block(sizes, padding, activations, interleaved, dtype, layout, device):
    batch, pairs, *plane = sizes
    assume(all(size + 2 * pad >= 3 for size, pad in zip(plane, padding, strict=True)))
    options = dict(zip(("input_activation", "gate"), activations, strict=True))
    case = glu((batch, 2 * pairs, *plane), padding=padding, interleaved=interleaved, **options)
    check(case, device, dtype, layout)


@pytest.mark.parametrize("layout", DENSE)
def test_a_nan_reaches_only_its_windows_in_its_own_pair(layout, device):
    arguments = glu((1, 8, 9, 9)).arguments(device, torch.bfloat16, DENSE[layout])
    with torch.no_grad():
        arguments["input"][0, 5, 4, 0] = torch.nan
    expected = torch.zeros(1, 4, 9, 9, dtype=torch.bool, device=device)
    expected[0, 1, 3:6, :2] = True
    assert torch.equal(depthwise_conv2d_glu(**arguments, input_activation="silu").isnan(), expected)


@pytest.mark.parametrize("shape", [(70000, 2, 3, 3), (2, 70000, 3, 3), (1, 2, 70000, 3)], ids=str)
def test_beyond_the_grid_limits(shape, device):
    case = glu(shape)
    arguments = case.arguments(device, torch.float32)
    assert_close(case.ours(**arguments), case.stock(**arguments))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
def test_sizes_that_fill_the_gpu(layout):
    check_on_gpu(glu((8, 1120, 32, 32), input_activation="silu"), torch.float32, DENSE[layout])


def test_layer(device):
    stock = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8, device=device)
    layer = DepthwiseConv2dGLU(
        8, input_activation="relu", gate="gelu", interleaved=True, device=device
    )
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(2, 8, 5, 6, device=device)
    both = stock.double()(x.double().relu())
    assert_close(layer(x), both[:, 0::2] * torch.nn.functional.gelu(both[:, 1::2]))
    assert_expected_inline(
        repr(layer),
        """DepthwiseConv2dGLU(8, 8, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), groups=8, input_activation='relu', gate='gelu', interleaved=True)""",
    )


@pytest.mark.parametrize(
    "options", [{}, {"norm_type": "rms_norm"}, {"residual_connection": False}], ids=str
)
def test_accelerate_fuses_diffusers_block_unless_it_is_watched(options):
    sana = pytest.importorskip("diffusers.models.transformers.sana_transformer")
    stock, x = sana.GLUMBConv(8, 8, **options), torch.randn(2, 8, 6, 6)
    ours = pickle.loads(
        pickle.dumps(torch_ext.accelerate(torch_ext.accelerate(copy.deepcopy(stock))))
    )
    assert isinstance(ours, sana.GLUMBConv) and list(ours.state_dict()) == list(stock.state_dict())

    def is_fused():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = [
                torch.autograd.grad(m(x).sin().sum(), list(m.parameters())) for m in (ours, stock)
            ]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
        return any(event.name == "torch_ext::_glu" for event in profile.events())

    assert is_fused()
    torch.testing.assert_close(
        torch.compile(ours, fullgraph=True, backend="aot_eager")(x), stock(x)
    )
    for watched in (ours.conv_depth, ours.nonlinearity):
        with watched.register_forward_hook(lambda *_: None):
            assert not is_fused()


def test_example(capsys):
    pytest.importorskip("diffusers")
    runpy.run_module("examples.sana_block", run_name="__main__")
    assert capsys.readouterr().out.count("of diffusers") == 2


def test_error_messages():
    x, w = torch.ones(2, 4, 5, 5), torch.ones(4, 1, 3, 3)
    calls = [
        lambda: depthwise_conv2d_glu(x[:, :3], w[:3]),
        lambda: depthwise_conv2d_glu(x[0, 0], w),
        lambda: depthwise_conv2d_glu(x, torch.ones(4, 1, 5, 5)),
        lambda: depthwise_conv2d_glu(x, w.double()),
        lambda: depthwise_conv2d_glu(x, None),
        lambda: depthwise_conv2d_glu(x, w, torch.ones(2)),
        lambda: depthwise_conv2d_glu(x, w, padding=-1),
        lambda: depthwise_conv2d_glu(x, w, padding="causal"),
        lambda: depthwise_conv2d_glu(x[..., :2], w, padding=0),
        lambda: depthwise_conv2d_glu(x, w, gate="sigmoid"),
        lambda: DepthwiseConv2dGLU(7),
        lambda: DepthwiseConv2dGLU(8, 5),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.depthwise_conv2d_glu: expected input of shape [N, C, H, W] or [C, H, W], with an even C and each under 2^29, got [2, 3, 5, 5]
RuntimeError: torch_ext.depthwise_conv2d_glu: expected input of shape [N, C, H, W] or [C, H, W], with an even C and each under 2^29, got [5, 5]
RuntimeError: torch_ext.depthwise_conv2d_glu: expected weight of shape [4, 1, 3, 3], got [4, 1, 5, 5]
RuntimeError: torch_ext.depthwise_conv2d_glu: expected weight to be float32 like input, got float64
TypeError: torch_ext.depthwise_conv2d_glu: expected weight to be a tensor, got NoneType
RuntimeError: torch_ext.depthwise_conv2d_glu: expected bias of shape [4], got [2]
RuntimeError: torch_ext.depthwise_conv2d_glu: expected padding of two numbers from 0 to 2^29 - 1, got [-1, -1]
TypeError: torch_ext.depthwise_conv2d_glu: expected padding to be one or two integers, got 'causal'
RuntimeError: torch_ext.depthwise_conv2d_glu: expected input that is 3x3 or larger once padded by [0, 0], got [2, 4, 5, 2]
ValueError: torch_ext.depthwise_conv2d_glu: expected gate to be one of (None, 'relu', 'relu6', 'leaky_relu', 'silu', 'hardswish', 'gelu'), got 'sigmoid'
ValueError: torch_ext.nn.DepthwiseConv2dGLU: expected an even number of channels, got 7
ValueError: torch_ext.nn.DepthwiseConv2dGLU: expected kernel_size 3, got 5""",
    )
