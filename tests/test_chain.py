"""A depthwise convolution fused with the norms on either side of it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import DTYPES, KINKS, Case, assert_close, check, copies, kernel_ops, noise, short
from tests.hosted import VECTORS, clear_of_kinks
from tests.layouts import DENSE, LAYOUTS, channels_last
from tests.recording import Calls
from torch_ext._ops.batch_norm import Norm
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.run import run

pytestmark = pytest.mark.usefixtures("no_small_kernels", "hosts_on_tensor_cores")


class Chain(Case):
    """`first` and `second` are None for no norm, or (whether it trains, its activation)."""

    name = "chain"
    buffers = ("first_mean", "first_var", "second_mean", "second_var")

    def tensors(self):
        channels, k = self.shape[1], self.options["k"]
        tensors = {"input": 2 * noise(*self.shape, seed=1) + noise(channels, 1, 1, seed=2)}
        tensors["weight"] = noise(channels, 1, k, k, seed=3) / k
        if not self.options["second"] or not self.options["second"][0]:  # or its gradient is 0
            tensors["bias"] = noise(channels, seed=4)
        for seed, which in enumerate(("first", "second")):
            values = noise(4, channels, seed=5 + seed) / 2
            values[1:3] = values[1:3].abs() + 0.75
            # Unshifted, the first scale would be undone by the second norm, and have no gradient.
            values[3] -= int(which == "first")
            if self.options[which]:
                tensors |= {f"{which}_{name}": v for name, v in zip(VECTORS, values, strict=True)}
        tensors = {name: tensor.bfloat16().double() for name, tensor in tensors.items()}
        settings = self.options["first"] or (False, None)
        return tensors | {"input": clear_of_kinks(tensors["input"], tensors, *settings, "first_")}

    @staticmethod
    def ours(input, weight, k, stride, pad, first, second, bias=None, **vectors):
        def norm(which, settings):
            own = (vectors[f"{which}_{name}"] for name in VECTORS)
            return [Norm(*own, settings[0], activation=settings[1])] if settings else []

        convolution = Depthwise(2, weight, bias, stride, pad)
        return run(input, [*norm("first", first), convolution, *norm("second", second)])

    @staticmethod
    def stock(input, weight, k, stride, pad, first, second, bias=None, **vectors):
        def norm(x, which, settings):
            own = (vectors.get(f"{which}_{name}") for name in VECTORS)
            return (
                activate(F.batch_norm(x, *own, settings[0]), settings[1], 0.01) if settings else x
            )

        y = F.conv2d(norm(input, "first", first), weight, bias, stride, pad, groups=len(weight))
        return norm(y, "second", second)

    def kinks(self, arguments):
        second = self.options["second"]
        plain = self.options | {"second": second and (second[0], None)}
        return KINKS.get(second and second[1], []), self.stock(**arguments, **plain)


def chain(shape, k=3, stride=1, pad=None, first=(True, "relu6"), second=(True, "relu6")):
    pad = k // 2 if pad is None else pad
    return Chain(shape, {"k": k, "stride": stride, "pad": pad, "first": first, "second": second})


TYPICAL = [chain((4, 24, 14, 14)), chain((3, 10, 17, 11), 5, 2, first=(True, "silu"), second=None)]
CASES = [
    *TYPICAL,
    *[chain((3, 16, 13, 20), k, s, pad) for k in (3, 5) for s in (1, 2) for pad in (0, k // 2)],
    *[chain((4, 8, 9, 9), first=(True, name), second=None) for name in (None, *ACTIVATIONS)],
    chain((2, 58, 37, 41), stride=2),
    chain((16, 200, 7, 7)),
    chain((4, 8, 9, 9), first=None),
    chain((4, 8, 9, 9), first=(False, "relu"), second=(False, "silu")),
    chain((4, 7, 9, 9)),
    chain((2, 8, 12, 12), 7),
    *[
        chain((19, 24, *size), k, first=(True, "silu"))
        for k in (5, 7)
        for size in [(7, 7), (23, 19)]
    ],
    chain((3, 16, 21, 131), 5, pad=1, first=None),
    chain((3, 16, 14, 14), 5, first=(False, "relu")),
    chain((2, 8, 12, 12), 4, 3),
]


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, layout, device):
    check(case, device, dtype, DENSE[layout], roundings=3)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("k, stride", [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (9, 1)])
@pytest.mark.parametrize("first", [None, (False, "hardswish")], ids=str)
@pytest.mark.parametrize("width", [14, 18])
def test_inference(width, first, k, stride, dtype, layout, device):
    case = chain((3, 20, 15, width), k, stride, first=first, second=(False, "relu"))
    arguments = case.arguments(device, dtype, DENSE[layout])
    with torch.no_grad():
        arguments["input"][1, 3, 7, 7] = torch.nan
        with Calls() as recorded:
            found = case.ours(**arguments, **case.options)
        exact = case.stock(**copies(arguments, "cpu", torch.float64), **case.options)
        assert_close(found, exact, case.stock(**copies(arguments, "cpu"), **case.options))
    is_folded = device == "cpu" or (k < 9 and dtype != torch.float64)
    assert any("normed_infer" in op.name() for op, _ in recorded.calls) == is_folded


@pytest.mark.parametrize("case", TYPICAL, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_input_or_the_gradient(case, layout, device):
    for name in case.images:
        layouts = dict.fromkeys(case.images, channels_last) | {name: LAYOUTS[layout]}
        check(case, device, torch.float32, layouts, roundings=3)


@pytest.mark.parametrize(
    "wanted", ["input", "weight", "first_scale", "first_shift", "second_shift"]
)
@pytest.mark.parametrize(
    "case, dtype",
    [
        (TYPICAL[0], torch.float32),
        *((chain((4, 24, side, side), 5), torch.float16) for side in (7, 20)),
    ],
    ids=short,
)
def test_one_gradient_at_a_time(wanted, case, dtype, device):
    arguments = case.arguments(device, dtype, channels_last)
    for name, tensor in arguments.items():
        tensor.requires_grad_(name == wanted)
    check(case, device, dtype, channels_last, arguments=arguments, roundings=3)


@settings(max_examples=30)
@given(st.data())
def test_random_shapes(device, data):
    k, stride = data.draw(st.sampled_from([3, 5])), data.draw(st.integers(1, 2))
    ranges = (4, 9), (6, 40), (k + 2, 30), (k + 2, 70)
    shape = tuple(data.draw(st.integers(*limits)) for limits in ranges)
    case = chain(shape, k, stride, data.draw(st.integers(0, k // 2)), (True, "silu"), (True, None))
    dtype = data.draw(st.sampled_from(DTYPES[:3]))
    check(case, device, dtype, channels_last, roundings=3)


def test_the_normalised_input_is_neither_written_nor_saved(device):
    case, saved = chain((4, 16, 16, 16), stride=2), []
    arguments = case.arguments(device, torch.bfloat16, channels_last)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, kernel_ops() as called:
        case.ours(**arguments, **case.options).sum().backward()
    assert sum(tensor.shape == case.shape for tensor in saved) == 1
    del called["_depthwise_hosts"]  # asked once a shape
    assert called == {
        "_batch_norm_measure": 1,
        "_depthwise_normed_forward": 1,
        "_batch_norm_train": 1,
        "_batch_norm_backward": 2,
        "_depthwise_normed_backward": 1,
    }


def test_a_large_mean_keeps_its_spread(device):
    case = chain((8, 4, 32, 32), pad=0, first=None, second=(True, None))
    arguments = case.arguments(device, torch.float32, channels_last)
    with torch.no_grad():
        arguments["input"] += 1e4
        arguments["weight"].zero_()[..., 1, 1] = 1
        exact = case.stock(**copies(arguments, "cpu", torch.float64), **case.options)
        found = case.ours(**arguments, **case.options)
    torch.testing.assert_close(found.cpu().double(), exact, rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short)
def test_a_large_constant_channel(dtype, device):
    case = chain((32, 32, 40, 40), first=(True, "silu"), second=None)
    arguments = case.arguments(device, dtype, channels_last)
    with torch.no_grad():
        arguments["input"][:, 0] = 1000
        found = case.ours(**arguments, **case.options)
        exact = case.stock(**copies(arguments, "cpu", torch.float64), **case.options)
    assert_close(found[:, 0], exact[:, 0], roundings=2)


def test_nan_stays_in_its_channel(device):
    arguments = TYPICAL[0].arguments(device, torch.bfloat16, channels_last)
    with torch.no_grad():
        arguments["input"][1, 2, 3, 4] = torch.nan
    is_nan = TYPICAL[0].ours(**arguments, **TYPICAL[0].options).isnan()
    assert is_nan[:, 2].all() and is_nan.sum() == is_nan[:, 2].numel()


@pytest.mark.parametrize("training", [False, True])
def test_first_and_second_derivatives(training, device):
    case = chain((3, 2, 4, 4), first=(training, "silu"), second=(training, "gelu"))
    arguments = case.arguments(device, layout=channels_last)
    leaves = {name: t for name, t in arguments.items() if t.requires_grad}

    def call(*values):
        given = copies(arguments, device) | dict(zip(leaves, values, strict=True))
        return case.ours(**given, **case.options)

    assert torch.autograd.gradcheck(call, [*leaves.values()], fast_mode=True)
    assert torch.autograd.gradgradcheck(call, [*leaves.values()], fast_mode=True, nondet_tol=1e-12)


def test_repeats_bit_for_bit(device):
    runs = [check(CASES[-7], device, torch.float32, channels_last, roundings=3) for _ in range(3)]
    torch.testing.assert_close(runs[1:], runs[:2], rtol=0, atol=0)


def test_kernel_ops_agree_with_their_fakes(device):
    x, weight, *vectors = (
        t.detach() for t in TYPICAL[0].arguments(device, torch.float32, channels_last).values()
    )
    ops, convolution, affine = torch.ops.torch_ext, (x, weight, vectors[0], [1] * 8), vectors[2:4]
    measuring = x, *affine, *vectors[:2], None, True, False, 0.1, 1e-5
    first = ops._batch_norm_measure(*measuring), *affine, 1, 0.0
    for op, arguments in [
        (ops._batch_norm_measure, measuring),
        (ops._depthwise_normed_forward, (*convolution, *first, True)),
        (ops._depthwise_normed_forward, (*convolution, *first, False)),
        (ops._depthwise_normed_backward, (x + 1, *convolution, *first, True, True)),
        (ops._depthwise_normed_infer, (*convolution, *[*vectors[4:], 1e-5, 1, 0.0] * 2)),
    ]:
        report = torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
        assert set(report.values()) == {"SUCCESS"}
