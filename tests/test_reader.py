"""A fused `forward` means what Python says."""

import collections
import contextlib
import copy
import functools
import itertools
import linecache
import textwrap

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests.checks import kernel_ops, stock_ops
from tests.test_blocks import Block, image, pair, step, two_blocks

FILES = itertools.count()


def function_from(source, **names):
    """As if it had been imported from a file."""
    file, source = f"<generated {next(FILES)}>", textwrap.dedent(source)
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    names |= {"torch": torch, "F": F}
    exec(compile(source, file, "exec", dont_inherit=True), names)
    return names["forward"]


class Storing(nn.Module):
    aux = 0.0

    def forward(self, x):
        self.aux = x.square().mean()
        return x * 0.5


class Counter:
    def __init__(self):
        self.count = 0

    @property
    def next(self):
        self.count += 1
        return self.count


def poke(module, x):
    module.flag, module.alpha = not module.flag, module.alpha - 0.25
    return x


def through(layer, x, gain=0.5):
    return layer(x) * gain


def cropped(x):
    if x.size(2) % 2:
        return x
    return x[..., 1:-1, 1:-1]


class Base(nn.Module):
    """Everything that a generated `forward` may touch."""

    def __init__(self):
        super().__init__()
        self.norm, self.second = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.conv, self.child = nn.Conv2d(4, 4, 3, padding=1, groups=4), Storing()
        self.act, self.spare = nn.ReLU(), nn.SiLU()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(4), nn.ReLU6(), Storing(), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.alpha, self.flag, self.counter, self.seen = 1.0, True, Counter(), []

    def tick(self):
        self.alpha += 0.5
        return self.alpha

    def swap(self, x):
        self.act, self.spare = self.spare, self.act
        return x

    def watch(self):
        self.norm.register_forward_hook(lambda module, inputs, output: output + 0.125)

    def scaled(self, x, target=2.0):
        return self.act(self.second(x)) * target


def model_with(body):
    source = f"def forward(self, x):\n{textwrap.indent(body, '    ')}"
    forward = function_from(source, poke=poke, through=through, cropped=cropped)
    return type("Generated", (Base,), {"forward": forward})


def assert_as_stock(make, calls=3, counts=False):
    """If it `counts`, returns how many activations the last call fused."""
    found, activations = [], []
    for model in pair(make):
        results = []
        for _ in range(calls):
            with stock_ops() if counts else contextlib.nullcontext(collections.Counter()) as called:
                results.append(model(image()))
            model.child.aux = 0.0
        loss = sum(result.square().sum() for result in results)
        gradients = torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)
        found.append(
            (
                results,
                gradients,
                [*model.buffers()],
                model.alpha,
                model.flag,
                model.seen,
                model.counter.count,
            )
        )
        activations.append(called["relu"] + called["silu"] + called["hardtanh"])
    torch.testing.assert_close(*found)
    return activations[1] - activations[0]


TENSORS, NUMBERS = st.sampled_from("abc"), st.sampled_from("hp")


def filled(templates, **parts):
    return st.builds(str.format, st.sampled_from(templates), **parts)


numbers = NUMBERS | st.sampled_from(
    [
        "2",
        "-0.5",
        "self.alpha",
        "(1 - self.alpha)",
        "self.tick()",
        "self.counter.next",
        "self.child.aux",
        "x.size(2)",
    ]
)
tensors = st.recursive(
    TENSORS,
    lambda inner: filled(
        [
            *(f"self.{name}({{t}})" for name in ("norm", "conv", "act", "child", "swap", "layers")),
            "self.act(self.norm({t}))",
            "self.act(self.norm({t}) + {u})",
            "layer({t})",
            "F.relu(self.second({t}))",
            "self.scaled({t}, target={n})",
            "poke(self, {t})",
            "through(layer, {t})",
            "through(self.swap, {t}, gain={n})",
            "self.conv(F.pad(cropped({t}), (1, 1, 1, 1)))",
            "F.conv2d({t}, self.conv.weight, padding=1, groups=4)",
            "({t} - {u}.mean((2, 3), keepdim=True))",
            "({t} if {u}.size(2) > h else {u})",
            "({t} + {u})",
            "({n} * {t})",
            "({t} if self.flag else {u})",
            "({t} if isinstance(seen, (torch.Tensor, tuple)) else {u})",
        ],
        t=inner,
        u=inner,
        n=numbers,
    ),
    max_leaves=3,
)
simple = filled(
    [
        *["{v} = {t}"] * 6,
        "r = {t} * 1\n{w} = r\nr += x",
        "r = self.norm({t})\nr += {u}\n{v} = self.act(r)",
        "{v}, {w} = {t}, {u}",
        "{m} = {n}",
        "p = h\np += 2",
        "{m} = {m} * 1\n{m} *= 0.5",
        "seen = [{t}, {u}]",
        "seen = {t},",
        "seen += seen[:1]\n{v} = torch.stack(seen).mean(0)",
        "layer = self.act",
        "layer = self.second",
        "self.tick()",
        "self.watch()",
        "self.flag = not self.flag",
        "self.seen.append({n})",
        "assert {v}.dim() == 4",
        "for layer in self.layers:\n    {v} = layer({v})",
    ],
    v=TENSORS,
    w=TENSORS,
    t=tensors,
    u=tensors,
    m=NUMBERS,
    n=numbers,
)


def blocks_of(statements):
    return st.lists(statements, min_size=1, max_size=3).map(
        lambda lines: textwrap.indent("\n".join(lines), "    ")
    )


statements = st.recursive(
    simple,
    lambda inner: filled(
        [
            "if {test}:\n{a}\nelse:\n{b}",
            "if {test}:\n{a}\n    return a + self.norm(b)",
            "for _ in range(2):\n{a}",
        ],
        test=st.sampled_from(
            [
                "self.flag",
                "not self.flag",
                "self.alpha > 1.5",
                "self.tick() > 2",
                "h < 7",
                "2 * self.alpha - p > -3",
                "x.sum() > p",
                "poke(self, a).dim() == 4",
            ]
        ),
        a=blocks_of(inner),
        b=blocks_of(inner),
    ),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=150)
@given(st.lists(statements, min_size=2, max_size=6))
def test_generated_forwards(lines):
    start = "a, b, c = x, x * 2, x - 1\nh = x.size(2)\np = h\nlayer = self.spare\nseen = [x]"
    end = "return self.act(self.norm(a) + b) * self.alpha + c * h - p"
    assert_as_stock(model_with("\n".join([start, *lines, end])))


@pytest.mark.parametrize(
    "body",
    [
        "y = self.act(self.norm(self.conv(x)))\ny = self.child(y)\nreturn y + self.child.aux",
        "y = self.child(x)\nreturn self.act(self.norm(y)) + self.child.aux",
        "self.tick()\nreturn self.alpha * self.act(self.norm(x))",
        "h = x.size(2)\np = h\np += 2\nreturn self.act(self.norm(x)) * h + p",
        "x = self.swap(x)\nreturn self.act(self.norm(x))",
        "return self.act(self.norm(x)) * self.counter.next + self.counter.next",
        "return self.scaled(x, target=3.0)",
        "return self.act(self.norm(x)) + F.mse_loss(x, target=x * 2)",
        "return self.act(self.norm(x)) + (lambda **k: sum(k.values()))(target=1, self=2, function=3)",
    ],
)
def test_unread_code_is_followed_and_fusion_goes_on(body):
    fused = assert_as_stock(model_with(body), counts=True)
    assert fused == ("lambda" not in body)


def test_a_list_of_tensors_and_a_test_of_its_type_end_no_graph():
    joined = "torch.cat([x] if isinstance(x, torch.Tensor) else x)"
    kind = model_with(f"return self.act(self.norm({joined})) * self.alpha")
    ours, stock = pair(kind)
    for x in (image(), [image()], [image(), image() * 2]):
        with stock_ops() as called:
            found = ours(x)
        torch.testing.assert_close(found, stock(x))
        assert not called["relu"]

    class Poking(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            model.alpha += 1
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords or {})

    found = []
    for model in (ours, stock):
        found.append(model([image(), image().as_subclass(Poking)]))
    torch.testing.assert_close(*found)


def test_names_are_looked_up_as_python_does():
    kind = model_with("return self.act(self.norm(x))")
    changes = [
        lambda model: vars(model).update(act=torch.tanh),
        lambda model: setattr(kind, "act", staticmethod(torch.sin)),
        lambda model: setattr(kind, "act", property(lambda self: torch.cos)),
    ]
    for change in changes:
        ours, stock = pair(model_with("return self.act(self.norm(x))"))
        kind = type(stock)
        for _ in range(2):
            torch.testing.assert_close(ours(image()), stock(image()))
            change(ours), change(stock)


def test_a_yield_or_a_global_in_a_branch_not_taken_still_counts():
    ours, _ = pair(model_with("if not self.flag:\n    yield x\nreturn self.act(self.norm(x))"))
    assert list(ours(image())) == []
    ours, stock = pair(
        model_with("if not self.flag:\n    global y\ny = self.norm(x)\nreturn self.act(y)")
    )
    assert torch.equal(ours(image()), type(stock).forward.__globals__["y"].relu())


def test_a_long_sequence_of_unread_layers_nests_no_calls():
    ours, stock = pair(lambda: nn.Sequential(*(Storing() for _ in range(400)), nn.BatchNorm2d(4)))
    torch.testing.assert_close(ours(image()), stock(image()))


@pytest.mark.parametrize("nested", [False, True])
def test_code_that_changes(nested, monkeypatch):
    kind = model_with("return self.scaled(self.act(self.norm(x)))")
    ours, stock = pair(
        lambda: nn.Sequential(kind(), nn.BatchNorm2d(4), nn.ReLU()) if nested else kind()
    )
    other = model_with("return self.scaled(self.spare(self.norm(x)) - x)").forward
    changes = [
        lambda: setattr(kind.forward, "__code__", other.__code__),
        lambda: monkeypatch.setattr(Base.scaled, "__defaults__", (5.0,)),
        lambda: setattr(kind, "forward", torch.no_grad()(kind.forward)),
    ]
    for change in [*changes, lambda: None]:
        x = image().requires_grad_()
        found, expected = ours(x), stock(x)
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad
        change()


@pytest.mark.parametrize(
    "kind", [nn.Conv2d, nn.BatchNorm2d, nn.AvgPool2d, nn.ReLU, timm.layers.BatchNormAct2d]
)
def test_a_layers_class_is_patched_later(kind, monkeypatch):
    layers = (
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, groups=4),
        timm.layers.BatchNormAct2d(4),
    )
    ours, stock = pair(lambda: nn.Sequential(*layers, nn.AvgPool2d(2)))
    ours(image()), stock(image())
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", functools.wraps(forward)(lambda self, x: forward(self, x) + 1)
    )
    torch.testing.assert_close(ours(image()), stock(image()))


def between_norms():
    convolution = nn.Conv2d(4, 4, 3, padding=2, groups=4)
    return nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), convolution, nn.BatchNorm2d(4))


@pytest.mark.parametrize("name", ["stride", "dilation", "padding"])
@pytest.mark.parametrize("value", [2, (2,), [2, 1]], ids=str)
def test_settings_as_users_assign_them(name, value):
    ours, stock = pair(between_norms)
    ours(image()), stock(image())
    for model in (ours, stock):
        setattr(model[2], name, value)
    with kernel_ops() as called:
        torch.testing.assert_close(step(ours, image()), step(stock, image()))
    assert called["_depthwise_normed_forward"]
    torch.testing.assert_close(ours[2](image()), stock[2](image()))


def test_a_convolution_that_is_regrouped_or_given_its_own_arithmetic():
    def regroup(conv):
        conv.groups, conv.weight = 2, nn.Parameter(conv.weight.repeat(1, 2, 1, 1))

    def replace(conv):
        conv._conv_forward = lambda x, weight, bias: F.conv2d(x.cos(), weight, bias, groups=4)

    for change in (regroup, replace):
        ours, stock = pair(between_norms)
        ours(image()), stock(image())
        change(ours[2]), change(stock[2])
        torch.testing.assert_close(step(ours, image()), step(stock, image()))


@pytest.mark.parametrize("tag", ["relu", nn.Tanh()], ids=str)
@pytest.mark.parametrize("when", ["before", "after", "before explain"])
def test_a_users_own_attribute(when, tag):
    def mark(model):
        for layer in model[2:]:
            layer.activation, layer.negative_slope = tag, 0.5
        return model

    stock = between_norms().double()
    ours = copy.deepcopy(stock)
    if when == "before explain":
        torch_ext.explain(mark(ours), image())
    else:
        ours = (
            torch_ext.accelerate(mark(ours))
            if when == "before"
            else mark(torch_ext.accelerate(ours))
        )
    mark(stock)
    for change in (lambda model: model, copy.deepcopy, torch_ext.revert):
        ours = change(ours)
        torch.testing.assert_close(step(ours, image()), step(stock, image()))
        assert all(str(layer.activation) == str(tag) for layer in ours[2:])
    assert str(ours) == str(stock)


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("path", ["0.bn1", "0.bn2.act", "0.conv_dw", "1.relu", "1", None])
def test_a_hook_changes_between_a_checkpoints_forward_and_its_backward(path, added):
    def hook(model):
        if path is None:
            return nn.modules.module.register_module_forward_hook(lambda *_: None)
        return model.get_submodule(path).register_forward_hook(lambda *_: None)

    found = []
    for model in pair(lambda: two_blocks().append(Block())):
        with hook(model):
            loss = 0 if added else checkpoint(model, image(), use_reentrant=False).square().sum()
        loss = loss + checkpoint(model, image() + 1, use_reentrant=False).square().sum()
        with hook(model) if added else torch.enable_grad():
            loss.backward(retain_graph=True), loss.backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def test_super_follows_the_classes_as_they_are_now(monkeypatch):
    class Middle(nn.LayerNorm):
        pass

    class Split(Middle):
        def forward(self, x):
            x = super().forward(x)
            with torch.no_grad():  # which runs as Python, and so splits the function
                offset = super().forward(x * x)
            return super().forward(x + offset)

    stock, x = Split(6).double(), image()
    ours = torch_ext.accelerate(Split(6).double())
    with kernel_ops() as called:
        torch.testing.assert_close(ours(x), stock(x))
    assert called["_layer_norm_forward"] == 2
    monkeypatch.setattr(Middle, "forward", lambda self, x: 2 * x)
    torch.testing.assert_close(ours(x), stock(x))
