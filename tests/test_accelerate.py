"""Converting whole models."""

import collections
import copy
import pickle
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from expecttest import assert_expected_inline

import torch_ext
from tests.checks import message_of, noise
from tests.layouts import channels_last
from torch_ext import accelerate

MODELS = {
    "timm_mobilenetv2": lambda: timm.create_model("mobilenetv2_035", num_classes=5),
    "timm_convnext": lambda: timm.create_model("convnext_atto", num_classes=5, ls_init_value=1.0),
    "torchvision_mobilenet_v3": lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
    "torchvision_shufflenet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5),
}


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


@pytest.mark.parametrize("name", MODELS)
def test_model_trains_and_evaluates_as_stock(name, device):
    stock = MODELS[name]().to(device, torch.float64)
    ours = accelerate(copy.deepcopy(stock))
    x, found = channels_last(noise(4, 3, 64, 64, seed=0).to(device)), []
    for model in (ours, stock):
        torch.manual_seed(1)
        output = model(x)
        output.square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        found.append([output, gradients, model.state_dict(), model.eval()(x)])
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-7)
    assert any(type(module) is torch_ext.nn.DepthwiseConv2d for module in ours.modules())


def test_keeps_objects_and_keys_and_can_be_repeated():
    model = block()
    layers, parameters, keys = list(model), list(model.parameters()), list(model.state_dict())
    assert accelerate(accelerate(model)) is model
    assert list(model) == layers and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_activations_are_fused():
    called = operators_called(accelerate(block()), torch.randn(2, 4, 5, 5))
    assert (
        called["torch_ext::_depthwise_forward"] == 1 and called["torch_ext::_batch_norm_train"] == 2
    )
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
    class Custom(torch.nn.Conv2d):
        pass

    patched = torch.nn.BatchNorm2d(4)
    patched.forward = lambda x: x
    model = torch.nn.ModuleList(
        [
            Custom(4, 4, 3, groups=4),
            torch.nn.Conv2d(4, 4, 3),
            torch.nn.Conv2d(4, 4, 3, groups=2),
            torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv2d(4, 4, 3, groups=4)),
            patched,
        ]
    )
    classes = [type(layer) for layer in model]
    assert [type(layer) for layer in accelerate(model)] == classes


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.compile(fullgraph=True, backend="aot_eager"),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (torch.randn(2, 4, 5, 5),)).module(),
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda model: accelerate(timm.layers.convert_sync_batchnorm(model)),
    ],
    ids=["deepcopy", "pickle", "compile", "fx", "export", "sync", "timm_sync"],
)
def test_accelerated_model_survives(transform):
    stock, x = block(), torch.randn(2, 4, 5, 5)
    ours = transform(accelerate(copy.deepcopy(stock)))
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(list(ours.buffers()), list(stock.buffers()))


def test_opens_a_model_pickled_by_the_first_release():
    stored = torch.load(Path(__file__).parent / "stored/model_0.1.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])


def test_error_message():
    assert_expected_inline(
        message_of(lambda: accelerate("resnet50")),
        """TypeError: torch_ext.accelerate: expected model to be a torch.nn.Module, got str""",
    )
