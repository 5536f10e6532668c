"""Every kernel that a GPU's plans can choose is chosen for a case that test_values runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases import CASES
from tests.checks import H100, RTX_4090
from tests.layouts import DENSE
from tests.recording import Calls, forward_and_backward

ROOT = Path(__file__).parents[1]


def kernels_in(operator):
    text = (ROOT / "csrc" / operator / "plan.h").read_text()
    return set(re.findall(r"\w+", re.search(r"enum class Kernel[^{]*\{(.*?)\}", text, re.S)[1]))


def plans_of(op, given, limits):
    ops, name = torch.ops.torch_ext, op.name().removeprefix("torch_ext::_")
    is_backward = "backward" in name
    if name.startswith("depthwise"):
        plan = ops._depthwise_plan(
            given["input"], given["weight"], given["window"], is_backward, limits
        )
        yield "depthwise", json.loads(plan)["kernel"], is_backward
    elif name == "pool":
        for kernel in json.loads(ops._pool_plan(*given.values(), limits))["kernel"].split(", "):
            yield "pool", kernel
    elif name in ("batch_norm_train", "batch_norm_backward"):
        plan = json.loads(ops._batch_norm_plan(given["input"], False, is_backward, limits))
        yield "batch_norm", plan["kernel"], is_backward, plan["parts"] > 1


def test_every_kernel_is_reached():
    with Calls() as recorded:
        for case in CASES:
            for layout in DENSE.values():
                for dtype in (torch.bfloat16, torch.float32):
                    forward_and_backward(case, "cpu", dtype, layout)
    both = False, True
    wanted = {
        ("depthwise", name, way) for name in kernels_in("depthwise") - {"cpu"} for way in both
    }
    wanted |= {
        ("batch_norm", name, a, b) for name in ("pixels", "planes") for a in both for b in both
    }
    wanted |= {("pool", name) for name in kernels_in("pool")}
    wanted |= {
        ("pool", name) for name in ("channels in runs", "planes in runs", "channels by totals")
    }
    for limits in (H100, RTX_4090):
        reached = {plan for call in recorded.calls for plan in plans_of(*call, limits)}
        assert wanted - reached == set()


@pytest.mark.cuda
def test_batch_norm_where_a_cooperative_launch_is_refused():
    tests = "tests/test_values.py::test_values", "-k", "batch_norm and (x75 or x28)"
    command = sys.executable, "-m", "pytest", "-xq", "-m", "cuda", *tests
    environment = os.environ | {"_TORCH_EXT_NO_COOPERATIVE_LAUNCH": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
