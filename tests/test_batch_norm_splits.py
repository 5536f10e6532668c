"""Each way in which a GPU's blocks can share a channel, reached through a plan's runners-up."""

import pytest
import torch

from tests.cases import batch_norm
from tests.cases.batch_norm import norm
from tests.checks import DTYPES, H100, check, short
from tests.layouts import DENSE
from torch_ext._ops import batch_norm as ops

pytestmark = pytest.mark.usefixtures("no_small_kernels")

CHOICES = 24
CASES = [
    norm((24, 3, 75, 75), activation="relu", adds=True),  # more than a block can keep
    norm((9, 140, 8, 9), activation="silu"),  # more clusters than run at once
    norm((17, 24, 7, 7), activation="relu", adds=True),  # folded
    norm((2, 3, 4, 4)),  # which leaves most blocks nothing
]


@pytest.fixture
def choices():
    """Yields once for each runner-up, with the planners of a device set to take it."""

    def each(device):
        for choice in range(CHOICES):
            devices.add(device)
            torch.ops.torch_ext._replan(torch.empty(0, device=device), choice)
            yield choice

    devices = set()
    yield each
    for device in devices:
        torch.ops.torch_ext._replan(torch.empty(0, device=device), 0)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, choices):
    for _ in choices("cuda"):
        check(case, "cuda", dtype, DENSE["contiguous"])


@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("case", batch_norm.CASES[-3:] + CASES[1:], ids=str)
def test_where_a_cooperative_launch_is_refused(case, dtype, layout, choices, switch):
    switch(3)
    for _ in choices("cuda"):
        check(case, "cuda", dtype, DENSE[layout])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("largest", [1, 2, 4, 8])
def test_the_cases_reach_every_cluster_that_a_device_allows(largest, backward, choices):
    images = [torch.empty(case.shape, dtype=torch.bfloat16) for case in CASES]
    plans = [
        ops.plan(x, backward=backward, limits=(*H100[:3], largest))
        for _ in choices("cpu")
        for x in images
    ]
    for kernel in ("planes", "folded"):
        own = [plan for plan in plans if plan["kernel"] == kernel]
        reached = {plan.get("cluster", 1) for plan in own}
        meet_as_a_grid = (plan["parts"] > 1 and "cluster" not in plan for plan in own)
        assert any(meet_as_a_grid)
        assert reached == {size for size in (1, 2, 3, 4, 6, 8) if size <= largest}
