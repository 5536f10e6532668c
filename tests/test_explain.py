"""`explain` reports what ran."""

import copy
import re

import pytest
import timm
import torch
import torchvision
from expecttest import assert_expected_inline
from torch import nn

import torch_ext
from tests.layouts import channels_last
from tests.test_accelerate import block
from tests.test_blocks import Block, Remembers, SecondReader, image
from tests.test_package import python


@pytest.fixture
def explained(capsys):
    def explain(model, *inputs):
        torch_ext.explain(model, *inputs)
        return re.sub(r"(\.py):\d+", r"\1:LINE", capsys.readouterr().out)

    return explain


def test_every_kind_of_row_and_no_trace_on_the_model(explained):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        *block()[1:3],
        *block(),
        torchvision.models.resnet.BasicBlock(4, 4),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, groups=4)),
        timm.layers.Conv2dSame(4, 4, 3, groups=4),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
    )
    model[-3].register_forward_hook(lambda *_: None)
    model[7].spare = nn.Linear(1, 1)
    x, before = torch.randn(2, 3, 6, 6), copy.deepcopy(model)
    random_state = torch.get_rng_state()
    report = explained(model, x)
    assert torch.equal(random_state, torch.get_rng_state())
    assert [vars(one).keys() for one in model.modules()] == [
        vars(one).keys() for one in before.modules()
    ]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_expected_inline(
        report,
        """\
Sequential in training
Ours:  9 layers (5 BatchNorm2d, 1 Conv2d, 1 BatchNormAct2d, 1 Conv2dSame, 1 AdaptiveAvgPool2d)
Fused: hosted norms: 1, activations: 5, measured norms: 2, residual sums: 1
Left:  6 layers
        3 because it is not depthwise
        1 because it is parametrized
        1 because it has a hook
        1 because we have no kernel for it

0 and 2 more  Conv2d              left: it is not depthwise
1             BatchNorm2d         ours (cpu), applied by the next layer, with relu
2 and 2 more  ReLU                fused into one of ours
3             Conv2d              ours (cpu), applies a norm, measures for a norm
4             BatchNorm2d         ours (cpu), measured by the layer before, with relu
6             BatchNormAct2d      ours (cpu), with silu
6.act         SiLU                fused into one of ours
7.bn1         BatchNorm2d         ours (cpu), with relu
7.bn2         BatchNorm2d         ours (cpu), with a residual, with relu
7.spare       Linear              did not run
8             ParametrizedConv2d  left: it is parametrized
9             Conv2dSame          ours (cpu), measures for a norm
10            BatchNorm2d         ours (cpu), measured by the layer before
11            ReLU                left: it has a hook
12            Dropout             left: we have no kernel for it
13            AdaptiveAvgPool2d   ours (cpu)
""",
    )


def test_an_accelerated_model_in_inference(explained):
    with torch.no_grad():
        report = explained(torch_ext.accelerate(block()).eval(), torch.randn(2, 4, 6, 6))
    assert_expected_inline(
        report,
        """\
Sequential in evaluation, without gradients
Ours:  3 layers (1 DepthwiseConv2d, 1 BatchNorm2d, 1 BatchNormAct2d)
Fused: hosted norms: 1, activations: 2
Left:  0 layers

0      DepthwiseConv2d  ours (cpu), with a norm folded in
1      BatchNorm2d      ours, folded into the layer before, with relu
2      ReLU             fused into one of ours
3      BatchNormAct2d   ours (cpu), with silu
3.act  SiLU             fused into one of ours
""",
    )


class Decorated(Block):
    @torch.enable_grad()
    def forward(self, x):
        return self.relu(self.norm(x))


class Broadcasting(Block):
    def forward(self, x):
        pooled = x.amax((2, 3), keepdim=True)
        return self.relu(self.norm(self.conv(x)) + pooled)


class Shared(SecondReader):
    def forward(self, x):
        out = self.norm(self.conv(x))
        return self.other(out) + self.relu(out)


def test_true_reasons_for_what_is_not_fused(explained):
    kinds = Decorated, Broadcasting, Shared, Remembers
    reports = [explained(kind().double(), image()).splitlines() for kind in kinds]
    lines = (line for report in reports for line in report if re.match("Not read|relu|norm", line))
    assert_expected_inline(
        "\n".join(lines),
        """\
Not read: forward at test_explain.py:LINE, because it is decorated, or shares variables with another function
norm             BatchNorm2d  ours (cpu)
relu             ReLU         left: it is called by code that we do not read
norm   BatchNorm2d  ours (cpu)
relu   ReLU         left: what comes before it ran as stock, as a sum that broadcasts does
norm             BatchNorm2d  ours (cpu)
relu             ReLU         left: its input has another reader
Not read: forward at test_blocks.py:LINE, because it is a kind of statement that we leave to Python
norm   BatchNorm2d  ours (cpu)
relu   ReLU         did not run""",
    )


def test_the_line_that_could_not_be_read_is_named(capsys):
    torch_ext.explain(Remembers().double(), image())
    assert (
        f"test_blocks.py:{Remembers.forward.__code__.co_firstlineno + 1},"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_efficientnet_fits_one_screen(device, explained):
    model = timm.create_model("efficientnet_b0").to(device)
    report = explained(model, torch.randn(2, 3, 64, 64, device=device)).splitlines()
    assert len(report) <= 24 and "82 layers" in report[1] and "activations: 33" in report[2]


@pytest.mark.cuda
def test_it_names_the_kernels_that_ran(explained):
    layers = nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8)
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 13, groups=8)).to("cuda", torch.bfloat16)
    x = channels_last(torch.randn(2, 8, 20, 20, device="cuda").bfloat16())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        report = explained(model, x)
    assert re.findall(r"Conv2d +ours \((\w+)", report) == ["nhwc_fma", "toeplitz_mma"]
    assert any("nhwc_fma" in event.name for event in profile.events())


def test_command():
    run = python(
        *["-m", "torch_ext", "explain", "test_efficientnet", "--size", "32", "--device", "cpu"]
    )
    assert run.returncode == 0 and "Fused: " in run.stdout, run.stderr
