"""The frozen norms of detection models."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import torch_ext
from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import DTYPES, KINKS, Case, check, kernel_ops, noise, short, stock_ops
from tests.layouts import DENSE, channels_last
from tests.test_blocks import image, pair
from torch_ext._ops.frozen_norm import FrozenNorm
from torch_ext._ops.run import run

KINDS = torchvision.ops.FrozenBatchNorm2d, DetrFrozenBatchNorm2d, timm.layers.FrozenBatchNormAct2d


class Frozen(Case):
    name = "frozen_norm"
    images = ("input", "residual", "grad_output")
    buffers = ("mean", "var", "weight", "bias")

    def tensors(self):
        vectors = dict(zip(self.buffers, noise(4, self.shape[1], seed=2), strict=True))
        residual = {"residual": noise(*self.shape, seed=3)} if self.options["adds"] else {}
        return {
            "input": noise(*self.shape, seed=1),
            **vectors,
            "var": vectors["var"].abs() + 0.5,
            **residual,
        }

    @staticmethod
    def ours(input, mean, var, weight, bias, adds, activation, residual=None):
        return run(
            input, [FrozenNorm(mean, var, weight, bias, activation=activation, residual=residual)]
        )

    @staticmethod
    def stock(input, mean, var, weight, bias, adds, activation=None, residual=0):
        return activate(
            nn.functional.batch_norm(input, mean, var, weight, bias) + residual, activation
        )

    def kinks(self, arguments):
        return KINKS.get(self.options["activation"], []), self.stock(**arguments, adds=None)


CASES = [
    Frozen((3, 10, 7, 6), {"adds": adds, "activation": activation})
    for activation in (None, *ACTIVATIONS)
    for adds in (False, True)
]
cases = pytest.mark.parametrize("case", CASES, ids=str)


@cases
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_values(case, dtype, device):
    for layout in DENSE.values():
        check(case, device, dtype, layout)
        check(case, device, dtype, {"input": layout, "grad_output": lambda t: t.mT.contiguous().mT})


@cases
def test_first_and_second_derivatives(case, device):
    arguments = case.arguments(device)
    leaves = {name: t for name, t in arguments.items() if t.requires_grad}

    def call(*values):
        return case.ours(**arguments | dict(zip(leaves, values, strict=True)), **case.options)

    assert torch.autograd.gradcheck(
        call, [*leaves.values()], fast_mode=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(call, [*leaves.values()], fast_mode=True)


def randomised(model):
    for seed, (name, buffer) in enumerate(model.named_buffers()):
        values = noise(*buffer.shape, seed=seed) / 4
        buffer.copy_(values.abs() + 0.5 if name.endswith(("var", "weight")) else values)
    return model


def saved_bytes(model, x):
    saved = {}
    note = lambda t: saved.setdefault(t.data_ptr(), t)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (note(t), t)[1], lambda t: t):
        model(x)
    return sum(tensor.nbytes for tensor in saved.values())


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__module__.partition(".")[0])
def test_fused_with_its_residual_and_activation(kind, autocasts, device):
    stock = randomised(torchvision.models.resnet.Bottleneck(16, 4, norm_layer=kind)).to(device)
    ours, x = (
        torch_ext.accelerate(copy.deepcopy(stock)),
        channels_last(torch.randn(4, 16, 16, 16, device=device)),
    )
    assert type(ours.bn1) is kind
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        with stock_ops() as left:
            found = ours(x)
        expected = stock(x)
        assert saved_bytes(ours, x) <= 1.05 * saved_bytes(stock, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0.02 if autocasts else 1e-5)
    assert not left["rsqrt"] and (kind is KINDS[2] or not left["relu"] + left["add"])


def test_a_class_that_only_has_the_name_is_left():
    class FrozenBatchNorm2d(KINDS[0]):
        def forward(self, x):
            return super().forward(x).abs()

    class OtherFrozenBatchNorm(DetrFrozenBatchNorm2d):
        def forward(self, x):
            vectors = self.running_mean, self.running_var, self.weight, self.bias
            return nn.functional.batch_norm(x, *vectors, eps=1e-3)

    for kind in (FrozenBatchNorm2d, OtherFrozenBatchNorm):
        ours, stock = pair(lambda kind=kind: randomised(kind(4)))
        with kernel_ops() as called:
            found = ours(image())
        assert not called and torch.equal(found, stock(image()))


def test_inputs_that_only_broadcast_and_weights_that_thaw():
    ours, stock = pair(lambda: randomised(KINDS[0](4, eps=0.1)))
    for x in (image(), image()[0], image()[:, :1], image()[:0], image().float()):
        torch.testing.assert_close(ours(x), stock(x))
    weights = [model.weight.requires_grad_() for model in (ours, stock)]
    (ours(image()).sum() + stock(image()).sum()).backward()
    torch.testing.assert_close(weights[0].grad, weights[1].grad)


def test_a_faster_r_cnn_runs_our_kernels(device):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    stock = randomised(
        detection.FasterRCNN(backbone, 3, min_size=64, max_size=64, rpn_post_nms_top_n_train=20)
    )
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 40]]).to(device, torch.float64),
        "labels": torch.tensor([1], device=device),
    }
    found = []
    for model in (torch_ext.accelerate(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        with kernel_ops() as called:
            losses = model.to(device, torch.float64)(
                [noise(3, 64, 64, seed=0).to(device)], [target]
            )
        assert called["_batch_norm_infer"] == (0 if found else 20)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        found.append([losses, torch.autograd.grad(sum(losses.values()), trained)])
    torch.testing.assert_close(*found)
