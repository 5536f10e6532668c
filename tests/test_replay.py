"""`cuda_graphs=True` in the loops that people write."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests import replay_stand_in
from tests.replay_helpers import (
    STEPS,
    Net,
    assert_same,
    block,
    gradients,
    images,
    replays,
    schedule_of,
    train,
)
from torch_ext.fusion._replay import device

pytestmark = pytest.mark.filterwarnings("error:torch_ext", "error:.*AccumulateGrad")


def test_training(place):
    model = assert_same(train, place)
    (graph,) = schedule_of(model).graphs()
    assert replays(model) == STEPS - 3 and replays(model.first) == 0
    assert graph._backward is not None and model.first[1].num_batches_tracked == STEPS


def test_a_replay_runs_no_python_and_drops_other_values(place):
    calls = []

    class Counted(Net):
        def between(self, x):
            calls.append(None)
            return x

    model = torch_ext.accelerate(Counted().to(place), cuda_graphs=True)
    outputs = [model(images(place, 0)).detach() for _ in range(STEPS)]
    assert len(calls) == 4 and not torch.equal(outputs[-1], outputs[-2])


def accumulating(model, x, step):
    model(x).sum().backward()
    found = copy.deepcopy(gradients(model))
    if step % 2:
        model.zero_grad(set_to_none=step == 3)
    return found


def two_forwards(model, x, step):
    (model(x) * model(x + 1)).sum().backward()
    return copy.deepcopy(gradients(model))


def with_a_teacher(model, x, step):
    output = model(x)
    with torch.no_grad():
        target = model(x + 1)
    return torch.autograd.grad((output - target).square().sum(), model.first[0].weight)


def retaining(model, x, step):
    output = model(x.requires_grad_())
    first = torch.autograd.grad(output.sum(), [x, model.head.bias], retain_graph=True)
    return first, torch.autograd.grad(output.square().sum(), [x, model.first[0].weight])


def penalty(model, x, step):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
    return torch.autograd.grad(output.sum() + slope.square().sum(), [x, model.first[0].weight])


def batched(model, x, step):
    output = model(x)
    seeds = torch.stack([torch.ones_like(output), output.detach()])
    return torch.autograd.grad(output, model.first[0].weight, seeds, is_grads_batched=True)


def changing_what_is_ours(model, x, step):
    output = model(x).mul_(2)
    output.sum().backward()
    for gradient in filter(torch.is_tensor, gradients(model)):
        gradient.mul_(0.5)
    return output.detach(), copy.deepcopy(gradients(model))


def skipping_backward(model, x, step):
    output = model(x)
    return torch.autograd.grad(output.sum(), model.first[0].weight) if step > 4 else output.detach()


def autocasting(model, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        output = model(x)
    (gradient,) = torch.autograd.grad(output.sum(), model.head.weight)
    model.head.weight.data.sub_(gradient, alpha=0.1)
    return output.detach(), gradient


def inferring(model, x, step):
    with torch.inference_mode():
        first = model.eval()(x)
    with torch.no_grad():
        return first, model(x), model.train()(x)


def on_other_streams(model, x, step):
    stream = torch.Stream(x.device)
    if x.is_cuda:
        torch.cuda.synchronize()
    with stream if x.is_cuda else contextlib.nullcontext():
        found = torch.autograd.grad(model(x).sum(), model.first[0].weight)
    if x.is_cuda:
        torch.cuda.synchronize()
    return found


LOOPS = accumulating, two_forwards, with_a_teacher, retaining, penalty, batched, autocasting
LOOPS += changing_what_is_ours, skipping_backward, inferring, on_other_streams


@pytest.mark.parametrize("body", LOOPS)
def test_loops(body, place):
    def loop(model, place):
        return [body(model, images(place, step), step) for step in range(STEPS)]

    assert replays(assert_same(loop, place, tolerance=1e-4)) >= STEPS - 3


def test_parameter_hooks_run_once_a_step(place):
    def loop(model, place):
        seen = []
        model.head.weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        return train(model, place), seen

    assert replays(assert_same(loop, place)) == STEPS - 3


def test_backward_stays_on_the_calling_thread_and_the_setting_comes_back(place):
    model, threads = torch_ext.accelerate(Net().to(place), cuda_graphs=True), []
    train(model, place)
    model.head.weight.register_hook(lambda _: threads.append(threading.get_ident()))
    is_shared = torch.autograd.is_multithreading_enabled
    for retains in (False, True):
        loss = model(images(place, 0)).sum()
        assert not is_shared()
        loss.backward(retain_graph=retains)
        assert is_shared() and threads.pop() == threading.get_ident()
    del loss
    model(images(place, 0))
    assert is_shared()
    with torch.autograd.set_multithreading_enabled(False):
        train(model, place, 1)
        assert not is_shared()
    assert replays(model) == STEPS + 1


CHANGES = {
    "one layer's mode": lambda model: model.second[1].eval(),
    "a frozen parameter": lambda model: model.first[0].weight.requires_grad_(False),
    "a setting": lambda model: setattr(model, "scale", 3.0),
    "a layer's setting": lambda model: setattr(model.first[1], "momentum", 0.5),
    "a list": lambda model: model.shifts.append(2.0),
    "an empty table": lambda model: model.tables[0].update(gain=2.0),
    "an entry": lambda model: model.tables[1].update(gain=2.0),
    "a table's order": lambda model: model.tables[2].move_to_end("gain"),
    "a child": lambda model: model.first.__setitem__(2, nn.Tanh()),
    "one more child": lambda model: model.second.append(nn.Tanh()),
    "a parameter": lambda model: setattr(model.head, "bias", nn.Parameter(model.head.bias + 1)),
    "a buffer": lambda model: setattr(
        model.first[1], "running_var", model.first[1].running_var + 1
    ),
    "storage": lambda model: setattr(model.head.bias, "data", model.head.bias.data + 1),
    "a move": lambda model: model.double().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_at_the_next_call(change, place):
    def loop(model, place):
        before = train(model, place)
        CHANGES[change](model)
        return before, train(model, place)

    assert replays(assert_same(loop, place)) == 2 * (STEPS - 3)


def test_an_equal_setting_and_loaded_weights_are_no_change(place):
    def loop(model, place):
        state, before = copy.deepcopy(model.state_dict()), train(model, place)
        model.load_state_dict(state)
        model.scale = float("2")
        return before, train(model, place)

    assert replays(assert_same(loop, place)) == 2 * STEPS - 3


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.sampled_from(LOOPS[:4]), st.integers(2, 3), st.booleans()), max_size=5)
)
def test_any_order_of_calls(place, phases):
    def loop(model, place):
        return [
            body(model.train(trains), images(place, step, batch), step)
            for body, batch, trains in phases
            for step in range(5)
        ]

    assert_same(loop, place, tolerance=1e-3)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.other = block(), block()

    def forward(self, batch, *, gain=1, mask=None):
        features = self.trunk(batch["images"][0]) * gain
        apart = self.other(batch["images"][1])
        return {"loss": features.tanh().sum(), "more": (features, features, features > 0, apart, 7)}


def test_nested_arguments_and_results(place):
    def loop(model, place):
        found = []
        for step in range(2 * STEPS):
            x = images(place, step)
            result = model({"images": [x, x]}, gain=1 + step % 2, mask=None)
            assert result["more"][0] is result["more"][1]
            result["loss"].backward()
            result["more"][3].square().sum().backward()
            found.append((torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, result),))
            del result  # another backward could come for as long as it lives
        return found, gradients(model)

    assert replays(assert_same(loop, place, Nested)) == 2 * (STEPS - 3)


def test_misuse_raises_as_in_stock(place):
    model = torch_ext.accelerate(Net().to(place), cuda_graphs=True)
    train(model, place)
    loss = model(images(place, 0)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = model(images(place, 0)).sum()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert replays(model) == STEPS - 1


def test_rare_shapes_run_normally_and_graphs_are_few(place):
    model = torch_ext.accelerate(block(0).to(place), cuda_graphs=True).eval()
    with torch.no_grad():
        for step in range(100):
            model(images(place, 0, 3 if step % 20 == 19 else 4))
        assert len(schedule_of(model).graphs()) == 1
        for step in range(60):
            model(images(place, 0, 5 + step // 5))
    assert len(schedule_of(model).graphs()) == 8


def test_graphs_give_way_when_memory_is_short(monkeypatch):
    replay_stand_in.install(monkeypatch)
    model = torch_ext.accelerate(Net(), cuda_graphs=True)
    train(model, "cpu")
    monkeypatch.setattr(replay_stand_in.Pool, "has_room", False)
    model(images("cpu", 0, 3))
    assert not schedule_of(model).graphs()
    train(model, "cpu", 1)
    assert schedule_of(model).graphs()


@pytest.mark.parametrize("end", ["revert", "delete"])
def test_graphs_are_freed_at_once(end, place):
    model = torch_ext.accelerate(Net().to(place), cuda_graphs=True)
    train(model, place)
    graph = weakref.ref(*schedule_of(model).graphs())
    gc.collect()
    gc.disable()
    try:
        model = torch_ext.revert(model) if end == "revert" else None
        assert graph() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_has_graphs_of_its_own(duplicate, place):
    copies = []

    def loop(model, place):
        before = train(model, place)
        copies.append(duplicate(model))
        return before, train(model, place), train(copies[-1], place)

    assert_same(loop, place)
    assert replays(copies[1]) == STEPS - 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_within_a_checkpoint(use_reentrant, place):
    def loop(model, place):
        for step in range(STEPS):
            x = images(place, step).requires_grad_()
            checkpoint(model, x, use_reentrant=use_reentrant).sum().backward()
        return gradients(model)

    assert_same(loop, place)


def test_nothing_happens_on_a_cpu():
    assert replays(assert_same(train, "cpu", tolerance=0)) == 0


def test_nothing_happens_within_a_compiler(place):
    def loop(model, place):
        return train(torch.compile(model, backend="eager", fullgraph=True), place)

    assert replays(assert_same(loop, place)) == 0


@pytest.mark.cuda
def test_nothing_happens_within_another_capture():
    model = torch_ext.accelerate(Net().cuda().eval(), cuda_graphs=True)
    x, graph = images("cuda", 0), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = [model(x) for _ in range(STEPS)][-1]
        with torch.cuda.graph(graph):
            found = model(x)
    graph.replay()
    torch.testing.assert_close(found, expected)
    assert replays(model) == STEPS - 3


@pytest.mark.cuda
def test_a_capture_leaves_no_work_that_a_replay_could_overtake(monkeypatch):
    monkeypatch.setattr(device, "_make_cublas_workspaces", lambda _: torch.cuda._sleep(10**9))
    x = torch.ones(8, device="cuda")
    device.Pool(x.device).capture(lambda: x + 1)
    assert device._workplace(x.device).stream.query()


@pytest.mark.cuda
@pytest.mark.parametrize("changes_thread", [False, True])
def test_cudnn_does_not_search_within_a_capture(changes_thread, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = torch_ext.accelerate(Net().cuda(), cuda_graphs=True)
    for step in range(STEPS):
        with torch.autograd.set_multithreading_enabled(step < 3 or not changes_thread):
            model(images("cuda", step, 11 + changes_thread)).sum().backward()
    assert schedule_of(model).graphs()[0].replays_backward and torch.backends.cudnn.benchmark


@pytest.mark.cuda
def test_a_failed_capture_leaves_no_error_for_the_next_launch():
    def fail():
        torch.cuda.cudart().cudaHostUnregister(8)
        raise ValueError

    with pytest.raises(ValueError):
        device.Pool(torch.device("cuda", 0)).capture(fail)
    assert torch.ones(3, device="cuda").sum() == 3


def test_the_option_is_a_bool():
    with pytest.raises(TypeError, match="expected cuda_graphs to be True or False, got 'no'"):
        torch_ext.accelerate(Net(), cuda_graphs="no")
