"""What each pattern fuses in an accelerated model, and what it must leave."""

import pytest
import torch
from torch import nn

from tests.cases.activation import ACTIVATIONS
from tests.checks import kernel_ops, stock_ops
from tests.test_blocks import image, pair, step
from tests.test_reader import function_from
from torch_ext.fusion._calls import ACTIVATION_LAYERS

LAYERS = {name: kind for kind, name in ACTIVATION_LAYERS.items()}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.conv = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.act = nn.SiLU()

    def forward(self, x):
        values, gates = torch.chunk(self.conv(self.act(self.widen(x))), 2, dim=1)
        return values * self.act(gates)


def compare(make, device="cpu", x=None):
    """Returns the calls of our kernels in a step, and of stock's in a forward."""
    x = (image() if x is None else x).to(device, torch.float32)
    ours, stock = (model.to(x) for model in pair(make))
    with kernel_ops() as called:
        found = step(ours, x)
    torch.testing.assert_close(found, step(stock, x), rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        expected = stock.eval()(x)
        with stock_ops() as left:
            torch.testing.assert_close(ours.eval()(x), expected, rtol=1e-4, atol=1e-4)
    return called, left


def depthwise():
    return nn.Conv2d(4, 4, 3, padding=1, groups=4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "before",
    [
        lambda: [depthwise()],
        lambda: [nn.BatchNorm2d(4), nn.ReLU(), depthwise()],
        lambda: [nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect")],
        lambda: [nn.Flatten(2), nn.Conv1d(4, 4, 3, groups=4, padding="same")],
    ],
)
def test_a_convolution_takes_its_activation(before, activation, device):
    _, left = compare(lambda: nn.Sequential(*before(), LAYERS[activation]()), device)
    assert not left.keys() & {*ACTIVATIONS, "hardtanh"}


def test_the_result_of_a_fused_relu6_can_be_changed_in_place():
    for model in pair(lambda: nn.Sequential(depthwise(), nn.ReLU6())):
        model(image()).add_(1).sum().backward()
        assert model[0].weight.grad.any()


def test_a_norm_is_one_kernels_epilogue_and_the_next_ones_prologue(device):
    def make():
        return nn.Sequential(
            *(layer for _ in range(3) for layer in (depthwise(), nn.BatchNorm2d(4), nn.SiLU()))
        )

    called, left = compare(make, device)
    assert (called["_depthwise_normed_forward"], called["_batch_norm_train"], left["silu"]) == (
        3,
        1,
        0,
    )


def test_the_channels_can_change_within_a_run(device):
    layers = nn.Conv2d(4, 8, 3, groups=4), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8)
    called, _ = compare(lambda: nn.Sequential(*layers), device)
    assert called["_depthwise_normed_forward"]


def test_a_run_is_one_node_of_autograd():
    ours, _ = pair(
        lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), depthwise(), nn.BatchNorm2d(4))
    )
    output = ours(image())  # which keeps its node alive
    earlier = {type(node).__name__ for node, _ in output.grad_fn.next_functions if node}
    assert earlier == {"AccumulateGrad"}


@pytest.mark.parametrize(
    "ending, fuses",
    [
        ("a, b = torch.chunk(y, 2, dim=1); return a * self.act(b)", True),
        ("a, b = y.chunk(2, 1); return F.gelu(b) * a", True),
        ("pair = y.chunk(2, dim=-3); return torch.mul(pair[0], F.leaky_relu(pair[1], 0.3))", True),
        ("a, b = y.chunk(2, 1); return a * b", True),
        ("a, b = y.chunk(2, 1); return self.act(a) * b", False),
        ("a, b = y.chunk(2, 2); return a * self.act(b)", False),
        ("a, b = y.chunk(2, 1); return a * self.act(b) + b", False),
        ("a, b = y.chunk(2, 1); return a * self.act(b) + y.mean()", False),
        ("a, b = y.chunk(2, 1); return a * b.sigmoid()", False),
    ],
)
@pytest.mark.parametrize("start", ["self.act(h)", "F.leaky_relu(h, 0.1)", "h"])
def test_gated_convolutions(start, ending, fuses, device):
    forward = function_from(
        f"def forward(self, x):\n    h = self.widen(x); y = self.conv({start}); {ending}"
    )
    called, _ = compare(type("Variant", (Gated,), {"forward": forward}), device)
    assert bool(called["_glu"]) == fuses


def test_a_gate_that_cuts_the_rows_of_a_lone_image():
    called, _ = compare(Gated, x=image()[0])
    assert not called["_glu"]
    _, left = compare(Gated)
    assert not left["silu"]
