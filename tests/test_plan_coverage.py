"""Every kernel that a GPU's plans can choose is chosen for a case that the tests of values run."""

import json
import re
from pathlib import Path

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
    if name.startswith("depthwise_"):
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


def test_every_kernel_is_reached(switch):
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
    wanted |= {("batch_norm", "folded", way, True) for way in both}
    wanted |= {("pool", name) for name in kernels_in("avg_pool")}
    wanted |= {
        ("pool", name) for name in ("channels in runs", "planes in runs", "channels by totals")
    }
    wanted |= {("pool", f"{name} in depth") for name in ("channels", "planes", "packs")}
    wanted |= {("batch_norm", "small", way, False) for way in both}
    for limits in (H100, RTX_4090):
        reached = set()
        for bits in (0, 1):  # as in test_small_kernels, and as in test_values
            switch(bits)
            reached |= {plan for call in recorded.calls for plan in plans_of(*call, limits)}
        assert wanted - reached == set()
