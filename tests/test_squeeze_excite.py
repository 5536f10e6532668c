"""What is peculiar to squeeze-excite: what it hosts, and where it is found."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_ext
from tests.cases import squeeze_excite as cases
from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import DTYPES, KINKS, assert_close, check, kernel_ops, message_of, noise, short
from tests.hosted import clear_of_kinks, norm_vectors, our_norm, stock_norm
from tests.layouts import DENSE, channels_last
from tests.test_blocks import image, pair, step
from tests.test_integration import as_function_of_leaves
from tests.test_patterns import compare
from tests.test_reader import function_from
from torch_ext._ops.run import run
from torch_ext._ops.squeeze_excite import PARAMETERS, Excite
from torch_ext.functional import squeeze_excite


class Hosting(cases.Excite):
    """`norm` is (whether it trains, its activation), and `after` the residual's activation."""

    buffers = "mean", "var"
    images = "input", "residual", "grad_output"

    def keywords(self):
        return {name: self.options[name] for name in ("norm", "after")}

    def tensors(self):
        tensors, vectors = super().tensors(), norm_vectors(self.shape[1], seed=7)
        tensors["input"] = clear_of_kinks(tensors["input"], vectors, *self.options["norm"])
        residual = {"residual": noise(*self.shape, seed=8)} if self.options["after"] else {}
        return tensors | vectors | residual

    @staticmethod
    def ours(input, norm, after, residual=None, **others):
        parameters = map(others.get, PARAMETERS)
        excite = Excite(*parameters, "silu", residual=residual, activation=after)
        return run(input, [our_norm(others, *norm), excite])

    @staticmethod
    def stock(input, norm, after, residual=0, **others):
        parameters = {name: others[name] for name in PARAMETERS}
        y = cases.Excite.stock(stock_norm(input, others, *norm), activation="silu", **parameters)
        return activate(y + residual, after, 0.01)

    def kinks(self, arguments):
        values = self.stock(**arguments, norm=self.options["norm"], after=None)
        return KINKS.get(self.options["after"], []), values


def hosting(shape, norm, after=None):
    return Hosting(shape, {"hidden": 4, "norm": norm, "after": after})


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize(
    "case",
    [
        *(hosting((5, 16, 6, 8), (True, name)) for name in (None, *ACTIVATIONS)),
        *(hosting((5, 16, 6, 8), (True, None), name) for name in ("relu", "relu6", "silu")),
        hosting((3, 10, 7, 7), (False, "silu"), "leaky_relu"),
        hosting((2, 8, 70, 72), (True, "silu")),
        hosting((9, 264, 3, 3), (True, "hardswish")),
    ],
    ids=str,
)
def test_hosts_a_norm_a_residual_and_an_activation(case, dtype, layout, device):
    check(case, device, dtype, DENSE[layout], roundings=3)


@pytest.mark.cuda
def test_products_on_a_gpu_without_clusters(switch):
    switch(2)
    check(cases.excite((9, 520, 2, 4), 40, activation="silu"), "cuda", torch.float32, channels_last)


@pytest.mark.parametrize("after", [None, "relu", "silu"])
def test_second_derivatives_of_a_run(after, device):
    case = hosting((3, 4, 3, 3), (True, "silu"), after)
    call, leaves = as_function_of_leaves(case, case.arguments(device), case.ours)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("layout", DENSE)
def test_a_mean_that_dwarfs_the_spread(layout, device):
    case = hosting((4, 8, 12, 12), (True, "silu"))
    arguments = case.arguments(device, torch.float32, DENSE[layout])
    arguments["input"].data += 1e3
    check(case, device, torch.float32, DENSE[layout], arguments=arguments, roundings=8)


@settings(max_examples=25)
@given(st.tuples(*(st.integers(1, most) for most in (9, 40, 9, 9))), st.integers(1, 20), st.data())
def test_any_shape(device, shape, hidden, data):
    case = cases.excite(shape, hidden, activation="silu")
    dtype, layout = (data.draw(st.sampled_from(some)) for some in (DTYPES, [*DENSE.values()]))
    check(case, device, dtype, layout)


def of_transformers_efficientnet():
    models = transformers.models.efficientnet.modeling_efficientnet
    return models.EfficientNetSqueezeExciteLayer(transformers.EfficientNetConfig(), 8, 4, True)


FORMS = {
    "timm": lambda: timm.layers.SEModule(4, rd_channels=2),
    "timm_efficientnet": lambda: timm.models._efficientnet_blocks.SqueezeExcite(
        4, 0.5, act_layer=nn.SiLU, gate_layer="hard_sigmoid"
    ),
    "torchvision": lambda: torchvision.ops.SqueezeExcitation(4, 2),
    "torchvision_hard": lambda: torchvision.ops.SqueezeExcitation(4, 2, nn.SiLU, nn.Hardsigmoid),
    "transformers_efficientnet": of_transformers_efficientnet,
    "transformers_regnet": lambda: transformers.models.regnet.modeling_regnet.RegNetSELayer(4, 2),
    "ours": lambda: torch_ext.nn.SqueezeExcite(4, 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_is_found_alone_and_after_a_norm(form, device):
    called, left = compare(FORMS[form], device)
    assert called["_squeeze_excite_backward"] == 1 and not left["conv2d"]
    called, _ = compare(lambda: nn.Sequential(nn.BatchNorm2d(4), nn.SiLU(), FORMS[form]()), device)
    assert called["_squeeze_excite_backward"] == 1 and not called["_batch_norm_train"]


def compare_compiled(make, is_accelerated, device):
    """Returns the kernel ops of a step under our backend."""
    x = image().to(device, torch.float32)
    ours, stock = (m.to(x) for m in pair(make))
    ours = ours if is_accelerated else copy.deepcopy(stock)
    ours = torch.compile(ours, backend="torch_ext", fullgraph=True)
    torch.testing.assert_close(step(ours, x), step(stock, x), rtol=1e-4, atol=1e-3)
    with kernel_ops() as called:
        step(ours, x)
    return called


@pytest.mark.parametrize("form", ["timm", "torchvision_hard", "transformers_regnet", "ours"])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_the_backend_finds_it(form, is_accelerated, device):
    called = compare_compiled(
        lambda: nn.Sequential(nn.BatchNorm2d(4), FORMS[form]()), is_accelerated, device
    )
    assert called["_squeeze_excite_backward"] == 1 and not called["_batch_norm_train"]


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_the_backend_leaves_a_lone_one_to_inductor(is_accelerated, device):
    called = compare_compiled(FORMS["torchvision_hard"], is_accelerated, device)
    assert not called["_squeeze_excite_backward"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.pool = nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)
        self.a, self.b = nn.Conv2d(4, 2, 1), nn.Conv2d(2, 4, 1, bias=False)
        self.one, self.padded = nn.Conv2d(2, 1, 1), nn.Conv2d(2, 4, 3, padding=1)


GATE = "self.b(F.relu(self.a(m))).sigmoid()"


@pytest.mark.parametrize(
    "body, fuses",
    [
        (f"m = y.mean((2, 3), keepdim=True); return y * {GATE}", True),
        (f"m = torch.mean(y, [-1, -2], True); return F.relu({GATE} * y + x)", True),
        (f"m = F.adaptive_avg_pool2d(y, 1); return F.silu(y * {GATE})", True),
        (f"m = self.pool(y); return y + y * {GATE}", True),
        (f"m = self.pool(y); return y * {GATE} + x.mean((2, 3), keepdim=True)", True),
        ("m = self.pool(y); return y * F.hardsigmoid(self.b(self.a(m)))", True),
        ("m = self.pool(y); return y * self.b(F.leaky_relu(self.a(m), 0.3)).sigmoid()", True),
        (f"m = self.pool(y); return x * {GATE}", False),
        (f"m = self.pool(y); return y * {GATE} + m", False),
        (f"m = y.mean((0, 3), keepdim=True); return y * {GATE}", False),
        (f"m = self.pool(y); g = {GATE}; return y * g + g", False),
        (f"y = y + 1; m = y.mean((2, 3), keepdim=True); y.add_(1); return y * {GATE}", False),
        ("m = self.pool(y); return y * self.b(self.a(m)).tanh()", False),
        ("m = self.pool(y); return y * self.one(self.a(m)).sigmoid()", False),
        ("m = self.pool(y); return y * self.padded(self.a(m)).sigmoid()", False),
    ],
)
def test_variants(body, fuses, device):
    forward = function_from(f"def forward(self, x):\n    y = self.norm(x); {body}")
    called, _ = compare(type("Variant", (Block,), {"forward": forward}), device)
    assert bool(called["_squeeze_excite_forward"]) == fuses


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.avgpool, "output_size", (None, None)),
        lambda block: setattr(block.fc1, "bias", None),
        lambda block: setattr(block.fc2, "weight", nn.Parameter(torch.ones(4, 2, 1, 1).double())),
        lambda block: setattr(block, "scale_activation", nn.Tanh()),
        lambda block: block.fc1.register_forward_hook(lambda layer, inputs, output: -output),
        lambda block: block.fc2.requires_grad_(False),
    ],
)
def test_a_later_change_is_followed(change):
    found = []
    for model in pair(FORMS["torchvision"]):
        model(image())
        change(model)
        output = model(image())
        leaves = [one for one in model.parameters() if one.requires_grad]
        found.append((output, torch.autograd.grad(output.square().sum(), leaves)))
    torch.testing.assert_close(*found)


def test_a_gate_stays_shut_on_a_lone_image_and_passes_nan():
    x = torch.ones(2, 3, 3)
    weights = torch.ones(1, 2), None, torch.tensor([[-9.0], [torch.nan]]), None
    output = squeeze_excite(x, *weights, gate="hardsigmoid")
    assert not output[0].any() and output[1].isnan().all()


def test_layer():
    stock, x = torchvision.ops.SqueezeExcitation(8, 3), channels_last(torch.randn(2, 8, 5, 5))
    ours = torch_ext.nn.SqueezeExcite(8, 3)
    ours.load_state_dict(stock.state_dict())
    exact = copy.deepcopy(stock).double()(x.double())
    assert_close(ours(x), exact, stock(x))
    with kernel_ops() as called:
        assert_close(torch_ext.revert(ours)(x), exact, stock(x))
    assert not called


def test_messages():
    x, a, b = torch.ones(2, 4, 3, 3), torch.ones(2, 4), torch.ones(4, 2)
    calls = [
        lambda: squeeze_excite(x, a, None, b, None, gate="tanh"),
        lambda: squeeze_excite(x, a, None, b, None, activation="mish"),
        lambda: squeeze_excite(x, None, None, b, None),
        lambda: squeeze_excite(x, b, None, a, None),
        lambda: squeeze_excite(x, a, None, a, None),
        lambda: squeeze_excite(x, a, a[0], b, None),
        lambda: squeeze_excite(x, a.double(), None, b, None),
        lambda: squeeze_excite(x[0, 0], a, None, b, None),
        lambda: squeeze_excite(x[:, :, :0], a, None, b, None),
        lambda: torch_ext.nn.SqueezeExcite(4, 0),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
ValueError: torch_ext.squeeze_excite: expected gate to be one of ('sigmoid', 'hardsigmoid'), got 'tanh'
ValueError: torch_ext.squeeze_excite: expected activation to be one of (None, 'relu', 'relu6', 'leaky_relu', 'silu', 'hardswish', 'gelu'), got 'mish'
TypeError: torch_ext.squeeze_excite: expected reduce_weight to be a tensor, got NoneType
RuntimeError: torch_ext.squeeze_excite: expected reduce_weight of shape [4, 4], got [4, 2]
RuntimeError: torch_ext.squeeze_excite: expected expand_weight of shape [4, 2], got [2, 4]
RuntimeError: torch_ext.squeeze_excite: expected reduce_bias of shape [2], got [4]
RuntimeError: torch_ext.squeeze_excite: expected reduce_weight to be float32 like input, got float64
RuntimeError: torch_ext.squeeze_excite: expected input of shape [N, C, H, W] or [C, H, W], with C and H x W from 1 to 2^28 - 1, got [3, 3]
RuntimeError: torch_ext.squeeze_excite: expected input of shape [N, C, H, W] or [C, H, W], with C and H x W from 1 to 2^28 - 1, got [2, 4, 0, 3]
ValueError: torch_ext.nn.SqueezeExcite: expected positive channels and reduced_channels, got 4 and 0""",
    )
