"""What is peculiar to depthwise convolution."""

import copy
import functools
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from tests.cases.depthwise import SMALL_MAPS, TUNED, TYPICAL, Depthwise, DepthwiseByDefinition, conv
from tests.checks import (
    DTYPES,
    H100,
    RTX_4090,
    assert_close,
    check,
    check_on_gpu,
    copies,
    message_of,
    results,
    short,
    upstream_gradient,
)
from tests.layouts import DENSE, LAYOUTS, channels_last
from torch_ext._ops import depthwise, depthwise_kernels
from torch_ext.functional import depthwise_conv2d
from torch_ext.nn import DepthwiseConv2d

pytestmark = pytest.mark.usefixtures("no_small_kernels")


@st.composite
def tuned_cases(draw):
    k = draw(st.sampled_from([3, 5, 7]))
    padding = draw(st.tuples(*[st.integers(0, k // 2)] * 2))
    size = [draw(st.integers(k - 2 * pad, 40)) for pad in padding]
    shape = (draw(st.integers(1, 6)), draw(st.sampled_from([1, 2, 5, 8, 18, 40])), *size)
    return conv(shape, k, stride=draw(st.integers(1, 2)), padding=padding)


@st.composite
def general_cases(draw):
    k, stride, dilation = (draw(st.tuples(*[st.integers(1, most)] * 2)) for most in (5, 4, 3))
    padding = draw(st.tuples(*[st.integers(0, 5)] * 2))
    size = [
        max(1, d * (f - 1) + 1 - 2 * p) + draw(st.integers(0, 12))
        for f, d, p in zip(k, dilation, padding, strict=True)
    ]
    shape = (draw(st.integers(1, 5)), draw(st.integers(1, 10)), *size)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return conv(shape, k, multiplier=draw(st.integers(1, 3)), **options)


@pytest.mark.parametrize("cases", [tuned_cases, general_cases])
@pytest.mark.parametrize("layout", [*DENSE, "channel_slice", "cropped"])
@given(data=st.data())
def test_random_shapes(cases, layout, device, data):
    check(data.draw(cases()), device, data.draw(st.sampled_from(DTYPES)), LAYOUTS[layout])


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", [(70000, 2, 3, 3), (2, 70000, 3, 3), (1, 2, 70000, 3)], ids=str)
def test_one_long_axis(shape, layout, device):
    for k, dtype in [(3, torch.float32), (3, torch.bfloat16), (2, torch.float32)]:
        check(
            DepthwiseByDefinition(shape, {"k": k, "padding": k // 2}), device, dtype, DENSE[layout]
        )


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(("k", "stride"), [(k, s) for k in (3, 5, 7) for s in (1, 2)])
def test_blocks_that_walk_many_images(k, stride, layout):
    for dtype in (torch.float16, torch.float32):
        for shape in [(96, 136, 14, 14), (12, 72, 57, 56)]:
            check_on_gpu(conv(shape, k, stride=stride, padding=k // 2), dtype, DENSE[layout])


@pytest.mark.cuda
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("shape", "k"), [((33, 64, 1024, 1024), 3), ((130, 64, 512, 512), 7)])
def test_over_two_billion_elements(shape, k, memory_format):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    case = conv((1, *shape[1:]), k, padding=k // 2)
    x = torch.empty(shape, device="cuda", dtype=torch.float16, memory_format=memory_format)
    weight = torch.randn(shape[1], 1, k, k, device="cuda", dtype=torch.float16)
    gradient = torch.zeros_like(x.normal_())
    gradient[-1].normal_()
    arguments = {"input": x.requires_grad_(), "weight": weight.requires_grad_()}
    found = results(case, case.ours, arguments, gradient)
    last = copies({"input": x[-1:], "weight": weight}, "cuda", torch.float64)
    for name, exact in results(case, case.stock, last, gradient[-1:].double()).items():
        assert_close(found[name][-len(exact) :, :, -8:], exact[:, :, -8:], name=name)


def test_size_one_dimensions_with_odd_strides(device):
    def strided(*strides):
        return lambda tensor: tensor.as_strided(tensor.shape, strides)

    layouts = {"input": strided(6, 1, 384, 1), "grad_output": strided(6, 1, 6, 6)}
    check(conv((64, 6, 1, 1), 3, padding=1), device, torch.bfloat16, layouts)


@pytest.mark.parametrize("case", SMALL_MAPS, ids=str)
def test_small_maps_with_pixels_on_four_byte_boundaries(case, device):
    def shifted(tensor):
        wider = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 2, 2), value=torch.nan)
        return channels_last(wider)[:, 2:-2]

    check(case, device, torch.bfloat16, shifted)
    x, weight = (case.tensors()[name].bfloat16() for name in ("input", "weight"))
    plan = functools.partial(depthwise.plan, weight=weight, padding="same", limits=H100)
    assert plan(shifted(x))["kernel"] == "nhwc_small_map_mma"
    assert plan(shifted(x), backward=True) == plan(channels_last(x), backward=True)


def test_odd_strides(device):
    def transposed_crop(tensor):
        return tensor.new_zeros(2, 64, 50)[..., :42].transpose(1, 2)[:, :, None].copy_(tensor)

    check(conv((2, 42, 1, 64), 3, padding=1), device, torch.bfloat16, transposed_crop)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "case", [*TUNED[:12], *(conv((3, 8, 9, width), 7, padding=3) for width in (14, 20))], ids=str
)
def test_non_finite_values_stay_in_their_windows(case, layout, device):
    arguments = case.arguments(device, torch.bfloat16, DENSE[layout])
    gradient = upstream_gradient(case, arguments).bfloat16()
    for tensor in (arguments["input"].data, gradient):
        tensor[0, 1, -1, -1], tensor[1, 4, 0, 0], tensor[2, 4, 3, 2] = (
            torch.inf,
            torch.nan,
            -torch.inf,
        )
    exact = results(case, case.stock, copies(arguments, "cpu", torch.float64), gradient.double())
    found = results(case, case.ours, arguments, DENSE[layout](gradient.to(device)))
    for name in ("output", "grad_input", "grad_bias"):
        assert_close(found[name], exact[name], name=name)
    clean = [0, 2, 3, 5]
    assert_close(found["grad_weight"][clean], exact["grad_weight"][clean])
    assert not any(found["grad_weight"][channel].isfinite().all() for channel in (1, 4))


@pytest.mark.parametrize("case", TYPICAL, ids=str)
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("out_layout", LAYOUTS)
@torch.no_grad()
def test_out(case, layout, out_layout, device):
    arguments = case.arguments(device, torch.float16, DENSE[layout])
    exact = case.stock(**copies(arguments, "cpu", torch.float64), **case.keywords())
    out = LAYOUTS[out_layout](torch.full_like(exact, torch.nan).to(device, torch.float16))
    version = out._version
    assert case.ours(**arguments, **case.keywords(), out=out) is out
    assert_close(out, exact)
    assert out._version > version
    storage = out.new_empty(0).set_(out.untyped_storage())
    assert storage.isfinite().sum() == out.numel()


@pytest.mark.parametrize("compiled", [False, True])
def test_nhwc_buffers_through_views(compiled, device):
    image, weight = torch.randn(2, 9, 9, 16, device=device), torch.randn(16, 3, 3, 1, device=device)
    buffer = torch.full_like(image, torch.nan)
    views = [tensor.permute(0, 3, 1, 2) for tensor in (image, weight, buffer)]
    function = torch.compile(depthwise_conv2d, fullgraph=True) if compiled else depthwise_conv2d
    function(*views[:2], padding=1, out=views[2])
    assert_close(views[2], Depthwise.stock(views[0].double(), views[1].double(), padding=1))


@pytest.mark.parametrize("layout", DENSE)
def test_out_may_be_the_other_half_of_the_inputs_buffer(layout, device):
    left, right = DENSE[layout](torch.randn(2, 16, 5, 5, device=device)).chunk(2, dim=1)
    weight = torch.randn(8, 1, 3, 3, device=device)
    depthwise_conv2d(left, weight, padding=1, out=right)
    assert_close(right, Depthwise.stock(left.double(), weight.double(), padding=1))


def test_backward_into_the_callers_memory(device):
    case = TYPICAL[0]
    arguments = case.arguments(device, torch.float32, channels_last)
    gradient = channels_last(upstream_gradient(case, arguments).to(device, torch.float32))
    expected = results(case, case.ours, arguments, gradient)
    x, weight, _ = tensors = [t.detach() for t in arguments.values()]
    outs = [torch.full_like(t, torch.nan) for t in tensors]
    size = depthwise.plan(x, weight, padding=1, backward=True)["workspace_bytes"]
    workspace = torch.full((size,), 255, dtype=torch.uint8, device=device)
    with pytest.raises(RuntimeError, match=f"expected workspace to be {size} or more"):
        depthwise_kernels.backward_out(gradient, x, weight, [1] * 8, *outs, workspace[:-1])
    assert all(out.isnan().all() for out in outs)
    depthwise_kernels.backward_out(gradient, x, weight, [1] * 8, *outs, workspace)
    torch.testing.assert_close(outs, [expected[f"grad_{n}"] for n in arguments], rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "reversed_axes"])
@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (2, 1, 5, 7), (2, 8, 1, 1)], ids=str)
def test_kernel_ops_agree_with_their_fakes(shape, layout, device):
    tensors = conv(shape, 3).tensors().values()
    x, weight, bias = (LAYOUTS[layout](t.to(device, torch.float32)) for t in tensors)
    ops, window = torch.ops.torch_ext, [1, 1, 2, 2, 2, 2, 1, 1]
    y = ops._depthwise_forward(x, weight, bias, window, 0, 0.0)
    for op, arguments in [
        (ops._depthwise_forward, (x, weight, bias, window, 0, 0.0)),
        (ops._depthwise_forward_out, (x, weight, bias, window, 0, 0.0, y)),
        (ops._depthwise_backward, (y, x, weight, bias, window, True, True)),
        (ops._depthwise_backward, (y, x, weight, None, window, False, True)),
        (ops._activation_backward, (x, x, 1, 0.0)),
    ]:
        report = torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
        assert set(report.values()) == {"SUCCESS"}


def test_error_messages():
    x, w, out = torch.ones(2, 4, 5, 5), torch.ones(4, 1, 3, 3), torch.zeros(2, 4, 3, 3)
    calls = [
        lambda: depthwise_conv2d(x.tolist(), w),
        lambda: depthwise_conv2d(x[0, 0], w),
        lambda: depthwise_conv2d(x[:, :0], w),
        lambda: depthwise_conv2d(x[:, :, :0], w, padding=2),
        lambda: depthwise_conv2d(x, w[:3], out=out),
        lambda: depthwise_conv2d(x, w.expand(4, 4, 3, 3), out=out),
        lambda: depthwise_conv2d(x, w, torch.ones(5), out=out),
        lambda: depthwise_conv2d(x.long(), w.long()),
        lambda: depthwise_conv2d(x.half(), w),
        lambda: depthwise_conv2d(x, w, torch.ones(4).double(), out=out),
        lambda: depthwise_conv2d(x, w.to("meta"), out=out),
        lambda: depthwise_conv2d(x, w, stride=0, out=out),
        lambda: depthwise_conv2d(x, w, stride=1.5),
        lambda: depthwise_conv2d(x, w, padding=(0, -1)),
        lambda: depthwise_conv2d(x, w, padding=(1, 1, 1)),
        lambda: depthwise_conv2d(x, w, padding=2**40),
        lambda: depthwise_conv2d(x, w, padding="full"),
        lambda: depthwise_conv2d(x, w, stride=2, padding="same"),
        lambda: depthwise_conv2d(x, w, dilation=3),
        lambda: depthwise_conv2d(x, w, activation="tanh", out=out),
        lambda: depthwise_conv2d(x, w, out=out[:1]),
        lambda: depthwise_conv2d(x, w, out=out.double()),
        lambda: depthwise_conv2d(x, w, out=out[:1].expand(2, 4, 3, 3)),
        lambda: depthwise_conv2d(x, w, out=x[..., 2:, 2:]),
        lambda: depthwise_conv2d(x, w.clone().requires_grad_(), out=out),
        lambda: DepthwiseConv2d(8, 3)(x),
        lambda: DepthwiseConv2d(4, 3, multiplier=0),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
TypeError: torch_ext.depthwise_conv2d: expected input to be a tensor, got list
RuntimeError: torch_ext.depthwise_conv2d: expected input of shape [N, C, H, W] or [C, H, W], got [5, 5]
RuntimeError: torch_ext.depthwise_conv2d: expected input with 1 to 2^30 - 1 channels and under 2^30 images, got [2, 0, 5, 5]
RuntimeError: torch_ext.depthwise_conv2d: expected input height from 1 to 2^30 - 1, got 0
RuntimeError: torch_ext.depthwise_conv2d: expected weight of shape [a multiple of the input's 4 channels, 1, kH, kW], got [3, 1, 3, 3]
RuntimeError: torch_ext.depthwise_conv2d: expected weight of shape [a multiple of the input's 4 channels, 1, kH, kW], got [4, 4, 3, 3]
RuntimeError: torch_ext.depthwise_conv2d: expected bias of shape [4], got [5]
RuntimeError: torch_ext.depthwise_conv2d: expected input to be float16, bfloat16, float32 or float64, got int64
RuntimeError: torch_ext.depthwise_conv2d: expected weight to be float16 like input, got float32
RuntimeError: torch_ext.depthwise_conv2d: expected bias to be float32 like input, got float64
RuntimeError: torch_ext.depthwise_conv2d: expected all tensors on one device, got cpu and meta
RuntimeError: torch_ext.depthwise_conv2d: expected stride along the height from 1 to 2^30 - 1, got 0
TypeError: torch_ext.depthwise_conv2d: expected stride to be one or two integers, got 1.5
RuntimeError: torch_ext.depthwise_conv2d: expected padding along the width from 0 to 2^30 - 1, got -1
TypeError: torch_ext.depthwise_conv2d: expected padding to be one or two integers, got (1, 1, 1)
RuntimeError: torch_ext.depthwise_conv2d: expected padding along the height from 0 to 2^30 - 1, got 1099511627776
ValueError: torch_ext.depthwise_conv2d: expected padding to be numbers, 'same' or 'valid', got 'full'
RuntimeError: torch_ext.depthwise_conv2d: expected stride 1 with padding='same', got (2, 2)
RuntimeError: torch_ext.depthwise_conv2d: expected a padded input height of at least 7, which the dilated filter spans, got 5
ValueError: torch_ext.depthwise_conv2d: expected activation to be one of (None, 'relu', 'relu6', 'leaky_relu', 'silu', 'hardswish', 'gelu'), got 'tanh'
RuntimeError: torch_ext.depthwise_conv2d: expected out of shape [2, 4, 3, 3], got [1, 4, 3, 3]
RuntimeError: torch_ext.depthwise_conv2d: expected out to be float32 like input, got float64
RuntimeError: torch_ext.depthwise_conv2d: expected out not to overlap itself, got shape [2, 4, 3, 3] with strides [0, 9, 3, 1]
RuntimeError: torch_ext.depthwise_conv2d: expected out to have memory of its own, got memory that overlaps input
RuntimeError: torch_ext.depthwise_conv2d: expected no argument to require a gradient when out is given, got one that does; drop out, or call under torch.no_grad()
RuntimeError: torch_ext.nn.DepthwiseConv2d: expected input with 8 channels, got shape [2, 4, 5, 5]
ValueError: torch_ext.nn.DepthwiseConv2d: expected multiplier of 1 or more, got 0""",
    )
    assert not out.any() and (x == 1).all()


@pytest.mark.cuda
def test_out_of_memory_is_pytorchs_error():
    x = torch.ones(1, 1, 1, 1, device="cuda").expand(4096, 4, 8192, 8192)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        depthwise_conv2d(x, torch.ones(4, 1, 3, 3, device="cuda"))


def plan_of(shape, k, stride, dtype, memory_format, backward, limits):
    x = torch.empty(shape, dtype=dtype, memory_format=memory_format)
    weight = torch.empty(shape[1], 1, k, k, dtype=dtype)
    return depthwise.plan(x, weight, stride, k // 2, backward=backward, limits=limits)


def test_plans():
    lines = [
        " ".join(f"{name}={value}" for name, value in plan.items())
        for shape, k, stride in [
            ((256, 58, 28, 28), 3, 2),
            ((128, 384, 14, 14), 7, 1),
            ((128, 192, 28, 28), 7, 1),
        ]
        for memory_format in (torch.channels_last, torch.contiguous_format)
        for backward in (False, True)
        for plan in [plan_of(shape, k, stride, torch.bfloat16, memory_format, backward, H100)]
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
kernel=nhwc_fma channels=64 across=32 strips=8 slots=17 blocks=255 warps=8 stages=4 shared_bytes=69120 workspace_bytes=0
kernel=nhwc_fma channels=64 across=2 strips=8 slots=132 blocks=132 warps=8 stages=4 shared_bytes=84992 workspace_bytes=306240
kernel=nchw_fma channels=4 images=3 bands=5 rows=3 slots=44 blocks=660 warps=4 stages=1 shared_bytes=24792 workspace_bytes=0
kernel=nchw_fma channels=4 images=3 bands=3 rows=5 slots=44 blocks=660 warps=4 stages=1 shared_bytes=43600 workspace_bytes=102080
kernel=nhwc_small_map_mma channels=16 images=8 slots=16 blocks=384 warps=8 stages=1 shared_bytes=57344 workspace_bytes=0
kernel=nhwc_small_map_mma channels=16 images=8 slots=16 blocks=384 warps=8 stages=1 shared_bytes=114688 workspace_bytes=1228800
kernel=nchw_mma channels=4 images=8 bands=1 rows=14 slots=5 blocks=480 warps=4 stages=1 shared_bytes=28880 workspace_bytes=0
kernel=nchw_mma channels=4 images=8 bands=1 rows=14 slots=4 blocks=384 warps=4 stages=1 shared_bytes=42448 workspace_bytes=307200
kernel=nhwc_mma channels=16 across=19 strips=16 slots=2 blocks=120 warps=16 stages=2 shared_bytes=65536 workspace_bytes=0
kernel=nhwc_mma channels=16 across=19 strips=16 slots=2 blocks=120 warps=16 stages=2 shared_bytes=131072 workspace_bytes=384000
kernel=nchw_mma channels=4 images=4 bands=1 rows=28 slots=11 blocks=528 warps=4 stages=1 shared_bytes=54512 workspace_bytes=0
kernel=nchw_mma channels=4 images=2 bands=2 rows=14 slots=8 blocks=384 warps=4 stages=1 shared_bytes=40800 workspace_bytes=307200""",
    )


@pytest.mark.parametrize("limits", [H100, RTX_4090], ids=["H100", "RTX_4090"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short)
@given(
    shape=st.tuples(
        st.integers(1, 64), st.integers(1, 64).map(lambda c: 2 * c), st.integers(2, 224)
    ),
    k=st.sampled_from([3, 5, 7]),
    stride=st.integers(1, 2),
    memory_format=st.sampled_from([torch.channels_last, torch.contiguous_format]),
    backward=st.booleans(),
)
def test_common_layers_get_a_tuned_plan_that_fits(
    limits, dtype, shape, k, stride, memory_format, backward
):
    plan = plan_of((*shape, shape[-1]), k, stride, dtype, memory_format, backward, limits)
    assert plan["kernel"] != "direct_generic"
    assert plan["shared_bytes"] <= limits[1]
    assert plan["workspace_bytes"] <= 16e6


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(("k", "padding"), [(3, (1, 2)), ((4, 3), "same")])
def test_module_matches_conv2d(k, padding, padding_mode, device):
    options = {"padding": padding, "padding_mode": padding_mode, "device": device}
    torch.manual_seed(1)
    stock = torch.nn.Conv2d(4, 8, k, groups=4, dtype=torch.float64, **options)
    torch.manual_seed(1)
    ours = DepthwiseConv2d(4, k, multiplier=2, activation="silu", dtype=torch.float64, **options)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 4, 6, 6, device=device, dtype=torch.float64)
    assert_close(ours(x), torch.nn.functional.silu(stock(x)))


def test_module_repr():
    layer = DepthwiseConv2d(4, 3, padding=1, activation="leaky_relu", negative_slope=0.2)
    assert_expected_inline(
        repr(layer),
        """DepthwiseConv2d(4, 4, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), groups=4, activation='leaky_relu', negative_slope=0.2)""",
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_step_alike_and_independently(duplicate, device):
    def step(layer):
        layer.zero_grad()
        layer(x).square().mean().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    x = torch.randn(2, 4, 6, 6, device=device)
    layer = DepthwiseConv2d(4, 3, activation="gelu", device=device)
    step(layer)
    twin = duplicate(layer)
    step(layer)
    assert not torch.equal(twin.weight, layer.weight)
    step(twin)
    assert torch.equal(twin.weight, layer.weight)


@pytest.mark.filterwarnings("error:Grad strides")
def test_gradient_has_the_weights_strides_under_ddp(device, tmp_path, capfd):
    layer = DepthwiseConv2d(8, 7, device=device).to(memory_format=torch.channels_last)
    x = channels_last(torch.randn(2, 8, 9, 9, device=device))
    (gradient,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert gradient.stride() == layer.weight.stride()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        torch.nn.parallel.DistributedDataParallel(layer)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(layer.weight.grad, gradient)
    assert "Grad strides" not in capfd.readouterr().err


@pytest.mark.parametrize("lower", [None, torch.bfloat16], ids=short)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
def test_layer_equals_function_for_every_mix_of_dtypes(dtype, weights, lower, device):
    layer = DepthwiseConv2d(4, (3, 5), (1, 2), (1, 2), (2, 1), activation="leaky_relu")
    layer.to(device, weights)
    x = torch.randn(2, 4, 9, 8, device=device, dtype=dtype, requires_grad=True)

    def function(x):
        window = layer.stride, layer.padding, layer.dilation
        return depthwise_conv2d(x, layer.weight, layer.bias, *window, activation="leaky_relu")

    def outcome(call):
        with torch.autocast(device, lower, enabled=lower is not None):
            if lower is None and dtype != weights:
                return message_of(lambda: call(x))
            output = call(x)
            with torch.no_grad():
                assert torch.equal(call(x), output) and not call(x).requires_grad
        gradients = torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])
        return [(tensor.dtype, tensor.tolist()) for tensor in (output, *gradients)]

    assert outcome(layer) == outcome(function)
