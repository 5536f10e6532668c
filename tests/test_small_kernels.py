"""The kernels that a GPU runs on small problems. The other files' tests switch them off."""

import pytest
import torch
from expecttest import assert_expected_inline

from tests import test_batch_norm, test_chain, test_depthwise
from tests import test_values as test_values_file
from tests.cases import batch_norm, depthwise, group_norm
from tests.checks import DTYPES, H100, check, short
from tests.layouts import DENSE, channels_last
from torch_ext._ops import batch_norm as norm_ops
from torch_ext._ops import depthwise as depthwise_ops

TINY_PLANES = [
    depthwise.conv((33, 5, 5, 5), (1, 5), padding=2),
    depthwise.conv((32, 3, 7, 6), (1, 7), padding=(0, 3), activation="silu"),
]
CASES = [
    *TINY_PLANES,
    *(
        case
        for case in depthwise.CASES
        if case.tensors()["weight"].shape[2:] in [(k, k) for k in (3, 5, 7, 9)]
    ),
    *(depthwise.conv((1, 20, size, size), 3, padding=1) for size in (19, 28, 100)),  # clusters
    depthwise.conv((1, 21, 24, 24), 5, stride=2, padding=2),
    depthwise.conv((6, 57, 28, 28), 3, padding=1),  # too large, but no staging suits it
    *batch_norm.CASES,
    batch_norm.norm((1, 27, 75, 75), activation="relu"),
    batch_norm.norm((4, 2, 120, 120)),
    batch_norm.norm((2, 57, 20, 20), activation="relu6"),
    *(batch_norm.norm((1, channels, 14, 14), activation="silu") for channels in (27, 600, 2200)),
    batch_norm.norm((1, 3, 64, 64)),
    batch_norm.norm((2, 3, 61, 61), activation="gelu", adds=True),
    *group_norm.CASES,
    group_norm.group((3, 600, 4, 6), 30, activation="silu"),  # whose last block has fewer groups
    group_norm.instance((2, 520, 2, 4)),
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


def test_the_cases_reach_every_size_of_cluster():
    points, norms = set(), set()
    for case in (one for one in CASES if not isinstance(one, group_norm.GroupNorm)):
        tensors = case.tensors()
        for layout in DENSE.values() if tensors["input"].dim() == 4 else ():
            x = layout(tensors["input"].float())
            if case.name == "batch_norm":
                plan = norm_ops.plan(x, limits=H100)
                norms |= {plan["parts"]} if plan["kernel"] == "small" else set()
                continue
            window = {key: case.options[key] for key in case.options.keys() & {"stride", "padding"}}
            plan = depthwise_ops.plan(
                x, tensors["weight"].float(), **window, backward=True, limits=H100
            )
            if plan["kernel"] == "direct_square":
                points.add("workspace" if plan["workspace_bytes"] else plan["slots"])
    assert (points, norms) == ({1, 2, 4, 8, "workspace"}, {1, 2, 4, 8})


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", TINY_PLANES, ids=str)
def test_tiny_planes_are_not_tiled(case, backward):
    x, weight = (case.tensors()[name].bfloat16() for name in ("input", "weight"))
    padding = case.options["padding"]
    plan = depthwise_ops.plan(x, weight, 1, padding, backward=backward, limits=H100)
    assert plan["kernel"] == "direct_generic"


@pytest.mark.parametrize("largest", [1, 2, 4])
def test_no_cluster_is_larger_than_the_device_allows(largest):
    limits, sizes = (*H100[:3], largest), set()
    for side in range(4, 120, 5):
        x, weight = torch.empty(1, 8, side, side), torch.empty(8, 1, 3, 3)
        norm = norm_ops.plan(x, limits=limits)
        points = depthwise_ops.plan(x, weight, 1, 1, backward=True, limits=limits)
        sizes |= {norm["parts"]} if norm["kernel"] == "small" else set()
        sizes |= set() if points["workspace_bytes"] else {points["slots"]}
    assert max(sizes) == largest


@pytest.mark.cuda
def test_the_device_is_asked_for_its_clusters():
    *_, capability, largest = torch.ops.torch_ext._cuda_limits(0)
    assert largest in ((1, 2, 4, 8) if capability >= 90 else (1,))
    assert (
        largest == 8
        or "MIG" in (name := torch.cuda.get_device_name())
        or " H" not in name
        or capability < 90
    )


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
(1, 180, 14, 14) stride 196: direct_square 180x7, small 180x2
(1, 180, 14, 14) stride 1: direct_square 156x8, small 45x7
(1, 24, 56, 56) stride 3136: direct_square 312x8, small 192x4
(1, 24, 56, 56) stride 1: direct_square 392x8, small 48x8
(8, 57, 28, 28) stride 784: nchw_mma 456x4, small 114x16
(8, 57, 28, 28) stride 1: direct_walk 448x4, small 64x16
(64, 57, 28, 28) stride 784: nchw_mma 627x4, planes 171x8
(64, 57, 28, 28) stride 1: direct_walk 896x4, folded 116x16""",
    )
