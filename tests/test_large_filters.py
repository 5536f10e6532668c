"""Large, long and dilated depthwise filters."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.cases.depthwise import conv
from tests.checks import DTYPES, H100, RTX_4090, check, check_on_gpu
from tests.layouts import DENSE, LAYOUTS
from torch_ext._ops.depthwise import plan

pytestmark = pytest.mark.usefixtures("no_small_kernels")


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 40), st.integers(1, 70)),
    k=st.tuples(st.integers(1, 20), st.integers(1, 36)),
    dilation=st.tuples(*[st.sampled_from([1, 1, 2, 3, 13])] * 2),
    overhang=st.sampled_from([0, 0, -2, 5]),
    dtype=st.sampled_from(DTYPES[:3]),
    layout=st.sampled_from([*DENSE.values(), *LAYOUTS.values()]),
)
def test_any_filter(sizes, k, dilation, overhang, dtype, layout, device):
    dilation = tuple(d if d * size < 60 else 1 for d, size in zip(dilation, k, strict=True))
    reaches = [d * (size - 1) + 1 for d, size in zip(dilation, k, strict=True)]
    padding = tuple(max(reach // 2 + overhang, 0) for reach in reaches)
    assume(all(s + 2 * p >= r for s, p, r in zip(sizes[2:], padding, reaches, strict=True)))
    check(conv(sizes, k, padding=padding, dilation=dilation), device, dtype, layout)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "k, dilation", [((13, 13), 1), ((21, 5), 1), ((7, 7), 3), ((1, 11), 1)], ids=str
)
def test_an_infinity_reaches_only_the_windows_that_hold_it(k, dilation, dtype, layout, device):
    case = conv((2, 4, 40, 70), k, padding="same", dilation=dilation)
    arguments = case.arguments(device, dtype, DENSE[layout])
    gradient = DENSE[layout](torch.ones_like(arguments["input"]))
    with torch.no_grad():
        arguments["input"][1, 2, 20, 33] = gradient[1, 2, 20, 33] = torch.inf
    output = case.ours(**arguments, **case.keywords())
    expected = torch.zeros(case.shape, dtype=torch.bool, device=device)
    rows, columns = (dilation * (size // 2) for size in k)
    expected[1, 2, 20 - rows : 21 + rows : dilation, 33 - columns : 34 + columns : dilation] = True
    for result in (output, *torch.autograd.grad(output, arguments["input"], gradient)):
        assert torch.equal(result.isinf(), expected) and not result.isnan().any()


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        conv((32, 320, 14, 14), 13, padding=6),
        conv((4, 64, 56, 56), 31, padding=15),
        conv((2, 64, 128, 256), (1, 11), padding=(0, 5)),
        conv((16, 96, 56, 56), (51, 5), padding=(25, 2)),
        conv((16, 128, 33, 33), 3, padding=6, dilation=6),
    ],
    ids=str,
)
def test_sizes_that_fill_the_gpu(case, dtype, layout):
    check_on_gpu(case, dtype, DENSE[layout])


def test_plans():
    lines = []
    for shape, k, dilation in [
        ((128, 320, 14, 14), (13, 13), 1),
        ((64, 128, 56, 56), (31, 31), 1),
        ((64, 96, 56, 56), (51, 5), 1),
        ((64, 96, 56, 56), (1, 11), 1),
        ((32, 256, 33, 33), (3, 3), 6),
        ((8, 4096, 2048), (4,), 1),
        ((64, 512, 1000), (31,), 1),
    ]:
        for dtype in (torch.bfloat16, torch.float32):
            kernels = []
            for order in (range(len(shape)), [0, *range(2, len(shape)), 1]):
                x = torch.empty_permuted(shape, list(order), dtype=dtype)
                weight = torch.empty(shape[1], 1, *k, dtype=dtype)
                for limits in (RTX_4090, H100):
                    chosen = plan(x, weight, 1, "same", dilation, backward=True, limits=limits)
                    assert chosen["shared_bytes"] <= limits[1] and chosen["workspace_bytes"] < 16e6
                kernels.append(chosen["kernel"])
            lines.append(f"{k} dilation {dilation} {dtype}: {', '.join(kernels)}")
    assert_expected_inline(
        "\n".join(lines),
        """\
(13, 13) dilation 1 torch.bfloat16: toeplitz_mma, toeplitz_mma
(13, 13) dilation 1 torch.float32: direct_stride1, direct_stride1
(31, 31) dilation 1 torch.bfloat16: toeplitz_mma, toeplitz_mma
(31, 31) dilation 1 torch.float32: direct_stride1, direct_stride1
(51, 5) dilation 1 torch.bfloat16: toeplitz_mma, toeplitz_mma
(51, 5) dilation 1 torch.float32: direct_stride1, direct_stride1
(1, 11) dilation 1 torch.bfloat16: toeplitz_mma, direct_stride1
(1, 11) dilation 1 torch.float32: direct_stride1, direct_stride1
(3, 3) dilation 6 torch.bfloat16: direct_stride1, direct_stride1
(3, 3) dilation 6 torch.float32: direct_stride1, direct_stride1
(4,) dilation 1 torch.bfloat16: conv1d_fma, conv1d_stream
(4,) dilation 1 torch.float32: conv1d_fma, conv1d_stream
(31,) dilation 1 torch.bfloat16: conv1d_mma, conv1d_mosaic_mma
(31,) dilation 1 torch.float32: conv1d_fma, conv1d_stream""",
    )
