"""The batch norm modules, against their stock counterparts."""

import copy
import faulthandler
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.checks import assert_close, noise
from tests.layouts import DENSE
from torch_ext import _library, nn

SHAPES = {"BatchNorm1d": (6, 4, 5), "BatchNorm2d": (6, 4, 5, 3), "BatchNorm3d": (3, 4, 2, 3, 4)}
OPTIONS = [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_follows_the_stock_layer(name, options, device):
    options = {**options, "device": device, "dtype": torch.float64}
    ours, stock = (
        getattr(nn, name)(4, activation="relu", **options),
        getattr(torch.nn, name)(4, **options),
    )
    for step, training in enumerate([True, True, False, True]):
        x, residual = noise(2, *SHAPES[name], seed=step).to(device)
        assert_close(
            ours.train(training)(x, residual), (stock.train(training)(x) + residual).relu()
        )
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    ours.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(ours.state_dict(), strict=True)


def replayed(layer):
    x, graph = torch.zeros(2, 1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(x)
    return lambda batch: (x.copy_(batch), graph.replay())


@pytest.mark.parametrize("mode", ["eager", "compiled", "replayed"])
def test_cumulative_average(mode, device):
    if (mode, device) == ("replayed", "cpu"):
        pytest.skip("graphs are replayed on CUDA only")
    layer = nn.BatchNorm1d(1, momentum=None, device=device)
    run = {"eager": lambda m: m, "compiled": torch.compile(fullgraph=True), "replayed": replayed}
    step = run[mode](layer)
    for batch in [[0.0, 2.0], [1.0, 3.0], [5.0, 7.0]]:
        step(torch.tensor(batch, device=device)[:, None])
    assert [buffer.item() for buffer in layer.buffers()] == pytest.approx([3, 2, 3])


def test_too_few_values_leave_the_statistics_alone(device):
    layer = nn.BatchNorm2d(3, device=device)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.ones(1, 3, 1, 1, device=device))
    with pytest.raises(ValueError, match="expected 4D input"):
        layer(torch.ones(2, 3, 4, device=device))
    assert layer.num_batches_tracked == 0
    assert layer(torch.ones(0, 3, 4, 4, device=device)).shape == (0, 3, 4, 4)
    assert not layer.running_mean.any() and (layer.running_var == 1).all()
    assert layer.num_batches_tracked == 1


def test_stock_conversion_to_sync_keeps_the_activation():
    model = torch.nn.Sequential(nn.BatchNorm2d(4, activation="leaky_relu", negative_slope=0.2))
    x = torch.randn(3, 4, 5, 5)
    expected = model(x)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.SyncBatchNorm and model[0].activation == "leaky_relu"
    assert torch.equal(model(x), expected)


def test_repr():
    assert_expected_inline(
        repr(nn.BatchNorm2d(4, activation="relu")._fused), """FusedActivation(activation='relu')"""
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_step_alike_and_independently(duplicate, device):
    layer, x = (
        nn.BatchNorm2d(4, activation="silu", device=device),
        torch.randn(3, 4, 5, 5, device=device),
    )
    layer(x)
    twin = duplicate(layer)
    output = layer(x)
    assert twin.num_batches_tracked == 1
    assert torch.equal(twin(x), output) and torch.equal(twin.running_var, layer.running_var)


def run_rank(rank, store, device):
    faulthandler.enable()
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    settings = [(split, layout, False) for split in (150, 1, 0) for layout in DENSE.values()]
    for split, layout, compiled in [*settings, (150, DENSE["contiguous"], True)]:
        share = slice(split) if rank == 0 else slice(split, None)
        x, residual, gradient = noise(3, 200, 6, 5, 7, seed=split).to(device) + 2
        ours = nn.SyncBatchNorm(6, activation="relu", device=device, dtype=torch.float64)
        stock = torch.nn.BatchNorm2d(6, device=device, dtype=torch.float64)
        joined = [x.requires_grad_(), residual.requires_grad_()]
        own = [layout(t.detach()[share]).requires_grad_() for t in joined]

        expected = (stock(x) + residual).relu()
        expected.backward(gradient)
        call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = call(*own)
            output.backward(gradient[share])
        assert sum(event.name.startswith("c10d::") for event in profile.events()) == 2

        assert_close(output, expected[share])
        for mine, whole in zip(own, joined, strict=True):
            assert_close(mine.grad, whole.grad[share])
        for mine, whole in zip(ours.parameters(), stock.parameters(), strict=True):
            dist.all_reduce(mine.grad)
            assert_close(mine.grad, whole.grad)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    if device == "cuda":  # stock's layer, which an uncovered GPU runs, takes no CPU tensors
        with mock.patch.object(_library, "_covers_gpu", return_value=False):
            ours.reset_running_stats()
            assert_close(ours(*own), expected[share])
            torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    dist.destroy_process_group()


def test_two_ranks_match_the_joined_batch(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", device), nprocs=2)
