"""The kernels that a GPU runs on small problems. The other files' tests switch them off."""

import pytest
import torch
from expecttest import assert_expected_inline

from tests import test_batch_norm, test_chain, test_depthwise
from tests import test_values as test_values_file
from tests.cases import batch_norm, depthwise
from tests.checks import DTYPES, H100, check, short
from tests.layouts import DENSE, channels_last
from torch_ext.ops import batch_norm as norm_ops
from torch_ext.ops import depthwise as depthwise_ops

CASES = [
    *(
        case
        for case in depthwise.CASES
        if case.tensors()["weight"].shape[2:] in [(k, k) for k in (3, 5, 7, 9)]
    ),
    *batch_norm.CASES,
    *(batch_norm.norm((1, channels, 14, 14), activation="silu") for channels in (27, 600, 2200)),
    batch_norm.norm((1, 3, 64, 64)),
    batch_norm.norm((2, 3, 61, 61), activation="gelu", adds=True),
]


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, layout, device):
    check(case, device, dtype, DENSE[layout])


test_all_images_in_one_layout = test_values_file.test_all_images_in_one_layout
test_one_gradient_at_a_time = test_values_file.test_one_gradient_at_a_time
test_expanded_arguments = test_values_file.test_expanded_arguments
test_large_mean = test_batch_norm.test_large_mean
test_first_value_is_an_outlier = test_batch_norm.test_first_value_is_an_outlier
test_nan_stays_in_its_channel = test_batch_norm.test_nan_stays_in_its_channel
test_non_finite_values = test_depthwise.test_non_finite_values_stay_in_their_windows
test_inference_with_a_folded_norm = test_chain.test_inference


def test_plans():
    lines = []
    for shape in [(1, 180, 14, 14), (1, 24, 56, 56), (8, 57, 28, 28), (64, 57, 28, 28)]:
        for x in (torch.empty(shape).bfloat16(), channels_last(torch.empty(shape).bfloat16())):
            weight = x.new_empty(shape[1], 1, 3, 3)
            plans = depthwise_ops.plan(x, weight, 1, 1, limits=H100), norm_ops.plan(x, limits=H100)
            found = (f"{p['kernel']} {p['blocks']}x{p['warps']}" for p in plans)
            lines.append(f"{shape} stride {x.stride(1)}: {', '.join(found)}")
    assert_expected_inline(
        "\n".join(lines),
        """\
(1, 180, 14, 14) stride 196: points 180x7, small 180x2
(1, 180, 14, 14) stride 1: points 150x8, small 90x4
(1, 24, 56, 56) stride 3136: points 312x8, small 24x16
(1, 24, 56, 56) stride 1: points 392x8, small 12x16
(8, 57, 28, 28) stride 784: points 513x8, small 57x16
(8, 57, 28, 28) stride 1: points 528x8, pixels 132x16
(64, 57, 28, 28) stride 784: planes_mma 627x4, planes 57x16
(64, 57, 28, 28) stride 1: points 528x8, pixels 132x16""",
    )
