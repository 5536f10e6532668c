"""What is peculiar to the batch norm operator."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.cases.activation import ACTIVATIONS
from tests.cases.batch_norm import TYPICAL, BatchNorm, norm
from tests.checks import (
    DTYPES,
    H100,
    RTX_4090,
    assert_close,
    check,
    check_on_gpu,
    copies,
    message_of,
    noise,
    results,
    short,
    upstream_gradient,
)
from tests.layouts import DENSE, LAYOUTS, channels_last
from torch_ext._ops import batch_norm as ops
from torch_ext.functional import batch_norm

pytestmark = pytest.mark.usefixtures("no_small_kernels")

dense = pytest.mark.parametrize("layout", DENSE)


@pytest.mark.parametrize("layout", [*DENSE, "channel_slice", "channel_slice_last", "misaligned"])
@given(
    shape=st.tuples(st.integers(4, 9), st.integers(1, 40)),
    plane=st.lists(st.integers(1, 12), max_size=3),
    training=st.booleans(),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    adds=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_random_shapes(layout, device, shape, plane, training, activation, adds, dtype):
    case = norm((*shape, *plane), training, activation=activation, adds=adds)
    check(case, device, dtype, LAYOUTS[layout])


@dense
@pytest.mark.parametrize(
    "shape",
    [(70000, 2, 3, 3), (2, 70000, 3, 3), (1, 2, 70000, 3), (1000000, 32), (64, 3, 224, 224)],
    ids=str,
)
def test_one_long_axis(shape, layout, device):
    case = norm(shape, activation="relu")
    if device == "cuda":
        return check_on_gpu(case, torch.float32, DENSE[layout])
    check(case, device, torch.float32, DENSE[layout])


@pytest.mark.cuda
@dense
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short)
@pytest.mark.parametrize("shape", [(96, 200, 28, 28), (200, 58, 37, 37), (64, 2048, 7, 7)], ids=str)
def test_more_than_fits_on_chip(shape, dtype, layout):
    for options in [{"activation": "relu", "adds": True}, {"activation": "silu"}]:
        for training in (True, False):
            check_on_gpu(norm(shape, training, **options), dtype, DENSE[layout])


@pytest.mark.cuda
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_over_two_billion_elements(memory_format):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    shape, case = (33, 64, 1024, 1024), norm((), activation="relu", tracks=False)
    x = torch.empty(
        shape, device="cuda", dtype=torch.float16, memory_format=memory_format
    ).normal_()
    gradient, residual = torch.randn_like(x), torch.randn_like(x)
    found = results(case, case.ours, {"input": x.requires_grad_(), "residual": residual}, gradient)
    last = copies({"input": x[:, -1:], "residual": residual[:, -1:]}, "cuda", torch.float64)
    for name, exact in results(case, case.stock, last, gradient[:, -1:].double()).items():
        assert_close(found[name][-1, -1, -8:], exact[-1, -1, -8:], name=name)


def test_odd_strides(device):
    def strided(*strides):
        return lambda tensor: tensor.as_strided(tensor.shape, strides)

    def transposed_crop(tensor):
        return tensor.new_zeros(2, 64, 50)[..., :42].transpose(1, 2).copy_(tensor)

    layouts = {"input": strided(6, 1, 384, 1), "grad_output": strided(6, 1, 6, 6)}
    check(norm((64, 6, 1, 1)), device, torch.bfloat16, layouts)
    check(norm((2, 42, 64)), device, torch.bfloat16, transposed_crop)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_fp32_parameters_with_16_bit_images(case, device):
    arguments = copies(case.arguments(device, torch.bfloat16), device, torch.float32)
    images = {name: t for name, t in arguments.items() if name in case.images}
    arguments |= copies(images, device, torch.bfloat16)
    gradient = upstream_gradient(case, arguments).bfloat16()
    exact = results(case, case.stock, copies(arguments, "cpu", torch.float64), gradient.double())
    for name, found in results(case, case.ours, arguments, gradient.to(device)).items():
        assert found.dtype == arguments.get(name.removeprefix("grad_"), gradient).dtype
        assert_close(found, exact[name], name=name)


def normalized(x):
    mean, var = x.new_zeros(x.size(1)), x.new_ones(x.size(1))
    function = BatchNorm.stock if x.dtype == torch.float64 else batch_norm
    return function(x, running_mean=mean, running_var=var, training=True, momentum=1.0), var


@dense
def test_large_mean(layout, device):
    x = DENSE[layout]((1e4 + noise(8, 4, 32, 32, seed=0)).to(device, torch.float32))
    torch.testing.assert_close(
        normalized(x), normalized(x.double()), atol=2e-3, rtol=0, check_dtype=False
    )
    output, variance = normalized(torch.full_like(x, 12345678))
    assert not output.any() and not variance.any()


@dense
def test_first_value_is_an_outlier(layout, device):
    x = DENSE[layout](noise(64, 4, 64, 64, seed=0).to(device, torch.float32))
    x[0, :, 0, 0] = torch.tensor([1e3, -1e4, 1e6, 1e8])
    torch.testing.assert_close(
        normalized(x), normalized(x.double()), atol=1e-6, rtol=2e-5, check_dtype=False
    )


@dense
@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (4, 3, 7, 7)], ids=str)
def test_nan_stays_in_its_channel(shape, layout, device):
    case = norm(shape, activation="relu")
    arguments = case.arguments(device, torch.bfloat16, DENSE[layout])
    arguments["input"].data[2, 1, -1, -1] = arguments["input"].data[1, 1, 0, 0] = torch.nan
    found = check(case, device, torch.bfloat16, DENSE[layout], arguments=arguments)
    assert found["output"][:, 1].isnan().all() and found["output"][:, [0, 2]].isfinite().all()


@dense
@pytest.mark.parametrize(("adds", "bits"), [(False, 0), (True, 1)])
def test_saves_the_input_and_little_else(adds, bits, layout, device):
    case, saved = norm((4, 16, 28, 28), activation="relu", adds=adds), []
    arguments = case.arguments(device, torch.float32, DENSE[layout])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.ours(**arguments, **case.keywords())
    others = sum(t.nbytes for t in saved if t.data_ptr() != arguments["input"].data_ptr())
    assert others * 8 / arguments["input"].numel() == pytest.approx(bits, abs=0.1)


def test_updating_statistics_invalidates_a_graph_that_used_them(device):
    case = TYPICAL[0]
    arguments = case.arguments(device)
    loss = (arguments["weight"] * arguments["running_var"]).sum()
    case.ours(**arguments, **case.keywords())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_checkpoint_updates_statistics_as_stock_does(device):
    case, found = TYPICAL[0], []
    for function in (case.ours, case.stock):
        arguments = case.arguments(device, torch.float32)

        def block(input, function=function, arguments=arguments):
            return function(**{**arguments, "input": input.sin()}, **case.keywords()).cos()

        step = torch.compile(
            lambda x, f=block: checkpoint(f, x, use_reentrant=False), fullgraph=True
        )
        step(arguments["input"]).sum().backward()
        found.append([arguments["input"].grad, *(arguments[name] for name in case.buffers)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "reversed_axes"])
@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (2, 1, 5, 7), (2, 8, 1, 1)], ids=str)
def test_kernel_ops_agree_with_their_fakes(shape, layout, device):
    tensors = norm(shape).tensors().values()
    x, mean, var, weight, bias = (LAYOUTS[layout](t.to(device, torch.float32)) for t in tensors)
    kernels, first = torch.ops.torch_ext, (x, x + 1, weight, bias, mean, var)
    y, statistics, mask = kernels._batch_norm_infer(*first, 1e-5, 1, 0.0, True)
    counter, saved = torch.tensor(0, device=device), (x, None, weight, bias, statistics, mask)
    for op, arguments in [
        (kernels._batch_norm_infer, (*first, 1e-5, 1, 0.0, True)),
        (kernels._batch_norm_train, (*first, counter, None, False, 0.1, 1e-5, 1, 0.0, True)),
        (kernels._batch_norm_moments, (x,)),
        (kernels._batch_norm_backward, (y, *saved, None, True, 1, 0.0, 31)),
    ]:
        report = torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
        assert set(report.values()) == {"SUCCESS"}


def test_bad_input_raises_what_stock_raises_and_writes_nothing():
    x, mean, var = torch.randn(2, 3, 4, 4), torch.zeros(3), torch.ones(3)
    good = {"input": x, "running_mean": mean, "running_var": var, "training": True}
    like_stock = [
        {"input": x[:1, :, :1, :1]},
        {"input": x[:, :2]},
        {"input": x.double()},
        {"input": x.long()},
        {"weight": torch.ones(4)},
        {"bias": torch.ones(3).half()},
        {"running_mean": None, "running_var": None, "training": False},
    ]
    our_own = [
        {"input": x[0, 0, 0]},
        {"running_var": None},
        {"eps": -1.0},
        {"activation": "tanh"},
        {"residual": x[:1]},
        {"residual": x.half()},
        {"running_var": mean},
        {"running_mean": mean[:1].expand(3)},
        {"momentum": None},
    ]
    messages = [
        message_of(lambda bad=bad: batch_norm(**good | bad)) for bad in like_stock + our_own
    ]
    assert not mean.any() and (var == 1).all()
    for bad, message in zip(like_stock, messages, strict=False):
        with pytest.raises(ValueError if message.startswith("ValueError") else RuntimeError):
            BatchNorm.stock(**good | bad)
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: torch_ext.batch_norm: Expected more than 1 value per channel when training, got input size torch.Size([1, 3, 1, 1])
RuntimeError: torch_ext.batch_norm: expected running_mean of shape [2], got [3]
RuntimeError: torch_ext.batch_norm: expected running_mean to be float64 like input, got float32
RuntimeError: torch_ext.batch_norm: expected input to be float16, bfloat16, float32 or float64, got int64
RuntimeError: torch_ext.batch_norm: expected weight of shape [3], got [4]
RuntimeError: torch_ext.batch_norm: expected bias to be float32 like input, got float16
RuntimeError: torch_ext.batch_norm: expected both running_mean and running_var, got neither
RuntimeError: torch_ext.batch_norm: expected input of shape [N, C, ...], got [4]
ValueError: torch_ext.batch_norm: expected both running_mean and running_var or neither, got only the mean
ValueError: torch_ext.batch_norm: expected a positive eps, got -1.0
ValueError: torch_ext.batch_norm: expected activation to be one of (None, 'relu', 'relu6', 'leaky_relu', 'silu', 'hardswish', 'gelu'), got 'tanh'
RuntimeError: torch_ext.batch_norm: expected residual of shape [2, 3, 4, 4], got [1, 3, 4, 4]
RuntimeError: torch_ext.batch_norm: expected residual to be float32 like input, got float16
RuntimeError: torch_ext.batch_norm: expected running_mean to have memory of its own, got memory that overlaps running_var
RuntimeError: torch_ext.batch_norm: expected running_mean not to overlap itself, got shape [3] with strides [0]
TypeError: torch_ext.batch_norm: expected momentum to be a number, got None""",
    )


def test_plans():
    lines = [
        " ".join(f"{name}={value}" for name, value in plan.items())
        for shape in [(256, 256, 14, 14), (256, 128, 28, 28), (4, 16, 56, 56)]
        for layout in DENSE.values()
        for backward in (False, True)
        for x in [layout(torch.empty(shape, dtype=torch.bfloat16))]
        for plan in [ops.plan(x, backward=backward, limits=H100)]
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
kernel=folded channels=16 parts=7 rounds=1 blocks=112 warps=16 stages=24 shared_bytes=231808 workspace_bytes=28672
kernel=folded channels=16 parts=14 rounds=2 blocks=112 warps=16 stages=12 shared_bytes=231808 workspace_bytes=57344
kernel=pixels channels=64 parts=29 rounds=1 blocks=116 warps=16 stages=23 shared_bytes=224768 workspace_bytes=118784
kernel=pixels channels=64 parts=29 rounds=1 blocks=116 warps=16 stages=11 shared_bytes=216576 workspace_bytes=118784
kernel=planes channels=1 parts=3 rounds=1 blocks=384 warps=8 cluster=3 stages=26 shared_bytes=111744 workspace_bytes=6144
kernel=planes channels=1 parts=6 rounds=1 blocks=768 warps=8 cluster=6 stages=13 shared_bytes=111744 workspace_bytes=12288
kernel=pixels channels=64 parts=58 rounds=1 blocks=116 warps=16 stages=23 shared_bytes=224768 workspace_bytes=118784
kernel=pixels channels=64 parts=58 rounds=1 blocks=116 warps=16 stages=11 shared_bytes=216576 workspace_bytes=118784
kernel=planes channels=1 parts=7 rounds=1 blocks=112 warps=8 stages=1 shared_bytes=9344 workspace_bytes=1792
kernel=planes channels=1 parts=7 rounds=1 blocks=112 warps=8 stages=1 shared_bytes=13440 workspace_bytes=1792
kernel=pixels channels=16 parts=116 rounds=1 blocks=116 warps=8 stages=1 shared_bytes=21888 workspace_bytes=29696
kernel=pixels channels=16 parts=116 rounds=1 blocks=116 warps=8 stages=1 shared_bytes=25984 workspace_bytes=29696""",
    )


@pytest.mark.parametrize("limits", [H100, RTX_4090], ids=["H100", "RTX_4090"])
def test_tall_inputs_fill_the_gpu_but_for_communications_share(limits):
    image = torch.empty(64, 3, 224, 224)
    for x in (torch.empty(1000000, 32), image, channels_last(image)):
        plan = ops.plan(x, residual=True, backward=True, limits=limits)
        assert 0.95 * (limits[0] - 16) <= plan["blocks"] <= limits[0] - 16
        assert plan["shared_bytes"] <= limits[1]
