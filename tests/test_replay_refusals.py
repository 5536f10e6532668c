"""What a graph would freeze is noticed, and the parts around it are replayed."""

import itertools
import random
import re

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests.replay_helpers import (
    STEPS,
    assert_same,
    images,
    net_with,
    replays,
    schedule_of,
    train,
)

ELSEWHERE = {}


def counts(self, x):
    self.scale += 1
    return x * self.scale


def remembers(self, x):
    self.shifts.append(0.0)
    return x * len(self.shifts)


def hooks_a_gradient(self, x):
    x.register_hook(lambda gradient: gradient * next(ELSEWHERE["counter"]))
    return x * 2


def synchronises(self, x):
    torch.cuda.synchronize()
    return x


ANYWHERE = [
    (lambda self, x: x * x.mean().item(), "it waits for the GPU in <lambda> at test_replay_ref"),
    (lambda self, x: x + x[x > 0].mean(), "it waits for the GPU"),
    (lambda self, x: x * torch.tensor([2.0], device=x.device), "it copies from the host"),
    (lambda self, x: x * (random.random() < 0.99), "it draws from Python's generator"),
    (lambda self, x: x * numpy.random.rand(), "it draws from NumPy's generator"),
    (lambda self, x: x * next(ELSEWHERE["counter"]), "its calls differ from step to step"),
    (lambda self, x: x * ELSEWHERE["tensor"], "it reads a tensor that is neither its own"),
    (lambda self, x: checkpoint(torch.sin, x, use_reentrant=False), "it is checkpointed"),
    (lambda self, x: checkpoint(torch.sin, x, use_reentrant=True), "it is checkpointed"),
    (counts, "scale changes at every call"),
    (remembers, "shifts changes at every call"),
    (hooks_a_gradient, "it hooks the gradient of a tensor"),
]
ON_A_GPU = [
    (lambda self, x: x + torch.ones(6).to(x.device), "it copies from the host"),
    (lambda self, x: x * x.mean((0, 2, 3)).tolist()[0], "it waits for the GPU"),
    (lambda self, x: x * float(torch.rand(())), "it draws from the CPU's generator"),
    (synchronises, "its capture failed"),
]


def seeded_training(model, place):
    random.seed(0)
    numpy.random.seed(0)
    ELSEWHERE.update(counter=itertools.cycle([1, 2, 0.5]), tensor=torch.ones(1, device=place))
    return train(model, place, 12)


def assert_refused(between, reason, place):
    with pytest.warns(UserWarning, match="is not replayed as one CUDA graph") as warned:
        model = assert_same(seeded_training, place, net_with(between))
    (message,) = (str(one.message) for one in warned if "torch_ext" in str(one.message))
    assert f"because {reason}" in message
    assert replays(model) == 0 and replays(model.first) == replays(model.second) >= 5


@pytest.mark.parametrize(("between", "reason"), ANYWHERE)
def test_hazards(between, reason, place):
    assert_refused(between, reason, place)


@pytest.mark.cuda
@pytest.mark.parametrize(("between", "reason"), ON_A_GPU)
def test_hazards_of_two_devices(between, reason):
    assert_refused(between, reason, "cuda")


def test_a_hook_runs_from_the_next_call_and_replay_returns_without_it(place):
    def loop(model, place):
        found = [train(model, place)]
        with model.second[0].register_forward_hook(lambda *call: found.append(call[2].detach())):
            found.append(train(model, place))
        return found, train(model, place)

    with pytest.warns(UserWarning, match="because second.0 has a hook"):
        model = assert_same(loop, place)
    assert replays(model) == 2 * STEPS - 3 and replays(model.first) and not replays(model.second)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x, extra: self.first(x.mul_(2)), "it changes an argument in place"),
        (lambda self, x, extra: (self.first(x), x)[1], "it returns a tensor that it did not make"),
        (lambda self, x, extra: self.first(x) + len(extra), "it is passed a range"),
    ],
)
def test_arguments_and_results_that_cannot_be_copied(forward, reason, place):
    def loop(model, place):
        inputs = [images(place, step) for step in range(STEPS)]
        extra = range(2) if "range" in reason else None
        return inputs, [model(x, extra).detach() for x in inputs]

    with pytest.warns(UserWarning, match=reason):
        assert_same(loop, place, type("Odd", (net_with(None),), {"forward": forward}))


class ScaledByItsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm().item()


@pytest.mark.cuda
def test_a_backward_that_cannot_be_captured_runs_normally():
    model = assert_same(train, "cuda", net_with(lambda self, x: ScaledByItsNorm.apply(x)))
    (graph,) = schedule_of(model).graphs()
    assert replays(model) == STEPS - 3 and graph.backward_refusal


@pytest.mark.filterwarnings("ignore:torch_ext")
def test_explain(place, capsys):
    model = torch_ext.accelerate(net_with(ANYWHERE[0][0])().to(place), cuda_graphs=True)
    for steps in (0, STEPS):
        train(model, place, steps)
        torch_ext.explain(model, images(place, 0))
    lines = re.findall("^(?:Not r|R)eplayed.*", capsys.readouterr().out, re.M)
    assert_expected_inline(
        re.sub(r"py:\d+", "py:LINE", "\n".join(lines)),
        """\
Replayed: nothing yet, which takes four like calls on a GPU
Replayed: first, second
Not replayed: (model), because it waits for the GPU in <lambda> at test_replay_refusals.py:LINE""",
    )
