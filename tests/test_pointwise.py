"""1x1 convolutions that host their norms. On a CPU, stock operators stand in for the kernels."""

import copy

import pytest
import timm
import torch
import torchvision
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests import pointwise_stand_in
from tests.cases.activation import ACTIVATIONS
from tests.cases.dense import dense
from tests.checks import (
    assert_close,
    check,
    copies,
    kernel_ops,
    noise,
    poisoned_allocations,
    results,
    short,
    stock_ops,
)
from tests.layouts import LAYOUTS, channels_last
from tests.recording import Calls, forward_and_backward
from tests.test_models import assert_errs_as_stock, by_name, everything_of
from torch_ext._ops import pointwise, pointwise_plan

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)


@pytest.fixture(autouse=True)
def whatever_the_size(monkeypatch, request, hosts_on_tensor_cores):
    if "cudnn" not in request.node.name:
        monkeypatch.setattr(pointwise_plan, "beats_cudnn", lambda *_: True)
        monkeypatch.setattr(pointwise, "_remembered_objection", pointwise._objection)


def narrowing(shape, outputs, before="relu6", **options):
    return dense(shape, outputs, before=before, **options)


def widening(shape, outputs, **options):
    """The depthwise convolution leaves the norm's gradient for it to finish."""
    return dense(shape, outputs, after="silu", taps_after=(3, 1), **options)


def stem(shape, outputs, filter, stride, padding):
    return widening(shape, outputs, filter=filter, stride=stride, padding=padding)


THIN = [(8, 8), (16, 32), (16, 96), (24, 72), (24, 144), (32, 192), (40, 240)]
TILED = [(56, 64), (64, 256), (24, 264), (96, 576), (160, 328), (136, 136), (58, 116), (13, 37)]
BOTH = {"before": "silu", "after": None}
TYPICAL = [narrowing((3, 48, 7, 9), 24), widening((3, 24, 7, 9), 48)]
TYPICAL += narrowing((3, 104, 7, 9), 72, after=None), widening((3, 72, 7, 9), 104)
TYPICAL += dense((3, 40, 7, 9), 24, gate=True, **BOTH), stem((3, 3, 13, 17), 24, 3, 2, 1)
CASES = [
    *(narrowing((3, wide, 9, 11), narrow) for narrow, wide in THIN + TILED),
    *(widening((3, narrow, 9, 11), wide) for narrow, wide in THIN + TILED),
    *(
        narrowing((2, 40, 8, 8), narrow, name)
        for name in (None, *ACTIVATIONS)
        for narrow in (16, 72)
    ),
    *(
        widening((3, narrow, 9, 11), wide, **{"before": "silu"})
        for narrow, wide in [(72, 96), (58, 58)]
    ),
    *(narrowing((4, 32, 37, 41), narrow) for narrow in (16, 72)),
    widening((4, 16, 37, 41), 32),
    dense((3, 24, 9, 11), 120, after="silu"),
    narrowing((3, 72, 9, 11), 72, trains=False),
    *(
        dense((3, inputs, 9, 12), 40, stride=stride, **BOTH)
        for inputs in (24, 30)
        for stride in (2, 3)
    ),
    *(dense((5, inputs, 5, 7), 24, gate=True, **BOTH) for inputs in (32, 200, 50)),
    dense((5, 40, 5, 7), 24, gate=True, after=None),
    *(dense((3, sides, 9, 11), sides, after="silu", residual=True) for sides in (24, 136, 58)),
    *(stem((2, 3, 23, 30), 32, *window) for window in [(3, 2, 1), (7, 2, 3), (4, 4, 0), (3, 1, 1)]),
    stem((2, 4, 16, 16), 72, 5, 3, 2),
    stem((2, 2, 9, 8), 10, 3, 2, 0),
]

# The depthwise convolution finishes the gradient of the norm after it.
CASES += [
    narrowing((batch, 48, *size), outputs, "silu", taps_before=taps, **first)
    for batch, size in [(3, (7, 7)), (11, (14, 13)), (5, (19, 30))]
    for taps in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
    for outputs, first in [(16, {"first": "silu"}), (72, {})]
]


@half_dtypes
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, gpu):
    with Calls() as recorded:
        check(case, gpu, dtype, channels_last, roundings=3)
    assert sum("pointwise" in op.name() for op, _ in recorded.calls) == 2


@half_dtypes
@pytest.mark.parametrize(
    "case",
    [
        *(
            dense((3, a, 9, 11), b, after="relu6")
            for a, b in [(16, 96), (96, 16), (136, 328), (13, 37)]
        ),
        *(dense((3, 40, 9, 11), 40, after=name, residual=True) for name in (None, *ACTIVATIONS)),
        dense((3, 58, 9, 11), 58, before="relu", after="relu", residual=True),
        dense((3, 72, 9, 11), 40, gate=True, **BOTH),
        dense((3, 72, 9, 11), 40, stride=2, after=None),
        dense((3, 3, 20, 21), 64, filter=7, stride=2, padding=3, after="relu"),
    ],
    ids=str,
)
def test_inference(case, dtype, gpu):
    case = type(case)(case.shape, case.options | {"trains": False})
    arguments = case.arguments(gpu, dtype, channels_last)
    with torch.no_grad(), poisoned_allocations(), kernel_ops() as called:
        found = case.ours(**arguments)
    exact, stock = (case.stock(**copies(arguments, "cpu", one)) for one in (torch.float64, dtype))
    assert_close(found, exact, stock, roundings=2)
    assert called["_pointwise_tiled_infer"] == 1 and not called["_batch_norm_infer"]


@pytest.mark.cuda
@pytest.mark.parametrize("narrow, wide", [(16, 32), (24, 144), (64, 256), (96, 104), (30, 34)])
def test_every_block_takes_many_tiles(narrow, wide):
    for case in (narrowing((21, wide, 55, 57), narrow), widening((21, narrow, 55, 57), wide)):
        check(case, "cuda", torch.bfloat16, channels_last, roundings=3)


@settings(max_examples=15)
@given(
    st.integers(1, 12),
    st.integers(8, 40),
    st.sampled_from([8, 8, 3]),
    st.tuples(st.integers(3, 12), st.integers(3, 12)),
)
def test_any_sides(gpu, narrow, wide, unit, size):
    narrow, wide = narrow * unit, wide * unit
    for case in (narrowing((2, wide, *size), narrow), widening((2, narrow, *size), wide)):
        check(case, gpu, torch.float16, channels_last, roundings=3)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_gradients_in_any_layout(case, layout, gpu):
    layouts = dict.fromkeys(("weight", "grad_output"), LAYOUTS[layout])
    layouts["input"] = LAYOUTS["misaligned_channels_last"]
    check(case, gpu, torch.bfloat16, layouts, roundings=3)


@pytest.mark.parametrize("case", TYPICAL[:4], ids=str)
def test_a_mean_that_dwarfs_the_spread(case, gpu):
    smooth = {"before": "silu"} if "before" in case.options else {}
    case = type(case)(case.shape, case.options | smooth)
    arguments = case.arguments(gpu, torch.float16, channels_last)
    arguments["input"].data += 30
    check(case, gpu, torch.float16, channels_last, arguments=arguments, roundings=8)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_repeats_bit_for_bit_and_counts_stocks_flops(case, gpu):
    case = type(case)((64, *case.shape[1:]), case.options)
    gradient = noise(64, case.options["outputs"], 7, 9, seed=9).to(gpu, torch.bfloat16)
    runs, counts = [], []
    for function in (case.stock, case.ours, case.ours):
        arguments = case.arguments(gpu, torch.bfloat16, channels_last)
        with FlopCounterMode(display=False) as counter:
            runs.append(results(case, function, arguments, gradient))
        counts.append(counter.get_total_flops())
    torch.testing.assert_close(runs[1], runs[2], rtol=0, atol=0)
    assert counts[0] == counts[1]


def test_an_infinite_pixel_reaches_only_the_stems_windows_over_it(gpu):
    case = dense((1, 3, 16, 16), 8, filter=3, stride=2, padding=1, after=None, trains=False)
    arguments = case.arguments(gpu, torch.bfloat16, channels_last)
    arguments["input"][0, 0, 6, 6] = torch.inf
    with torch.no_grad():
        is_spoiled = ~case.ours(**arguments).isfinite()
    assert is_spoiled.any(1).nonzero().tolist() == [[0, 3, 3]]


def call_every_other_op(device):
    """Those that TYPICAL lacks."""
    case = narrowing((3, 48, 7, 9), 72, taps_before=(3, 1))
    forward_and_backward(case, device, torch.bfloat16, channels_last)
    case = dense((3, 40, 9, 11), 40, after="relu", residual=True, trains=False)
    with torch.no_grad():
        case.ours(**case.arguments(device, torch.bfloat16, channels_last))


def test_opcheck(gpu):
    with Calls() as recorded:
        for case in TYPICAL:
            forward_and_backward(case, gpu, torch.bfloat16, channels_last)
        call_every_other_op(gpu)
    own = {*pointwise_stand_in.OPS, "_depthwise_normed_backward"}
    calls = [call for call in recorded.calls if call[0]._opname in own]
    assert {op._opname for op, _ in calls} == own
    for op, arguments in calls:
        detached = [one.detach() if torch.is_tensor(one) else one for one in arguments.values()]
        torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.cuda
def test_messages():
    x = channels_last(torch.ones(2, 16, 4, 4, device="cuda", dtype=torch.bfloat16))
    weight, none = torch.ones(8, 16, 1, 1, device="cuda"), (None, None, None, 0, 0.0)
    forward = torch.ops.torch_ext._pointwise_tiled_forward
    calls = {
        "a stride of 1 to 8": lambda: forward(x, weight, 0, None, *none, True),
        "a weight that fits them": lambda: forward(x[:, :8], weight, 1, None, *none, True),
        r"gate of shape \[2, 16\]": lambda: forward(x, weight, 1, x[:, :8, 0, 0], *none, True),
        "input of 1 to 2": lambda: forward(x[:0], weight, 1, None, *none, True),
        "up to 4 channels": lambda: torch.ops.torch_ext._stem_input(x, (3, 3), 2, 1, True),
    }
    for expected, call in calls.items():
        with pytest.raises(RuntimeError, match=f"pointwise_conv2d: expected .*{expected}.* got"):
            call()


BLOCKS = {
    "timm": lambda: timm.models._efficientnet_blocks.InvertedResidual(
        16, 16, exp_ratio=4, act_layer=torch.nn.SiLU
    ),
    "torchvision": lambda: torchvision.models.mobilenetv2.InvertedResidual(16, 24, 2, 6),
    "gated": lambda: timm.models._efficientnet_blocks.InvertedResidual(
        16,
        16,
        5,
        exp_ratio=4,
        act_layer=torch.nn.SiLU,
        se_layer=timm.models._efficientnet_blocks.SqueezeExcite,
    ),
}


def block_and_input(name, gpu):
    block = BLOCKS[name]().to(gpu, memory_format=torch.channels_last)
    return block, channels_last(noise(8, 16, 12, 12, seed=0)).to(gpu, torch.bfloat16)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_found(name, compiles, gpu):
    stock, x = block_and_input(name, gpu)
    exact = everything_of(copy.deepcopy(stock).double(), x.double())
    ours = copy.deepcopy(stock)
    ours.compile(backend="torch_ext") if compiles else torch_ext.accelerate(ours)
    with torch.autocast(gpu, torch.bfloat16):
        for found in zip(everything_of(ours, x), everything_of(stock, x), exact, strict=True):
            assert_errs_as_stock(*map(by_name, found))
        with kernel_ops() as called:
            output = ours.train()(x)
    assert products(called) == 2 and called["_batch_norm_train"] == 1
    assert output.stride() == channels_last(output).stride()


def products(called):
    return called["_pointwise_forward"] + called["_pointwise_tiled_forward"]


@pytest.mark.parametrize("name", ["timm", "gated"])
def test_a_block_is_one_node_that_adds_the_residuals_gradient(name, gpu):
    block, x = block_and_input(name, gpu)
    with torch.autocast(gpu, torch.bfloat16):
        output = torch_ext.accelerate(block)(x.requires_grad_())
    assert all(hasattr(node, "variable") for node, _ in output.grad_fn.next_functions if node)
    given = []
    output.grad_fn.register_hook(lambda gradients, _: given.extend(gradients))
    output.backward(torch.ones_like(output))
    assert sum(one is not None and one.shape == x.shape for one in given) == 1


RESIDUAL_BLOCKS = {
    "bottleneck": lambda: timm.models.resnet.Bottleneck(512, 128, act_layer=nn.SiLU),
    "grouped": lambda: timm.models.regnet.Bottleneck(512, 512, group_size=8, act_layer=nn.SiLU),
    "linear": lambda: torchvision.models.mobilenetv2.InvertedResidual(512, 512, 1, 2),
}


@pytest.mark.parametrize("large_images", [1, 2**40])
@pytest.mark.parametrize("name", RESIDUAL_BLOCKS)
def test_a_block_carries_what_cudnn_multiplies(name, large_images, gpu, monkeypatch):
    monkeypatch.setattr("torch_ext._ops.dense._LARGE_IMAGES", large_images)
    format = torch.channels_last
    stock = RESIDUAL_BLOCKS[name]().to(gpu, memory_format=format)
    for layer in stock.modules():  # a rounding could move a value across ReLU6's kinks
        for key, child in layer.named_children():
            setattr(layer, key, nn.SiLU() if isinstance(child, nn.ReLU6) else child)
    x, seed = (noise(4, 512, 16, 16, seed=i).to(gpu, memory_format=format) for i in (0, 1))

    def step(model, dtype):
        input, gradient = x.to(dtype, copy=True).requires_grad_(), seed.to(dtype, copy=True)
        with torch.autocast(gpu, torch.bfloat16, enabled=dtype is torch.bfloat16):
            output = model(input)
        with stock_ops() as called:
            found = torch.autograd.grad(output, [input, *model.parameters()], gradient)
        assert torch.equal(gradient, seed.to(dtype))
        assert dtype is torch.float64 or output.stride() == x.stride()
        return [output, *found], called

    exact, _ = step(copy.deepcopy(stock).double(), torch.float64)
    ours = torch_ext.accelerate(copy.deepcopy(stock), cuda_graphs=True)  # or it would count as tiny
    found, called = step(ours, torch.bfloat16)
    assert_errs_as_stock(*map(by_name, (found, step(stock, torch.bfloat16)[0], exact)))
    assert all(hasattr(node, "variable") for node, _ in found[0].grad_fn.next_functions if node)
    in_the_product = name != "linear"
    assert (called["addmm"], called["add"]) == (in_the_product, not in_the_product)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_stem_is_found_unless_its_image_needs_a_gradient(compiles, gpu):
    layers = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU()
    stock = nn.Sequential(*layers).to(gpu, memory_format=torch.channels_last)
    ours, x = (
        copy.deepcopy(stock),
        channels_last(noise(4, 3, 15, 18, seed=0)).to(gpu, torch.float32),
    )
    ours = (
        torch.compile(ours, backend="torch_ext", dynamic=True)
        if compiles
        else torch_ext.accelerate(ours)
    )

    def step(model, x):
        with torch.autocast(gpu, torch.bfloat16, enabled=x.dtype is torch.float32):
            output = model(x)
        leaves, seed = list(model.parameters()), noise(*output.shape, seed=1).to(output)
        return by_name(
            [output, *torch.autograd.grad(output, leaves, seed, create_graph=not compiles)]
        )

    for needs_gradient in (False, True):
        expected = step(stock, x), step(copy.deepcopy(stock).double(), x.double())
        assert_errs_as_stock(step(ours, x.requires_grad_(needs_gradient)), *expected)
        with kernel_ops() as called:
            step(ours, x)
        assert ("_stem_input" in called) == (not needs_gradient)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.contiguous, torch.Tensor.float, lambda x: x[:, :, ::2]]
)
def test_other_inputs_leave_the_convolutions_to_stock(convert, gpu):
    stock, x = block_and_input("torchvision", gpu)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), convert(x)
    with torch.autocast(gpu, torch.bfloat16, enabled=x.dtype is torch.bfloat16):
        with kernel_ops() as called:
            found = ours(x)
        expected = stock(x)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.1)
    assert found.stride() == expected.stride()
    assert products(called) == (x.dtype is torch.bfloat16)  # once it is channels-last


@pytest.mark.parametrize(
    "batch, replays, fused", [(2, True, 2), (8, True, 0), (8, False, 2), (24, False, 0)]
)
def test_a_wide_block_is_left_to_cudnn_unless_it_is_tiny(batch, replays, fused, gpu, capsys):
    block = torchvision.models.mobilenetv2.InvertedResidual(96, 96, 1, 6)
    torch_ext.accelerate(block.to(gpu, memory_format=torch.channels_last), cuda_graphs=replays)
    x = channels_last(noise(batch, 96, 14, 14, seed=0)).to(gpu, torch.bfloat16)
    with torch.autocast(gpu, torch.bfloat16):
        with kernel_ops() as called:
            block(x)
        torch_ext.explain(block, x)
    assert products(called) == fused
    assert ("cuDNN is faster at this size" in capsys.readouterr().out) == (not fused)


def test_which_layers_beat_cudnn():
    kinds = {
        "after a norm": (True, False, True, True),
        "after a gate": (False, True, True, True),
        "before a norm": (False, False, True, True),
        "inference": (False, False, True, False),
    }
    layers = [(112, 3, 32), (56, 24, 144), (56, 144, 24), (56, 256, 64), (28, 116, 116)]
    layers += (14, 112, 672), (14, 672, 112), (7, 2048, 512)
    lines = []
    for side, inputs, outputs in layers:
        work = 128 * side**2, inputs, outputs, 1
        ours = [
            kind
            for kind, beside in kinds.items()
            if pointwise_plan.beats_cudnn(*work, pointwise_plan.Neighbours(*beside), beside[-1])
        ]
        lines.append(f"{side}x{side}, {inputs} -> {outputs}: {', '.join(ours) or 'none'}")
    assert_expected_inline(
        "\n".join(lines),
        """\
112x112, 3 -> 32: after a norm, after a gate, before a norm, inference
56x56, 24 -> 144: after a norm, after a gate, before a norm, inference
56x56, 144 -> 24: after a norm, after a gate, inference
56x56, 256 -> 64: after a norm, after a gate, before a norm, inference
28x28, 116 -> 116: none
14x14, 112 -> 672: inference
14x14, 672 -> 112: after a norm
7x7, 2048 -> 512: none""",
    )


@pytest.mark.parametrize("converts", [False, True])
def test_a_block_that_ran_in_fp32_fuses_once_it_runs_in_16_bits(converts, gpu):
    block, x = block_and_input("torchvision", gpu)
    torch_ext.accelerate(block)(x.float())
    with torch.autocast(gpu, torch.bfloat16, enabled=not converts), kernel_ops() as called:
        (block.bfloat16() if converts else block)(x)
    assert products(called) == 2


@pytest.mark.parametrize("converted", ["block", "input"])
def test_a_block_that_ran_channels_first_fuses_once_it_does_not(converted, gpu):
    block, x = block_and_input("torchvision", gpu)
    block, counts = torch_ext.accelerate(block.to(memory_format=torch.contiguous_format)), []
    for format in (torch.contiguous_format, torch.channels_last):
        block.to(memory_format=format if converted == "block" else torch.preserve_format)
        with torch.autocast(gpu, torch.bfloat16), kernel_ops() as called:
            block(x.contiguous(memory_format=format) if converted == "input" else x.contiguous())
        counts.append(products(called))
    assert counts == [0, 2 if converted == "input" else 1]


def test_second_derivatives_and_frozen_layers(gpu):
    stock, x = block_and_input("timm", gpu)
    stock.conv_pw.requires_grad_(False), stock.bn2.requires_grad_(False)

    def gradients(model, x):
        leaves = [one for one in model.parameters() if one.requires_grad]
        with torch.autocast(gpu, torch.bfloat16, enabled=x.dtype is torch.bfloat16):
            loss = (model(x) * noise(*x.shape, seed=1).to(x)).sum()
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(
            sum(g.square().sum() for g in first), leaves, allow_unused=True
        )
        return by_name([*plain, *second])

    exact = gradients(copy.deepcopy(stock).double(), x.double())
    found = gradients(torch_ext.accelerate(copy.deepcopy(stock)), x)
    assert_errs_as_stock(found, gradients(stock, x), exact)
