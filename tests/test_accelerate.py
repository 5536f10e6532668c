"""Converting whole models."""

import collections
import copy
import pickle
import subprocess
import sys

import pytest
import timm
import torch
from expecttest import assert_expected_inline

import torch_ext
from tests.checks import message_of, noise
from tests.layouts import channels_last
from torch_ext import accelerate

TRANSFORMS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "compile": torch.compile(fullgraph=True, backend="aot_eager"),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (image_for(model),)).module(),
}


def image_for(model):
    return channels_last(noise(3, 4, 6, 6, seed=0)).to(next(model.parameters()).dtype)


def block():
    return torch.nn.Sequential(
        torch.nn.Conv2d(4, 4, 3, padding=1, groups=4),
        torch.nn.BatchNorm2d(4),
        torch.nn.ReLU(),
        timm.layers.BatchNormAct2d(4, act_layer=torch.nn.SiLU),
    )


def operators_called(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return collections.Counter(event.name for event in profile.events())


@pytest.mark.filterwarnings("error")
def test_keeps_objects_and_keys_and_can_be_repeated():
    model = block()
    layers, parameters, keys = list(model), list(model.parameters()), list(model.state_dict())
    assert accelerate(accelerate(model)) is model
    assert list(model) == layers and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_activations_are_fused():
    called = operators_called(accelerate(block()), torch.randn(2, 4, 5, 5))
    assert called["torch_ext::_depthwise_normed_forward"] == 1
    assert called["torch_ext::_batch_norm_train"] == 2
    assert not called.keys() & {"aten::relu", "aten::silu", "aten::silu_", "aten::add_"}


@pytest.mark.parametrize("path", ["1", "2", "3", "3.act", "3.drop"])
def test_hooks_added_later_see_what_stock_shows(path):
    stock, seen, x = block(), [], torch.randn(2, 4, 5, 5)
    for model in (accelerate(copy.deepcopy(stock)), stock):
        model.get_submodule(path).register_forward_hook(lambda m, i, out: seen.append(out.clone()))
        model(x)
    torch.testing.assert_close(*seen)


def test_slices_and_edits_behave_as_stock():
    stock, x = block(), torch.randn(2, 4, 5, 5)
    ours = accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(ours[:2](x), stock[:2](x))
    ours[2] = stock[2] = torch.nn.GELU("tanh")
    torch.testing.assert_close(ours(x), stock(x))


def test_leaves_alone_what_it_does_not_know():
    patched = torch.nn.BatchNorm2d(4)
    patched.forward = lambda x: x
    model = torch.nn.ModuleList(
        [
            timm.layers.StdConv2d(4, 4, 3),
            torch.nn.Conv2d(4, 4, 3),
            torch.nn.Conv2d(4, 4, 3, groups=2),
            torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv2d(4, 4, 3, groups=4)),
            patched,
        ]
    )
    classes = [type(layer) for layer in model]
    with pytest.warns(UserWarning, match="found no layer to speed up in ModuleList"):
        assert [type(layer) for layer in accelerate(model)] == classes


@pytest.mark.parametrize(
    "transform",
    [
        *TRANSFORMS.values(),
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda model: accelerate(timm.layers.convert_sync_batchnorm(model)),
    ],
    ids=[*TRANSFORMS, "sync", "timm_sync"],
)
def test_accelerated_model_survives(transform):
    x = image_for(stock := block())
    ours = transform(accelerate(copy.deepcopy(stock)))
    stock = transform(stock) if transform is TRANSFORMS["fx"] else stock  # which drops a counter
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(list(ours.buffers()), list(stock.buffers()))


def test_reverted_model_needs_nothing_of_ours():
    ours = torch_ext.nn
    sequences = torch.nn.Sequential(
        torch.nn.Flatten(2),
        ours.DepthwiseConv1d(2, 3, padding="causal", activation="silu"),
        ours.DepthwiseConv1d(2, 3, padding="causal", padding_mode="reflect"),
        ours.BatchNorm1d(2, activation="leaky_relu", negative_slope=0.3),
        ours.AvgPool1d(2),
    )
    gates = [
        ours.DepthwiseConv2dGLU(c, input_activation="gelu", interleaved=c == 4) for c in (8, 4)
    ]
    synchronised = torch.nn.SyncBatchNorm.convert_sync_batchnorm(accelerate(block()))
    widen = ours.DepthwiseConv2d(4, 3, multiplier=2, activation="relu6")
    model = accelerate(torch.nn.Sequential(block(), synchronised, widen, *gates, sequences)).eval()
    x, parameters = torch.randn(2, 4, 9, 9), list(model.parameters())
    expected = model(x)
    assert torch_ext.revert(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert b"torch_ext" not in pickle.dumps(model) and not any(m.training for m in model.modules())
    torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_reverted_model_exports_to_onnx(tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    model, x = accelerate(block()).eval(), torch.randn(2, 4, 5, 5)
    expected = model(x)
    torch.onnx.export(
        torch_ext.revert(model), (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=False
    )
    (found,) = ReferenceEvaluator(onnx.load(tmp_path / "m.onnx")).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)


def test_bench_command():
    command = "-m torch_ext bench test_efficientnet --batch 2 --size 32 --device cpu --no-compile"
    run = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert "[2/2] timing accelerate" in run.stderr
    assert [line[:11] for line in run.stdout.splitlines()[3:]] == ["stock eager", "accelerate "]
    assert "also swap PyTorch's fused AdamW for ours" in run.stdout


def test_error_message():
    assert_expected_inline(
        message_of(lambda: accelerate("resnet50")),
        """TypeError: torch_ext.accelerate: expected model to be a torch.nn.Module, got str""",
    )
