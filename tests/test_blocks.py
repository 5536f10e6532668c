"""Fusion inside a module's own `forward`: where it happens, and where it must not."""

import copy
import gc
import inspect
import weakref

import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checks import kernel_ops, noise
from tests.layouts import channels_last
from tests.runs import calls_in
from tests.test_accelerate import TRANSFORMS
from torch_ext import accelerate
from torch_ext.fusion._matcher import Matcher

SEEN = []


class Block(nn.Module):
    """Subclasses differ in `forward`, and say how many of the sum and the ReLU can be fused."""

    fused = 2

    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm, self.relu, self.adds = nn.BatchNorm2d(4), nn.ReLU(inplace=True), True

    def forward(self, x):
        out = self.norm(self.conv(x))
        if self.adds:
            out += self.other(x)
        return self.relu(out)


class Functional(Block):
    def forward(self, x):
        return F.relu(torch.add(x, self.helper(x)))

    def helper(self, x, scale=2):
        return self.norm(self.conv(x * scale))


class SecondReader(Block):
    fused = 0

    def forward(self, x):
        out = self.norm(self.conv(x))
        return torch.cat([(out + x).relu(), out])


class ReadsTheSum(Block):
    fused = 1

    def forward(self, x):
        out = self.norm(self.conv(x)) + x
        return out.relu() * out


class WritesTheResidual(Block):
    fused = 0

    def forward(self, x):
        y = self.other(x)
        alias = y.detach()
        y += self.norm(self.conv(x))
        return y.relu() + alias


class NormsTwice(Block):
    """The first call must update the running statistics first."""

    fused = 0

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += self.norm(self.other(x))
        return out.relu()


class ChangesTheInputMeanwhile(Block):
    fused = 0

    def forward(self, x):
        y = self.conv(x)
        out = self.norm(y)
        y.data.zero_()
        return (out + x).relu()


class Broadcasts(Block):
    fused = 0

    def forward(self, x):
        pooled = x.mean((2, 3), keepdim=True)
        return F.relu(self.norm(self.conv(x)) + pooled)


class Remembers(Block):
    fused = 0

    def forward(self, x):
        self.last = out = self.norm(self.conv(x))
        return (out + x).relu()


class Logs(Block):
    def forward(self, x):
        SEEN.append(x.shape)
        return (self.norm(self.conv(x)) + x).relu()


class BranchesOnData(Block):
    fused = 0

    def forward(self, x):
        out = self.norm(self.conv(x))
        return (out + x).relu() if x.sum() != 0 else out


class Scales(Block):
    fused = 0

    def forward(self, x):
        return torch.add(self.norm(self.conv(x)), x, alpha=2).relu()


def step(model, x, call=None):
    model.zero_grad()
    output = (call or model)(x)
    output.square().sum().backward()
    return output, [parameter.grad for parameter in model.parameters()], [*model.buffers()]


def pair(make):
    stock = make().double()
    return accelerate(copy.deepcopy(stock)), stock


def image(channels=4):
    return channels_last(noise(3, channels, 6, 6, seed=0))


def stock_calls(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    names = [event.name.rstrip("_") for event in profile.events() if event.cpu_parent is None]
    return names.count("aten::add") + names.count("aten::relu")


@pytest.mark.parametrize("kind", [Block, *Block.__subclasses__()], ids=lambda kind: kind.__name__)
def test_fuses_only_what_is_safe(kind):
    (ours, stock), x = pair(kind), image()
    SEEN.clear()
    for _ in range(2):
        torch.testing.assert_close(step(ours, x), step(stock, x))
    assert len(SEEN) == (4 if kind is Logs else 0)
    assert stock_calls(stock.eval(), x) - stock_calls(ours.eval(), x) == kind.fused


def test_bottleneck_is_rewritten(monkeypatch):
    texts, replace = [], Matcher.replace

    def record(matcher, *arguments):
        replace(matcher, *arguments)
        texts.append(calls_in(matcher.graph, lambda step: type(step.meta["value"]).__name__))

    monkeypatch.setattr(Matcher, "replace", record)
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8))
    accelerate(torchvision.models.resnet.Bottleneck(4, 2, downsample=shortcut).double())(image())
    assert_expected_inline(
        "\n".join(texts),
        """conv2d [Norm+relu] conv2d [Norm+relu] conv2d conv2d [Norm] [Norm+residual+relu]""",
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "adds", False),
        lambda block: setattr(block, "relu", nn.Tanh()),
        lambda block: setattr(block, "norm", nn.Identity()),
        lambda block: setattr(block, "other", block.norm),
        lambda block: setattr(block.relu, "forward", torch.sin),
        lambda block: block.norm.register_forward_hook(lambda m, i, out: out * 2),
        lambda block: block.relu.register_forward_pre_hook(lambda m, i: i[0] - 1),
        lambda block: block.norm.eval().requires_grad_(False),
        lambda block: block.eval(),
        lambda block: nn.utils.parametrizations.weight_norm(block.other),
    ],
)
def test_changes_after_the_first_call_are_seen(change):
    found = []
    for model in pair(lambda: nn.Sequential(Block(), nn.BatchNorm2d(4), nn.SiLU())):
        step(model, image())
        change(model[0])
        found.append(step(model, image()))
    torch.testing.assert_close(*found)


def test_a_patched_class_and_global_hooks_are_seen(monkeypatch):
    ours, stock = pair(Block)
    step(ours, image()), step(stock, image())
    for model in (ours, stock):
        SEEN.clear()
        with nn.modules.module.register_module_forward_hook(lambda *call: SEEN.append(call)):
            model(image())
        assert len(SEEN) == 5
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs())
    torch.testing.assert_close(step(ours, image()), step(stock, image()))


def test_a_forward_whose_file_has_changed_is_not_read(tmp_path):
    path, names = tmp_path / "edited.py", {}
    text = "def forward(self, x):\n    return (self.norm(x) {} x).relu()\n"
    exec(compile(text.format("-"), str(path), "exec"), names)
    path.write_text(text.format("+"))
    ours, stock = pair(
        type("Edited", (nn.Module,), {"__init__": init, "forward": names["forward"]})
    )
    torch.testing.assert_close(ours(image()), stock(image()))


def init(self):
    nn.Module.__init__(self)
    self.norm = nn.BatchNorm2d(4)


def test_keeps_its_signature_and_is_not_kept_alive():
    ours, stock = pair(Block)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    torch.testing.assert_close([ours(x=image()), ours(image())], [stock(image())] * 2)
    gc.collect()  # what was left from reading the forward
    alive = weakref.ref(ours), weakref.ref(ours.norm.weight)
    del ours
    assert [reference() for reference in alive] == [None, None]


def test_fx_and_parametrized_blocks_keep_their_classes():
    traced, parametrized = torch.fx.symbolic_trace(Block()), Block()
    parametrized.gain = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(parametrized, "gain", nn.Tanh())
    classes = type(traced), type(parametrized)
    assert (type(accelerate(traced)), type(accelerate(parametrized))) == classes
    nn.utils.parametrize.remove_parametrizations(parametrized, "gain")
    assert type(parametrized) is Block


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_child_is_called_as_it_is():
    ours, stock = pair(
        lambda: nn.Sequential(
            torch.jit.script(nn.Sequential(nn.Conv2d(4, 4, 1))),
            Block(),
            nn.BatchNorm2d(4),
            nn.ReLU(),
        )
    )
    for _ in range(2):
        torch.testing.assert_close(ours(image()), stock(image()))


def two_blocks():
    inverted = timm.models._efficientnet_blocks.InvertedResidual(4, 4, exp_ratio=2)
    return nn.Sequential(inverted, torchvision.models.resnet.BasicBlock(4, 4))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_survives(transform):
    ours, stock = pair(two_blocks)
    step(ours, image()), step(stock, image())
    ours = transform(ours)
    stock = transform(stock) if transform is TRANSFORMS["fx"] else stock  # which drops counters
    torch.testing.assert_close(ours(image()), stock(image()))
    torch.testing.assert_close([*ours.state_dict().values()], [*stock.state_dict().values()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    x = image().to(device, torch.float32).requires_grad_()
    found = [
        step(model.to(x), x, lambda x, model=model: checkpoint(model, x, use_reentrant=reentrant))
        for model in pair(two_blocks)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def train_on_two_ranks(rank, store):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in (nn.parallel.DistributedDataParallel, shard):
        torch.manual_seed(0)
        ours, stock = map(wrap, pair(two_blocks))
        with kernel_ops() as called:
            found = step(ours, image() + rank)
        whole = [
            (output, [getattr(g, "full_tensor", g.detach)() for g in gradients], buffers)
            for output, gradients, buffers in (found, step(stock, image() + rank))
        ]
        torch.testing.assert_close(*whole)
        assert called["_depthwise_normed_backward"] == 1
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(train_on_two_ranks, (tmp_path / "store",), nprocs=2)
