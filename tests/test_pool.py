"""What is peculiar to average pooling."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_ext
from tests.cases.pool import CASES, TYPICAL, adaptive, pool
from tests.checks import DTYPES, H100, assert_close, check, check_on_gpu, message_of, noise, short
from tests.layouts import DENSE, LAYOUTS, channels_last, poison
from torch_ext import nn
from torch_ext._ops.avg_pool import plan
from torch_ext.functional import adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d


@st.composite
def poolings(draw):
    axes = draw(st.integers(1, 2))
    longest = 400 if axes == 1 else 40
    sizes = [draw(st.integers(1, longest) | st.sampled_from([8, 16, 32])) for _ in range(axes)]
    shape = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5, 8, 16])), *sizes
    if draw(st.integers(0, 3)) == 0:
        return adaptive(shape, tuple(draw(st.integers(1, 50)) for _ in sizes))
    kernels = tuple(draw(st.integers(1, 5) | st.integers(1, longest)) for _ in sizes)
    strides = tuple(draw(st.integers(1, 3) | st.integers(1, k + 2)) for k in kernels)
    pads = tuple(draw(st.integers(0, k // 2)) for k in kernels)
    assume(all(size + 2 * p >= k for size, p, k in zip(sizes, pads, kernels, strict=True)))
    options = {"ceil_mode": draw(st.booleans()), "count_include_pad": draw(st.booleans())}
    if axes == 2:
        options["divisor_override"] = draw(st.sampled_from([None, None, 3]))
    return pool(shape, kernels, strides, pads, **options)


layouts = st.sampled_from([*DENSE.values(), *LAYOUTS.values()])


@given(case=poolings(), dtype=st.sampled_from(DTYPES), layout=layouts, other=st.none() | layouts)
def test_any_pooling(case, dtype, layout, other, device):
    check(case, device, dtype, {"input": layout, "grad_output": other or layout})


def test_overhanging_windows_and_a_given_divisor(device):
    row = torch.tensor([[1.0, 2, 3, 4, 5]], device=device)
    assert avg_pool1d(row, 2, ceil_mode=True).tolist() == [[1.5, 3.5, 5]]
    assert avg_pool1d(row, 2, 2, 1, True, False).tolist() == [[1, 2.5, 4.5]]
    sums = avg_pool2d(torch.ones(1, 3, 3, device=device), 3, 1, 1, divisor_override=2)
    assert sums.tolist() == [[[2, 3, 2], [3, 4.5, 3], [2, 3, 2]]]


def test_padded_channels_last_backward(device):
    x = channels_last(torch.randn(1, 2, 4, 4, device=device)).requires_grad_()
    y = avg_pool2d(x, 2, 1, 1)
    y.backward(torch.ones_like(y))
    assert x.grad.eq(1).all()
    check(pool((1, 2, 4, 4), 2, 1, 1), device, torch.float32, channels_last)


@pytest.mark.parametrize("stride", [None, 0, (0, 2), []], ids=str)
def test_a_missing_stride_is_the_kernel_size(stride, device):
    x = torch.randn(2, 3, 9, 8, device=device)
    assert_close(avg_pool2d(x, (3, 2), stride), F.avg_pool2d(x.double(), (3, 2)))
    assert_close(torch.ops.torch_ext.avg_pool2d(x, (3, 2), stride or []), avg_pool2d(x, (3, 2)))


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("outlier", [torch.inf, torch.nan, 1e30])
@pytest.mark.parametrize(
    "case",
    [*[pool((2, 8, 2400), k, 1, 1) for k in (3, 25, 1000)], pool((2, 8, 32, 32), 9, 2), TYPICAL[2]],
    ids=str,
)
def test_an_outlier_reaches_only_the_windows_that_hold_it(case, outlier, layout, device):
    def results(function, x):
        y = function(x.requires_grad_(), **case.options)
        gradient = torch.ones_like(y)
        gradient[(1, 3, *(size // 2 for size in y.shape[2:]))] = outlier
        return y, *torch.autograd.grad(y, x, gradient)

    x = case.tensors()["input"].float()
    x[(1, 3, *(size // 2 for size in x.shape[2:]))] = outlier
    exact = results(case.stock, x.double())
    for found, expected in zip(results(case.ours, DENSE[layout](x.to(device))), exact, strict=True):
        torch.testing.assert_close(found.cpu(), expected.float(), equal_nan=True)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short)
def test_long_windows_lose_nothing(dtype, layout, device):
    x = DENSE[layout]((noise(1, 8, 400, 500, seed=0) + 1000).to(device, dtype))
    assert_close(adaptive_avg_pool2d(x, 1), x.double().mean((2, 3), keepdim=True))
    assert_close(avg_pool2d(x, (400, 300), 100), F.avg_pool2d(x.double(), (400, 300), 100))


@pytest.mark.parametrize("of_input", DENSE)
@pytest.mark.parametrize("of_out", LAYOUTS)
def test_out_in_any_layout_leaves_its_gaps_alone(of_out, of_input, device):
    for case in [*TYPICAL, *CASES[-4:], pool((2, 8, 16, 32), 2), pool((2, 8, 40, 45), 31, 1)]:
        x = DENSE[of_input](case.tensors()["input"].to(device, torch.bfloat16))
        exact = case.stock(x.double(), **case.options)
        out = LAYOUTS[of_out](poison(x, exact.shape))
        memory, version = x.new_empty(0).set_(out.untyped_storage()), out._version
        assert case.ours(x, **case.options, out=out) is out and out._version > version
        assert_close(out, exact)
        assert memory.isnan().sum() == memory.numel() - out.numel()


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short)
@pytest.mark.parametrize("compiles", [False, True])
def test_out_with_a_gap_after_each_row(compiles, dtype, device):
    x = torch.randn(2, 1, 32, device=device).to(dtype)
    memory = poison(x, [64])
    call = torch.compile(avg_pool1d, fullgraph=True) if compiles else avg_pool1d
    out = call(x, 2, 2, out=memory.as_strided((2, 1, 16), (32, 16, 1)))
    atol, rtol = (1e-5, 1e-4) if dtype is torch.float32 else (1e-3, 1e-2)
    torch.testing.assert_close(out.float(), F.avg_pool1d(x.float(), 2), atol=atol, rtol=rtol)
    assert memory.view(2, 32)[:, 16:].isnan().all()


def test_odd_and_meaningless_strides(device):
    def cropped_and_transposed(tensor):
        buffer = poison(tensor, [2, tensor.size(2), 50])
        return buffer[..., :42].transpose(1, 2).copy_(tensor)

    check(pool((2, 42, 64), 3, 1, 1), device, torch.bfloat16, cropped_and_transposed)
    strides = {"input": (6, 1, 384, 1), "grad_output": (6, 1, 6, 6)}
    odd = {n: lambda t, s=s: t.as_strided(t.shape, s) for n, s in strides.items()}
    check(pool((64, 6, 1, 1), 3, 1, 1), device, torch.float32, odd)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", [(70000, 2, 3, 3), (2, 70000, 3, 3), (1, 2, 70000, 3)], ids=str)
def test_beyond_the_grid_limits(shape, layout, device):
    for case in (pool(shape, 3, 1, 1), adaptive(shape, 1)):
        check(case, device, torch.float32, DENSE[layout])


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "case",
    [
        *[pool((32, 64, 56, 56), *window) for window in [(2, 2, 0), (3, 1, 1), (3, 2, 1)]],
        pool((64, 96, 35, 35), 3, 1, 1, count_include_pad=False),
        pool((16, 64, 16000), 160, 80),
        adaptive((256, 1280, 7, 7), 1),
        adaptive((64, 96, 56, 56), 1),
    ],
    ids=str,
)
def test_sizes_that_fill_the_gpu(case, layout):
    check_on_gpu(case, torch.bfloat16, DENSE[layout])


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
def test_over_two_billion_elements(layout):
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    x = torch.empty(
        33, 64, 1024, 1024, dtype=torch.half, device="cuda", memory_format=memory_format
    )
    x.normal_().requires_grad_()
    for case in (pool(x.shape, 3, 1, 1), adaptive(x.shape, 1), pool(x.shape, (1, 25), 1)):
        y, tail = case.ours(x, **case.options), x[-1:].detach().double().requires_grad_()
        exact = case.stock(tail, **case.options)
        assert_close(y[-1:], exact)
        gradient = torch.randn_like(y) * 1000
        found, expected = torch.autograd.grad([y, exact], [x, tail], [gradient, gradient[-1:]])
        assert_close(found[-1:], expected)


def test_unbatched_inputs_kept_sizes_and_empty_outputs(device):
    x = torch.randn(6, 7, 5, device=device, requires_grad=True).permute(2, 0, 1)
    for name, input, argument in [
        ("avg_pool2d", x, 2),
        ("avg_pool1d", x[:, 0], 3),
        ("adaptive_avg_pool1d", x[:, 0], 4),
        ("adaptive_avg_pool2d", x, (None, 2)),
        ("adaptive_avg_pool2d", x[None], (3, None)),
    ]:
        ours, stock = (
            getattr(module, name)(input, argument) for module in (torch_ext.functional, F)
        )
        assert ours.is_contiguous() or input.dim() == 4
        gradients = [
            torch.autograd.grad(y.relu_().square().sum(), x)[0] for y in (ours, stock.clone())
        ]
        torch.testing.assert_close([ours, gradients[0]], [stock.relu(), gradients[1]])
    empty = adaptive_avg_pool2d(x, (0, 3))
    assert empty.shape == (5, 0, 3) and not torch.autograd.grad(empty.sum(), x)[0].any()


def test_backward_keeps_no_tensor(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = avg_pool2d(torch.randn(2, 3, 4, 4, device=device, requires_grad=True), 2)
    assert y.requires_grad and not saved


def test_layers_and_accelerate(device):
    settings = {
        "AvgPool2d": (3, 2, 1, True, False, 4),
        "AdaptiveAvgPool2d": ((None, 5),),
        "Flatten": (2,),
        "AvgPool1d": (4, 3, 2, True, False),
        "AdaptiveAvgPool1d": (3,),
    }
    model = torch.nn.Sequential(*(getattr(torch.nn, n)(*given) for n, given in settings.items()))
    x = torch.randn(2, 4, 12, 14, device=device)
    expected, text = model(x.double()), repr(model)
    model = pickle.loads(pickle.dumps(torch_ext.accelerate(model)))
    for layer, name in zip(model, settings, strict=True):
        assert type(layer) is getattr(nn, name, torch.nn.Flatten)
    assert repr(model) == text
    for call in (model, torch.fx.symbolic_trace(model), torch.compile(model, fullgraph=True)):
        assert_close(call(x), expected)


def test_bad_input_raises_before_anything_is_written(device):
    x = torch.ones(2, 3, 8, device=device)
    out = torch.zeros(2, 3, 4, device=device)
    calls = [
        lambda: avg_pool1d(x, 0, out=out),
        lambda: avg_pool2d(x, (2, -1)),
        lambda: avg_pool1d(x, 2, -1, out=out),
        lambda: avg_pool1d(x, 3, 2, 2, out=out),
        lambda: avg_pool1d(x, 3, 2, -1, out=out),
        lambda: avg_pool1d(x, 11, 1, 1, out=out),
        lambda: avg_pool1d(x, (2, 2), out=out),
        lambda: avg_pool2d(x, 2.0),
        lambda: avg_pool2d(x, 2, divisor_override=0),
        lambda: avg_pool1d(x, 2**31, 1, 2**30, out=x.new_empty(2, 3, 9)),
        lambda: avg_pool2d(x[0], 2),
        lambda: avg_pool1d(x[..., :0], 2, padding=1),
        lambda: avg_pool1d(x.long(), 2),
        lambda: avg_pool1d([1.0, 2.0], 2),
        lambda: avg_pool1d(x, 4, out=out),
        lambda: avg_pool1d(x, 2, out=out.half()),
        lambda: avg_pool1d(x, 2, out=out[:1].expand(2, 3, 4)),
        lambda: avg_pool1d(x, 2, out=x[..., :4]),
        lambda: avg_pool1d(x.clone().requires_grad_(), 2, out=out),
        lambda: adaptive_avg_pool1d(x, -1),
        lambda: adaptive_avg_pool2d(x, (1, 2, 3)),
        lambda: torch.ops.torch_ext._pool(x, out, [2, 3, 0, 1, 0], False),
        lambda: torch.ops.torch_ext._pool(x, out[:1], [2, 2, 0, 1, 0], False),
        lambda: torch.ops.torch_ext._pool(x, out, [2, 2], False),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.avg_pool1d: expected a positive kernel_size, got [0]
RuntimeError: torch_ext.avg_pool2d: expected a positive kernel_size, got [2, -1]
RuntimeError: torch_ext.avg_pool1d: expected a positive stride, or 0 for the kernel size, got [-1]
RuntimeError: torch_ext.avg_pool1d: expected padding from 0 to half of kernel_size [3], got [2]
RuntimeError: torch_ext.avg_pool1d: expected padding from 0 to half of kernel_size [3], got [-1]
RuntimeError: torch_ext.avg_pool1d: expected a kernel_size that fits the padded input, [10], got [11]
TypeError: torch_ext.avg_pool1d: expected kernel_size to be one integer, got (2, 2)
TypeError: torch_ext.avg_pool2d: expected kernel_size to be one or two integers, got 2.0
RuntimeError: torch_ext.avg_pool2d: expected divisor_override other than zero, got 0
RuntimeError: torch_ext.avg_pool1d: expected windows that start within the input and span under 2^30, got 9 of kernel 2147483648, stride 1 and padding 1073741824 over 8
RuntimeError: torch_ext.avg_pool2d: expected input of shape [N, C, H, W] or [C, H, W], with H, W from 1 to 2^30 - 1, got [3, 8]
RuntimeError: torch_ext.avg_pool1d: expected input of shape [N, C, L] or [C, L], with L from 1 to 2^30 - 1, got [2, 3, 0]
RuntimeError: torch_ext.avg_pool1d: expected input to be float16, bfloat16, float32 or float64, got int64
TypeError: torch_ext.avg_pool1d: expected input to be a tensor, got list
RuntimeError: torch_ext.avg_pool1d: expected out of shape [2, 3, 2], got [2, 3, 4]
RuntimeError: torch_ext.avg_pool1d: expected out to be float32, got float16
RuntimeError: torch_ext.avg_pool1d: expected out not to overlap itself, got shape [2, 3, 4] with strides [0, 4, 1]
RuntimeError: torch_ext.avg_pool1d: expected out to have memory of its own, got memory that overlaps input
RuntimeError: torch_ext.avg_pool1d: expected no argument to require a gradient when out is given, got one that does; drop out, or call under torch.no_grad()
RuntimeError: torch_ext.adaptive_avg_pool1d: expected output_size from 0 to 2^30 - 1, got [-1]
TypeError: torch_ext.adaptive_avg_pool2d: expected output_size to be one or two integers, got (1, 2, 3)
RuntimeError: torch_ext.avg_pool1d: expected windows that start within the input and span under 2^30, got 4 of kernel 2, stride 3 and padding 0 over 8
RuntimeError: torch_ext.avg_pool1d: expected out of shape [2, 3, 4], got [1, 3, 4]
RuntimeError: torch_ext.avg_pool: expected a window of 5, 8 or 11 numbers, got [2, 2]""",
    )
    assert x.eq(1).all() and not out.any()


def test_plans():
    lines = []
    for shape, window, pooled in [
        ((64, 512, 4096), (2, 2, 0), [2048]),
        ((32, 862, 744), (25, 1, 0), [720]),
        ((32, 64, 16000), (160, 80, 0), [199]),
        ((32, 64, 16000), (1000, 1, 0), [15001]),
        ((128, 64, 35, 35), (3, 3, 1, 1, 1, 1), [35, 35]),
        ((16, 8, 352, 352), (31, 31, 1, 1, 15, 15), [352, 352]),
        ((256, 96, 56, 56), (0,) * 6, [1, 1]),
        ((1, 8, 1024, 1024), (0,) * 6, [1, 1]),
    ]:
        for name in DENSE:
            order = [0, *range(2, len(shape)), 1] if name == "channels_last" else range(len(shape))
            images = [
                torch.empty_permuted(sizes, list(order), dtype=torch.bfloat16)
                for sizes in (shape, [*shape[:2], *pooled])
            ]
            forward = plan(*images, (*window, 1, 0), False, H100)["kernel"]
            backward = plan(*reversed(images), (*window, 1, 0), True, H100)["kernel"]
            lines.append(f"{shape} {window[0]} {name}: {forward}; backward {backward}")
    assert_expected_inline(
        "\n".join(lines),
        """\
(64, 512, 4096) 2 contiguous: packs; backward packs
(64, 512, 4096) 2 channels_last: channels; backward channels
(32, 862, 744) 25 contiguous: segments; backward segments
(32, 862, 744) 25 channels_last: channels in runs; backward channels in runs
(32, 64, 16000) 160 contiguous: reduce; backward repeat
(32, 64, 16000) 160 channels_last: channels in runs; backward channels
(32, 64, 16000) 1000 contiguous: scan; backward scan
(32, 64, 16000) 1000 channels_last: channels in runs, channels by totals; backward channels in runs, channels by totals
(128, 64, 35, 35) 3 contiguous: stretches; backward stretches
(128, 64, 35, 35) 3 channels_last: channels; backward channels
(16, 8, 352, 352) 31 contiguous: scan, channels in runs; backward scan, channels in runs
(16, 8, 352, 352) 31 channels_last: channels in runs, channels in runs; backward channels in runs, channels in runs
(256, 96, 56, 56) 0 contiguous: reduce; backward spread
(256, 96, 56, 56) 0 channels_last: gather_pixels; backward channels
(1, 8, 1024, 1024) 0 contiguous: reduce, reduce; backward spread
(1, 8, 1024, 1024) 0 channels_last: channels in runs, channels by totals, gather_pixels; backward channels""",
    )
