"""Blocks that are built as ConvNeXt's are: what is fused between their products, and what is not."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from expecttest import assert_expected_inline
from torch import nn
from transformers.models.convnext import modeling_convnext
from transformers.models.convnextv2 import modeling_convnextv2

import torch_ext
from tests.checks import assert_close, kernel_ops, noise, poisoned_allocations, short, stock_ops
from tests.layouts import DENSE, channels_last
from tests.test_reader import function_from

C = 16


def of_timm(**options):
    return lambda rate: timm.models.convnext.ConvNeXtBlock(C, drop_path=rate, **options)


def of_transformers(kind, configuration):
    return lambda rate: kind(configuration, C, rate)


FORMS = {
    "timm": of_timm(),
    "timm_tanh": of_timm(act_layer="gelu_tanh"),
    "timm_conv": of_timm(conv_mlp=True),
    "timm_v2": of_timm(use_grn=True, ls_init_value=None),
    "timm_v2_conv": of_timm(use_grn=True, ls_init_value=None, conv_mlp=True),
    "torchvision": lambda rate: torchvision.models.convnext.CNBlock(C, 1e-6, rate),
    "transformers": of_transformers(modeling_convnext.ConvNextLayer, transformers.ConvNextConfig()),
    "transformers_v2": of_transformers(
        modeling_convnextv2.ConvNextV2Layer, transformers.ConvNextV2Config()
    ),
}
every_form = pytest.mark.parametrize("form", FORMS)

# What a fused block leaves to stock, besides views: its products, and autocast's casts.
PRODUCTS = {"linear", "mm", "conv2d", "convolution_backward", "to"}


def made(make, *arguments):
    """With no parameter near zero, as a layer scale and a response norm begin."""
    torch.manual_seed(0)
    block = make(*arguments).double()
    for index, parameter in enumerate(block.parameters()):
        spread = parameter[0].numel() ** -0.5 if parameter.squeeze().dim() > 1 else 0.5
        parameter.data = (noise(*parameter.shape, seed=index) * spread).bfloat16().double()
    return block


def images(shape=(6, C, 7, 9)):
    return channels_last(noise(*shape, seed=50).bfloat16().double())


def results(block, x, autocast=None):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = block(x)
    gradient = noise(*y.shape, seed=51).bfloat16().to(y)
    names, leaves = zip(("input", x), *block.named_parameters(), strict=True)
    return {"output": y, **dict(zip(names, torch.autograd.grad(y, leaves, gradient), strict=True))}


def compare(block, x, device, dtype, autocast=None, prepare=torch_ext.accelerate, input_dtype=None):
    """Against float64, with stock's own error as the measure. Returns the kernel ops of a step."""
    exact = results(copy.deepcopy(block), x)
    stock, x = block.to(device, dtype), x.to(device, input_dtype or dtype)
    ours = prepare(copy.deepcopy(stock))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = results(stock, x, autocast)
        with poisoned_allocations():
            found = results(ours, x, autocast)
        results(ours, x, autocast)  # which a compiler takes for a new kind of call
        with kernel_ops() as called:
            results(ours, x, autocast)
    assert found["output"].stride() == expected["output"].stride()
    for (name, mine), theirs, true in zip(
        found.items(), expected.values(), exact.values(), strict=True
    ):
        assert mine.dtype == theirs.dtype, name
        assert_close(mine, true, theirs, name, roundings=4, dtype=autocast)
    return called


def computing(ops):
    def is_view(name):
        op = getattr(torch.ops.aten, name)
        return any(getattr(op, overload).is_view for overload in op.overloads())

    return {name for name in ops if not (is_view(name) or "empty" in name)}


@every_form
@pytest.mark.parametrize(
    "dtype, autocast",
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
    ids=short,
)
def test_values(form, dtype, autocast, device):
    called = compare(made(FORMS[form], 0.0), images(), device, dtype, autocast)
    assert called["_layer_norm_backward"] == 1 and called["_bias_backward"] == 2 - ("v2" in form)
    assert called["_response_norm_backward"] == ("v2" in form)


@every_form
def test_an_input_that_autocast_has_rounded(form, device):
    block = made(FORMS[form], 0.0)
    compare(block, images(), device, torch.float32, torch.bfloat16, input_dtype=torch.bfloat16)


@every_form
@pytest.mark.parametrize("shape", [(3, C, 5, 4), (1, C, 5, 4), (2, C, 1, 1)], ids=str)
@pytest.mark.parametrize("layout", DENSE)
def test_any_layout(form, shape, layout, device):
    stock = made(FORMS[form], 0.0).to(device)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), DENSE[layout](images(shape)).to(device)
    found, expected = results(ours, x), results(stock, x)
    torch.testing.assert_close(found, expected)
    assert found["output"].is_contiguous() == expected["output"].is_contiguous()


@every_form
def test_only_the_products_are_left_to_stock(form, device):
    block = torch_ext.accelerate(made(FORMS[form], 0.0).to(device, torch.float32))
    x = images().to(device, torch.float32).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        gradient = torch.ones_like(block(x))
        with stock_ops() as forward:
            y = block(x)
    with stock_ops() as backward:
        torch.autograd.grad(y, [x, *block.parameters()], gradient)
    assert computing(forward + backward) <= PRODUCTS


@every_form
def test_drop_path_drops_the_same_samples(form, device):
    stock = made(FORMS[form], 0.5).to(device, torch.float32)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), images().to(device, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for trains in (True, False, True):
            found, expected = (results(block.train(trains), x) for block in (ours, stock))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-3)
            assert (found["output"] == x).flatten(1).all(1).any() == trains
            assert type(found["output"].grad_fn).__name__ == "_RunBackward"


def test_a_rate_can_follow_a_schedule():
    stock = made(FORMS["torchvision"], 0.0)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    for rate in (0.0, 0.3, 0.6, 0.0, 1.0):
        ours.stochastic_depth.p = stock.stochastic_depth.p = rate
        torch.testing.assert_close(results(ours, images()), results(stock, images()))


def test_a_layer_that_is_only_named_as_drop_path_runs_as_it_is():
    class DropPath(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5)

    stock = made(FORMS["timm"], 0.0)
    stock.drop_path = DropPath()
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(results(ours, images()), results(stock, images()))


@pytest.mark.parametrize("form", ["timm", "timm_v2_conv", "transformers_v2"])
def test_second_derivatives(form, device):
    def penalty_gradients(block):
        torch.manual_seed(1)
        x = images().to(device).requires_grad_()
        (slope,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *block.parameters()])

    stock = made(FORMS[form], 0.3).to(device)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(penalty_gradients(ours), penalty_gradients(stock))


@pytest.mark.parametrize("form", ["timm", "timm_v2_conv"])
def test_one_gradient_at_a_time(form, device):
    stock = made(FORMS[form], 0.0).to(device)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), images().to(device)
    for name, _ in stock.named_parameters():
        found = []
        for block in (ours, stock):
            leaf = block.requires_grad_(False).get_parameter(name).requires_grad_()
            found += torch.autograd.grad(block(x).square().sum(), leaf)
        torch.testing.assert_close(*found, msg=name)


@pytest.mark.parametrize("form", ["timm", "timm_v2_conv", "torchvision", "transformers_v2"])
def test_the_backend_fuses_the_same(form, device):
    def compiled(block):
        block.compile(backend="torch_ext", fullgraph=True)
        return block

    block = made(FORMS[form], 0.0)
    called = compare(block, images(), device, torch.float32, torch.bfloat16, compiled)
    assert called["_layer_norm_backward"] == 1 and called["_bias_backward"]
    assert called["_response_norm_backward"] == ("v2" in form)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(C), nn.Linear(C, 32), nn.Linear(32, C)
        self.scale, self.wide = nn.Parameter(torch.ones(C)), nn.Parameter(torch.ones(7, 1))
        self.drop = timm.layers.DropPath(0.5)


MLP = "self.b(F.gelu(self.a(self.norm(x))))"


@pytest.mark.parametrize(
    "body, passes",
    [
        (f"return x + {MLP}", 2),
        (f"return self.drop({MLP} * self.scale) + x", 2),
        (f"return {MLP}.mul_(2)", 1),
        (f"return {MLP} * self.scale", 1),
        (f"return {MLP} + x[:1]", 1),
        (f"return {MLP} * self.wide + x", 1),
        (f"return {MLP} * x + x", 1),
        (f"y = self.drop({MLP}); z = self.drop({MLP}) + x; return (y + x) * z", 3),
        ("y = self.a(x); return F.gelu(y) * y", 0),
        ("return self.norm(x).add_(1)", 0),
    ],
)
def test_what_a_product_takes_on(body, passes, device):
    kind = type("Block", (Parts,), {"forward": function_from(f"def forward(self, x): {body}")})
    stock = made(kind).to(device)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), noise(6, 7, C, seed=3).to(device)
    found, expected = [], []
    for block, outcomes in (ours, found), (stock, expected):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        with kernel_ops() as called:
            y = block(leaf)
        y.square().sum().backward()
        outcomes += y, leaf.grad, *(one.grad for one in block.parameters())
        assert called["_bias_forward"] == passes * (block is ours)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layout", DENSE)
def test_convolutions_beside_a_norm_lose_their_bias_pass(layout, device):
    def make():
        norms = [timm.layers.LayerNorm2d(C) for _ in range(2)]
        return nn.Sequential(nn.Conv2d(3, C, 4, 4), norms[0], norms[1], nn.Conv2d(C, 24, 2, 2))

    x = DENSE[layout](images((4, 3, 16, 24)))
    called = compare(made(make), x, device, torch.float32, torch.bfloat16)
    assert called["_bias_backward"] == 1 + (not x.is_contiguous())


def test_explain(capsys):
    torch_ext.explain(made(FORMS["timm_v2"], 0.1), images())
    assert_expected_inline(
        capsys.readouterr().out,
        """\
ConvNeXtBlock in training
Ours:  5 layers (2 Linear, 1 Conv2d, 1 LayerNorm, 1 GlobalResponseNorm)
Fused: biases: 2, activations: 1, response norms: 1, residual sums: 1
Left:  0 layers

conv_dw    Conv2d              ours (cpu)
norm       LayerNorm           ours (cpu)
mlp.fc1    Linear              ours, the bias of stock's product, with gelu, applied by the next layer
mlp.act    GELU                fused into one of ours
mlp.grn    GlobalResponseNorm  ours (cpu), a whole response norm, applies a bias and gelu
mlp.fc2    Linear              ours (cpu), the bias of stock's product, with drop-path, with a residual
drop_path  DropPath            fused into one of ours
""",
    )
