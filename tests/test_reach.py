"""Layers as real models write them: subclasses, TensorFlow's padding, and calls of functions."""

import contextlib
import copy
import math
import textwrap

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import pool2d_same
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_ext
from tests.checks import noise, stock_ops
from tests.layouts import DENSE, LAYOUTS
from tests.test_blocks import image, pair, step
from tests.test_patterns import compare, depthwise
from tests.test_reader import Base, function_from, model_with
from torch_ext._ops.depthwise import Border, Depthwise


def subclass(kind, **members):
    return type(f"Own{kind.__name__}", (kind,), members)


@pytest.mark.parametrize("keep_classes", [False, True])
def test_subclasses_that_only_configure(keep_classes, device):
    stock = nn.Sequential(
        subclass(timm.layers.BatchNormAct2d)(4, act_layer=nn.SiLU),
        subclass(nn.Conv2d, extra_repr=lambda _: "")(4, 4, 3, padding="same", groups=4),
        subclass(nn.BatchNorm2d)(4),
        nn.ReLU(),
        subclass(nn.MaxPool2d)(2),
        subclass(nn.AvgPool2d)(2, 1),
    ).to(device, torch.float64)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock), keep_classes=keep_classes), image()
    assert list(map(type, ours)) == list(map(type, stock))
    x = x.contiguous()  # or stock runs once on a GPU, to show how it lays out float64
    with stock_ops() as left:
        found = step(ours, x.to(device))
    torch.testing.assert_close(found, step(stock, x.to(device)))
    assert not left.keys() & {"silu", "conv2d", "batch_norm", "relu", "max_pool2d", "avg_pool2d"}
    for own, theirs in zip(ours, stock, strict=True):
        torch.testing.assert_close(own(x.to(device)), theirs(x.to(device)))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "name, value",
    [
        ("forward", lambda self, x: nn.Conv2d.forward(self, x) + 1),
        ("_conv_forward", lambda self, x, w, b: F.conv2d(x, w.cos(), b, groups=4)),
        ("weight", property(lambda self: self._parameters["weight"].cos())),
        ("stride", property(lambda self: (2, 1))),
    ],
)
def test_subclasses_with_code_of_their_own(name, value, when):
    kind = subclass(nn.Conv2d)
    stock = nn.Sequential(kind(4, 4, 3, groups=4), nn.BatchNorm2d(4)).double()
    if when == "before":
        setattr(kind, name, value)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    ours(image()), stock(image())
    setattr(kind, name, value)
    torch.testing.assert_close(step(ours, image()), step(stock, image()))
    torch.testing.assert_close(ours[0](image()), stock[0](image()))


@pytest.mark.parametrize("kind", [timm.layers.GroupNorm1, timm.layers.LayerNorm2d])
def test_norms_that_override_forward(kind, device):
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), kind(4)).to(device, torch.float64)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours, x = torch_ext.accelerate(copy.deepcopy(stock)), image().contiguous().to(device)
    assert type(ours[1]) is kind
    with torch.no_grad():
        ours(x)  # the first call may ask stock for its strides
    with stock_ops() as left:
        found = step(ours, x)
    torch.testing.assert_close(found, step(stock, x))
    assert not left.keys() & {"group_norm", "layer_norm"}


def test_explain_names_a_subclass_that_is_left(capsys):
    kind = subclass(nn.Conv2d, stride=property(lambda self: (2, 1), lambda self, value: None))
    torch_ext.explain(nn.Sequential(kind(4, 4, 3, groups=4)).double(), image())
    assert "left: it is a subclass of Conv2d with code of its own" in capsys.readouterr().out


WINDOWS = (3, 2, 1), (5, 2, 1), (3, 1, 2), (4, 3, 1)
EVENLY_PADDED = (3, 2, 9), (5, 2, 9), (4, 3, 8)  # filter, stride and size


@pytest.mark.parametrize("size", [8, 9])
@pytest.mark.parametrize("k, stride, dilation", WINDOWS)
def test_timms_same_padding(k, stride, dilation, size, device):
    def make():
        convolution = timm.layers.Conv2dSame(4, 4, k, stride, dilation=dilation, groups=4)
        return nn.Sequential(nn.BatchNorm2d(4), convolution, nn.BatchNorm2d(4), nn.ReLU())

    _, left = compare(make, device, noise(3, 4, size, size, seed=0))
    assert not left["conv2d"]
    assert left["pad"] == (device == "cuda" and (k, stride, size) not in EVENLY_PADDED)


@pytest.mark.parametrize("size", [8, 9])
@pytest.mark.parametrize("k, stride, dilation", WINDOWS)
def test_a_gpu_takes_only_the_padding_of_its_tuned_kernels(k, stride, dilation, size):
    total = timm.layers.padding.get_same_padding(size, k, stride, dilation)
    border = Border([total // 2, total - total // 2] * 2, "constant")
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        step = Depthwise(2, torch.empty(4, 1, k, k), None, stride, 0, dilation, border=border)
        padded = step.check(torch.empty(3, 4, size, size))
    assert padded.size(2) == (size if (k, stride, size) in EVENLY_PADDED else size + total)


@pytest.mark.parametrize("kind", [pool2d_same.MaxPool2dSame, pool2d_same.AvgPool2dSame])
def test_timms_same_pooling(kind, device):
    _, left = compare(lambda: nn.Sequential(nn.Conv2d(4, 4, 1), kind(3, 2)), device)
    assert not left.keys() & {"max_pool2d", "avg_pool2d"}


@given(
    sides=st.tuples(*[st.integers(-1, 3)] * 4),
    padding=st.sampled_from([0, 1, "valid", "same"]),
    k=st.sampled_from([2, 3]),
    layout=st.sampled_from(sorted(LAYOUTS)),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_padding(sides, padding, k, layout, device):
    def make():
        convolution = nn.Conv2d(4, 4, k, padding=padding, groups=4)
        layers = nn.BatchNorm2d(4), nn.ZeroPad2d(sides), convolution, nn.BatchNorm2d(4)
        return nn.Sequential(*layers).to(device)

    (ours, stock), x = pair(make), LAYOUTS[layout](image().to(device))
    torch.testing.assert_close(step(ours, x), step(stock, x))
    with torch.no_grad():
        found, expected = ours[1:3](x), stock[1:3](x)
        torch.testing.assert_close(torch_ext.accelerate(ours[1:3])(x), expected, check_stride=True)
    torch.testing.assert_close(found, expected)


class Functional(Base):
    def __init__(self):
        super().__init__()
        self.weight, self.taps = (nn.Parameter(torch.randn(8, 1, *k)) for k in [(3, 3), (4,)])
        self.scale, self.shift = (nn.Parameter(torch.randn(4)) for _ in range(2))
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("running_var", torch.ones(4))
        self.dense, self.sides = nn.Parameter(torch.randn(4, 2, 1, 1)), (1, 1, 1, 1)


def tensorflows(x, k, stride):
    height, width = x.shape[-2:]
    if width % stride == 0:  # noqa: SIM108
        across = max(k - stride, 0)
    else:
        across = max(k - width % stride, 0)
    down = max((math.ceil(height / stride) - 1) * stride + k - height, 0)
    return F.pad(x, [across // 2, across - across // 2, down // 2, down - down // 2])


def calling(result):
    forward = function_from(f"def forward(self, x):\n    return {result}", tensorflows=tensorflows)
    return type("Generated", (Functional,), {"forward": forward})


def stock_ops_of(result, device="cpu", x=None):
    """In a training forward, after a comparison with stock."""
    x = (image() if x is None else x).to(device)
    ours, stock = (model.to(device) for model in pair(calling(result)))
    found = []
    for model in (ours, stock):
        leaf = x.detach().requires_grad_()
        model(leaf)  # the first call may ask stock for its strides
        with stock_ops() as called:
            output = model(leaf)
        leaves = [leaf, *model.parameters()]
        first = torch.autograd.grad(output.sin().sum(), leaves, None, True, allow_unused=True)
        (slope,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), leaves, allow_unused=True)
        found.append((output, first, second, [*model.buffers()], called))
    torch.testing.assert_close(found[0][:-1], found[1][:-1])
    return found[0][-1]


NORM = (
    "F.batch_norm({}, self.running_mean, self.running_var, self.scale, self.shift, self.training)"
)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "result, gone",
    [
        ("F.silu(F.conv2d(x, self.weight, stride=2, groups=4))", "conv2d silu"),
        ("torch.conv2d(self.act(self.norm(x)), self.weight, None, 1, 1, 1, 4)", "conv2d relu"),
        ("F.conv1d(x.flatten(2), self.taps, padding='same', groups=4)", "conv1d"),
        (f"F.relu({NORM.format('x')} + x)", "batch_norm add relu"),
        (f"F.max_pool2d(F.relu({NORM.format('x')}), 3, 2, 1)", "batch_norm relu max_pool2d"),
        ("F.avg_pool2d(x, (2, 3), ceil_mode=True)", "avg_pool2d"),
        ("F.avg_pool1d(x.flatten(2), 3)", "avg_pool1d"),
        ("F.adaptive_avg_pool2d(x, (1, 1))", "adaptive_avg_pool2d"),
        ("F.adaptive_avg_pool2d(x, (None, 2))", "adaptive_avg_pool2d"),
        ("x.mean((2, 3)).add_(1)", "mean"),
        ("torch.mean(x, [-1, -2], keepdim=True)", "mean"),
        ("self.conv(F.pad(self.norm(x), (0, 0))) + 1", "pad"),
        ("F.conv2d(F.pad(self.norm(x), self.sides), self.weight, groups=4)", "pad conv2d"),
        ("F.conv2d(tensorflows(self.norm(x), 3, 1), self.weight, groups=4)", "pad conv2d"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_functions_run_our_kernels(result, gone, layout, device):
    assert not stock_ops_of(result, device, DENSE[layout](image())).keys() & set(gone.split())


@pytest.mark.parametrize(
    "result, left",
    [
        ("F.conv2d(x, self.dense, groups=2)", "conv2d"),
        ("F.conv2d(x, self.weight.tanh(), groups=4)", "conv2d"),
        ("F.conv2d(x[:, :1], self.weight)", "conv2d"),
        ("F.batch_norm(x, None, None, training=True)", "batch_norm"),
        ("F.avg_pool2d(x, x.size(2))", "avg_pool2d"),
        ("F.max_pool2d(x, 2, return_indices=True)[0]", "max_pool2d_with_indices"),
        ("x[0].mean((-2, -1))", "mean"),
        ("x[None].mean((2, 3))", "mean"),
        ("x.mean((1, 2))", "mean"),
        ("self.conv(F.pad(self.norm(x), self.sides, 'reflect'))", "pad"),
        ("self.conv(F.pad(self.norm(x), self.sides, value=1.0))", "pad"),
        ("self.conv(F.pad(self.norm(x)[:, 1:], (0, 0, 0, 0, 1, 0)))", "pad"),
        ("self.conv(F.pad(self.norm(x), (1, -1)))", "pad"),
    ],
)
def test_what_is_left_to_stock(result, left):
    assert stock_ops_of(result)[left]


def test_causal_padding(device):
    def make():
        return nn.Sequential(nn.Conv1d(4, 4, 1), nn.ZeroPad1d((3, 0)), nn.Conv1d(4, 4, 4, groups=4))

    _, left = compare(make, device, noise(2, 4, 50, seed=0))
    assert not left["pad"]


def test_an_input_can_be_changed_after_its_padded_convolution():
    found = []
    for model in pair(lambda: nn.Sequential(nn.ZeroPad2d(1), depthwise())):
        output = model(x := image())
        x.zero_()
        found.append(torch.autograd.grad(output.sum(), model[1].weight))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reader", ["F.relu({})[:, None, None]", "{}[0].item()"])
def test_a_norm_is_not_moved_past_a_reader_of_its_statistics(reader):
    stock_ops_of(f"self.act(self.norm(x) + {reader.format('self.norm.running_mean')})")


def test_arguments_and_helpers_that_change(monkeypatch):
    kind = calling("F.conv2d(tensorflows(F.pad(x, self.sides), 3, 2), self.weight, groups=4)")
    ours, stock = pair(kind)
    changes = [
        lambda model: setattr(model, "sides", (0, 2)),
        lambda model: setattr(model, "weight", nn.Parameter(model.weight[:4] * 2)),
        lambda _: monkeypatch.setattr(tensorflows, "__code__", (lambda x, k, stride: x).__code__),
        lambda _: monkeypatch.setattr(F, "conv2d", lambda x, *_, **__: x + 1),
    ]
    for change in [*changes, lambda _: None]:
        torch.testing.assert_close(ours(image()), stock(image()))
        change(ours), change(stock)


def test_a_rate_that_follows_a_schedule_stays_fused():
    ours, stock = pair(calling("self.act(self.norm(x)) * (self.alpha if self.alpha > 0 else 1)"))
    for turn in range(40):
        ours.alpha = stock.alpha = turn / 8 - 1
        torch.testing.assert_close(ours(image()), stock(image()))
    with stock_ops() as left:
        ours(image())
    assert not left["relu"]


def test_sizes_that_vary_between_two_graphs_stay_fused():
    body = """
        side = x.size(3)
        assert side
        y = F.pad(self.act(self.norm(x)), (side, side - 1))
        return F.adaptive_avg_pool2d(y, (1, side + 1))
    """
    ours, stock = pair(model_with(textwrap.dedent(body)))
    for side in range(1, 41):
        x = noise(2, 4, 2, side, seed=side)
        with stock_ops() if side == 40 else contextlib.nullcontext() as left:
            found = ours(x)
        torch.testing.assert_close(found, stock(x))
    assert not left.keys() & {"relu", "adaptive_avg_pool2d"}


def test_a_configuration_of_transformers_is_followed():
    class Configuration(transformers.PretrainedConfig):
        @property
        def counted(self):
            self.gain += 1
            return self.gain

    def fused_after(change):
        for model in (ours, stock):
            change(model.config)
        with stock_ops() as left:
            found = ours(image())
        torch.testing.assert_close(found, stock(image()))
        return not left.keys() & {"relu", "silu"}

    chosen = "(self.act if self.config.is_sharp else self.spare)"
    ours, stock = pair(calling(f"{chosen}(self.norm(x)) * self.config.gain"))
    for model in (ours, stock):
        model.config = Configuration(is_sharp=True, gain=2.0, other=True)
    assert fused_after(lambda config: None)
    assert fused_after(lambda config: config.update({"is_sharp": False, "gain": 3.0}))
    fused_after(lambda config: setattr(config, "attribute_map", {"is_sharp": "other"}))
    fused_after(lambda config: setattr(config, "attribute_map", {"is_sharp": "counted"}))
    fused_after(lambda config: None)


def test_the_arms_of_a_branch_on_values_are_fused():
    body = """
        if x.sum() > 0:
            y = self.norm(x)
            y = self.act(y)
        else:
            y = self.spare(self.second(x))
        return y
    """
    ours, stock = pair(model_with(textwrap.dedent(body)))
    for x in (image(), -image(), image()):
        with stock_ops() as left:
            found = ours(x)
        torch.testing.assert_close(found, stock(x))
        assert not left.keys() & {"relu", "silu"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_takes_the_padding_too(dynamic, device):
    convolution = nn.Conv2d(4, 4, 3, groups=4)
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ZeroPad2d(1), convolution).to(device).double()
    ours = torch.compile(copy.deepcopy(stock), backend="torch_ext", fullgraph=True, dynamic=dynamic)
    x = image().to(device)
    torch.testing.assert_close(step(ours, x), step(stock, x))
    with torch.profiler.profile(record_shapes=True) as profile:
        ours(x)
    calls = [one for one in profile.events() if one.name == "torch_ext::_depthwise_forward"]
    assert [one.input_shapes[0] for one in calls] == [list(x.shape)]


def test_explain(capsys):
    head = calling("F.conv2d(x, self.weight, groups=4).mean((2, 3))")()
    for name in [*head._modules][1:]:
        delattr(head, name)
    same = timm.layers.Conv2dSame(4, 4, 3, 2, groups=4)
    pads = nn.ZeroPad2d(1), depthwise(), nn.ZeroPad2d(1), depthwise()
    torch_ext.explain(nn.Sequential(*pads, same, head).double(), image())
    assert_expected_inline(
        capsys.readouterr().out,
        """\
Sequential in training
Ours:  4 layers (2 Conv2d, 1 Conv2dSame, 1 Generated)
Fused: paddings: 2
Left:  1 layers
        1 because its copy is needed, by backward or by the tuned kernel

0       ZeroPad2d    left: its copy is needed, by backward or by the tuned kernel
1       Conv2d       ours (cpu)
2       ZeroPad2d    fused into one of ours
3       Conv2d       ours (cpu), with its padding
4       Conv2dSame   ours (cpu), with its padding
5       Generated    its depthwise_conv2d is ours (cpu); its adaptive_avg_pool2d is ours (cpu)
5.norm  BatchNorm2d  did not run
""",
    )
