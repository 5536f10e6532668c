"""torch.compile's cache serves a second process, and not another version of the package."""

import shutil

from tests.test_package import ROOT, python

SCRIPT = """
import copy, torch, torch_ext
from torch._dynamo.utils import counters
from torch_ext.fusion.backend import backend

torch.manual_seed(0)
layers = torch.nn.Conv2d(2, 2, 3, groups=2), torch.nn.AvgPool2d(2)
for name, accelerates in [("inductor", True), (backend, False)]:
    model = torch.nn.Sequential(*layers)
    model = torch_ext.accelerate(copy.deepcopy(model)) if accelerates else model
    x = torch.ones(1, 2, 4, 4, requires_grad=True)
    torch.compile(model, backend=name)(x).backward(torch.ones(1, 2, 1, 1))
    print(counters["aot_autograd"]["autograd_cache_hit"], float(x.grad.sum()))
"""

NEW_BACKWARD = """
from torch_ext._ops.avg_pool import Pool
Pool.backward = lambda self, flow, *_: setattr(flow, "tensor", flow.tensor.new_zeros(self.input_shape)) or ()
"""


def test_a_warm_start_hits_and_an_upgrade_misses(tmp_path):
    shutil.copytree(ROOT / "torch_ext", tmp_path / "torch_ext")

    def compile_both_ways():
        run = python("-c", SCRIPT, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
        assert run.returncode == 0, run.stderr
        hits, gradients = zip(*map(str.split, run.stdout.splitlines()), strict=True)
        return int(hits[-1]), [float(one) != 0 for one in gradients]

    assert compile_both_ways() == (0, [True, True])
    assert compile_both_ways() == (2, [True, True])
    with (tmp_path / "torch_ext/__init__.py").open("a") as file:
        file.write(NEW_BACKWARD)
    assert compile_both_ways() == (0, [False, False])
