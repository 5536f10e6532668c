"""1x1 convolutions that host their norms. On a CPU, stock operators stand in for the kernels."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests.cases.activation import ACTIVATIONS
from tests.checks import Case, check, kernel_ops, noise, results, short
from tests.hosted import clear_of_kinks, norm_vectors, our_norm, stock_norm
from tests.layouts import LAYOUTS, channels_last
from tests.recording import Calls, forward_and_backward
from tests.test_models import assert_errs_as_stock, by_name, everything_of
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.pointwise import Pointwise
from torch_ext._ops.run import run

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)


def filters(outputs, inputs):
    return (noise(outputs, inputs, 1, 1, seed=3) / inputs**0.5).bfloat16().double()


class Narrowing(Case):
    name = "narrowing"
    buffers = "mean", "var"

    def keywords(self):
        return {"activation": self.options["activation"]}

    def tensors(self):
        channels = self.shape[1]
        vectors = norm_vectors(channels, seed=4)
        x = 2 * noise(*self.shape, seed=1) + noise(channels, 1, 1, seed=2)
        x = clear_of_kinks(x, vectors, True, self.options["activation"])
        return {"input": x, "weight": filters(self.options["outputs"], channels), **vectors}

    def kinks(self, arguments):
        return [], self.stock(**arguments, **self.keywords())

    @staticmethod
    def ours(input, weight, activation, **vectors):
        return run(input, [our_norm(vectors, True, activation), Pointwise(weight)])

    @staticmethod
    def stock(input, weight, activation, **vectors):
        return F.conv2d(stock_norm(input, vectors, True, activation), weight)


class Widening(Case):
    """With `taps`, a depthwise convolution follows, and the norm's gradient is finished here."""

    name = "widening"
    buffers = "mean", "var"

    def keywords(self):
        return {}

    def tensors(self):
        outputs = self.options["outputs"]
        taps = {"taps": noise(outputs, 1, 3, 3, seed=5) / 3} if self.options["finishes"] else {}
        x = (noise(*self.shape, seed=1) + noise(self.shape[1], 1, 1, seed=2)).bfloat16().double()
        vectors = norm_vectors(outputs, seed=4)
        return {"input": x, "weight": filters(outputs, self.shape[1]), **taps, **vectors}

    @staticmethod
    def ours(input, weight, taps=None, **vectors):
        rest = [] if taps is None else [Depthwise(2, taps, padding=1)]
        return run(input, [Pointwise(weight, True), our_norm(vectors, True, "silu"), *rest])

    @staticmethod
    def stock(input, weight, taps=None, **vectors):
        y = stock_norm(F.conv2d(input, weight), vectors, True, "silu")
        return y if taps is None else F.conv2d(y, taps, padding=1, groups=len(taps))


def narrowing(shape, outputs, activation="relu6"):
    return Narrowing(shape, {"outputs": outputs, "activation": activation})


def widening(shape, outputs, finishes=True):
    return Widening(shape, {"outputs": outputs, "finishes": finishes})


SIDES = [(8, 8), (16, 32), (16, 96), (24, 72), (24, 144), (32, 192), (40, 240), (56, 64), (64, 256)]
TYPICAL = [narrowing((3, 48, 7, 9), 24), widening((3, 24, 7, 9), 48)]
CASES = [
    *(narrowing((3, wide, 9, 11), narrow) for narrow, wide in SIDES),
    *(widening((3, narrow, 9, 11), wide) for narrow, wide in SIDES),
    *(narrowing((2, 40, 8, 8), 16, name) for name in (None, *ACTIVATIONS)),
    narrowing((5, 40, 1, 1), 16, "silu"),
    narrowing((4, 32, 37, 41), 16),
    widening((4, 16, 37, 41), 32),
    widening((3, 24, 9, 11), 120, finishes=False),
]


@half_dtypes
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, gpu):
    check(case, gpu, dtype, channels_last, roundings=3)


@pytest.mark.cuda
@pytest.mark.parametrize("narrow, wide", [(16, 32), (24, 144), (64, 256)])
def test_every_block_takes_many_tiles(narrow, wide):
    for case in (narrowing((17, wide, 55, 57), narrow), widening((17, narrow, 55, 57), wide)):
        check(case, "cuda", torch.bfloat16, channels_last, roundings=3)


@settings(max_examples=15)
@given(st.integers(1, 8), st.integers(8, 32), st.tuples(st.integers(3, 12), st.integers(3, 12)))
def test_any_sides(gpu, narrow, wide, size):
    check(
        narrowing((2, 8 * wide, *size), 8 * narrow), gpu, torch.float16, channels_last, roundings=3
    )
    check(
        widening((2, 8 * narrow, *size), 8 * wide), gpu, torch.float16, channels_last, roundings=3
    )


@pytest.mark.parametrize("case", TYPICAL, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_gradients_in_any_layout(case, layout, gpu):
    layouts = dict.fromkeys(("weight", "grad_output"), LAYOUTS[layout])
    layouts["input"] = LAYOUTS["misaligned_channels_last"]
    check(case, gpu, torch.bfloat16, layouts, roundings=3)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_a_mean_that_dwarfs_the_spread(case, gpu):
    case = type(case)(case.shape, case.options | {"activation": "silu"})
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


def test_opcheck(gpu):
    with Calls() as recorded:
        for case in TYPICAL:
            forward_and_backward(case, gpu, torch.bfloat16, channels_last)
    calls = [call for call in recorded.calls if "pointwise" in call[0].name()]
    assert len(calls) == 4
    for op, arguments in calls:
        detached = [one.detach() if torch.is_tensor(one) else one for one in arguments.values()]
        torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


BLOCKS = {
    "timm": lambda: timm.models._efficientnet_blocks.InvertedResidual(
        16, 16, exp_ratio=4, act_layer=torch.nn.SiLU
    ),
    "torchvision": lambda: torchvision.models.mobilenetv2.InvertedResidual(16, 24, 2, 6),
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
    assert called["_pointwise_forward"] == 2
    assert called["_batch_norm_train"] == (not (compiles and gpu == "cuda"))  # a small, lone norm
    assert output.stride() == channels_last(output).stride()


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
    assert called["_pointwise_forward"] == (x.dtype is torch.bfloat16)  # once it is channels-last


@pytest.mark.parametrize("batch, fused", [(2, 2), (8, 0), (44, 2)])
def test_a_wider_narrow_side_is_left_to_cudnn_at_middling_sizes(batch, fused, gpu):
    block = torchvision.models.mobilenetv2.InvertedResidual(40, 40, 1, 6)
    block = torch_ext.accelerate(block.to(gpu, memory_format=torch.channels_last))
    x = channels_last(noise(batch, 40, 30, 30, seed=0)).to(gpu, torch.bfloat16)
    with torch.autocast(gpu, torch.bfloat16), kernel_ops() as called:
        block(x)
    assert called["_pointwise_forward"] == fused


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
