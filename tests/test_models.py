"""Real architectures give stock's outputs, gradients and running statistics."""

import copy
import functools
import statistics

import numpy
import pytest
import timm
import torch
import torchvision
import transformers
from sklearn.datasets import load_sample_images

import torch_ext
from tests.checks import kernel_ops, noise, stock_ops
from tests.layouts import channels_last


def of_timm(name, **options):
    return functools.partial(timm.create_model, name, num_classes=5, **options)


def of_torchvision(name, **options):
    return functools.partial(torchvision.models.get_model, name, num_classes=5, **options)


def of_transformers(name, **options):
    config = getattr(transformers, f"{name}Config")
    return lambda: getattr(transformers, f"{name}Model")(config(**options))


SPEECH = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "layerdrop": 0.0}
SPEECH |= {"conv_dim": [16] * 7, "intermediate_size": 32, "apply_spec_augment": False}
MODELS = {
    "mobilenetv2": of_timm("mobilenetv2_035", drop_path_rate=0.2, drop_rate=0.2),
    "mobilenetv3": of_timm("mobilenetv3_small_050"),
    "mobilenetv4": of_timm("mobilenetv4_conv_small_050"),
    "efficientnet": of_timm("test_efficientnet", act_layer="silu"),
    "tf_efficientnetv2": of_timm(
        "tf_efficientnetv2_b0", channel_multiplier=0.25, depth_multiplier=0.4
    ),
    "convnext": of_timm("convnext_atto", ls_init_value=1.0, depths=(1, 1, 1, 1)),
    "convnextv2": of_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "resnet_d": of_timm("resnet14t", zero_init_last=False, channels=(8, 16, 16, 32)),
    "seresnext": of_timm("seresnext26d_32x4d", zero_init_last=False, channels=(16, 16, 32, 32)),
    "regnet": of_timm("regnety_002", zero_init_last=False),
    "ghostnet": of_timm("ghostnet_050"),
    "mixnet": of_timm("mixnet_s"),
    "rexnet": of_timm("rexnet_100", width_mult=0.3, depth_mult=0.3),
    "mobilevit": of_timm("mobilevit_xxs"),
    "torchvision_mobilenet_v2": of_torchvision("mobilenet_v2", width_mult=0.25),
    "torchvision_mobilenet_v3": of_torchvision("mobilenet_v3_small", width_mult=0.5),
    "torchvision_mnasnet": of_torchvision("mnasnet0_5"),
    "torchvision_shufflenet": of_torchvision("shufflenet_v2_x0_5"),
    "torchvision_resnet": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, [2, 1, 1, 1], num_classes=5, width_per_group=8
    ),
    "torchvision_densenet": lambda: torchvision.models.DenseNet(8, (2, 2, 2), 16, num_classes=5),
    "transformers_resnet": of_transformers("ResNet", hidden_sizes=[16, 32], depths=[2, 1]),
    "transformers_mobilenet_v2": of_transformers("MobileNetV2", depth_multiplier=0.25),
    "transformers_conformer": of_transformers("Wav2Vec2Conformer", **SPEECH),
}


# In a training step: the convolutions that work between norms, and the activations and sums that
# are left to stock.
FUSED = {
    "mobilenetv2": (17, 0, 10),
    "mobilenetv3": (11, 1, 0),
    "mobilenetv4": (13, 0, 0),
    "efficientnet": (2, 0, 0),
    "tf_efficientnetv2": (7, 0, 1),
    "convnext": (0, 0, 0),
    "convnextv2": (0, 0, 0),
    "resnet_d": (0, 0, 0),
    "seresnext": (4, 0, 0),
    "regnet": (0, 0, 0),
    "ghostnet": (20, 1, 16),
    "mixnet": (2, 0, 0),
    "rexnet": (7, 5, 2),
    "mobilevit": (7, 9, 18),
    "torchvision_mobilenet_v2": (16, 0, 0),
    "torchvision_mobilenet_v3": (11, 1, 0),
    "torchvision_mnasnet": (17, 0, 0),
    "torchvision_shufflenet": (17, 0, 0),
    "torchvision_resnet": (0, 0, 0),
    "torchvision_densenet": (0, 1, 0),
    "transformers_resnet": (0, 0, 0),
    "transformers_mobilenet_v2": (8, 0, 0),
    "transformers_conformer": (0, 11, 12),
}


def input_for(name):
    is_speech = "conformer" in name
    return noise(3, 3000, seed=0) if is_speech else channels_last(noise(3, 3, 64, 64, seed=0))


def output_of(model, x):
    output = model(x)
    return output if isinstance(output, torch.Tensor) else output.last_hidden_state


def everything_of(model, x):
    """From a training step, and from evaluation with and without gradients."""
    found = []
    for training in (True, False):
        torch.manual_seed(1)
        output = output_of(model.train(training), x)
        weights = noise(*output.shape, seed=2).to(output)
        found += [
            output,
            torch.autograd.grad(output, [*model.parameters()], weights, allow_unused=True),
        ]
    with torch.no_grad():
        return [*found, output_of(model, x), model.state_dict()]


@pytest.mark.parametrize("name", MODELS)
def test_matches_stock(name, device):
    stock = MODELS[name]().to(device, torch.float64)
    x = input_for(name)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    with kernel_ops() as called:
        found = everything_of(ours, x.to(device))
    torch.testing.assert_close(found, everything_of(stock, x.to(device)), rtol=1e-5, atol=1e-5)
    assert called
    with stock_ops() as left:
        output_of(ours.train(), x.to(device))
    assert not left["batch_norm"]
    activations = sum(left[name] for name in ("relu", "hardtanh", "silu", "hardswish", "gelu"))
    chains = called["_depthwise_normed_forward"] // 2 if device == "cpu" else FUSED[name][0]
    # On a GPU, float64 is not channels-last, so ConvNeXt's activations and sums stay stock's.
    expected = (0, 4, 4) if device != "cpu" and "convnext" in name else FUSED[name]
    assert (chains, activations, left["add"]) == expected

    torch_ext.revert(ours)
    assert [type(module) for module in ours.modules()] == [
        type(module) for module in stock.modules()
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in MODELS if "conformer" not in name])
def test_errs_no_more_than_stock_in_lower_precision(name, dtype):
    """float64 runs none of a GPU's tuned kernels."""
    stock = MODELS[name]().to("cuda", memory_format=torch.channels_last)
    for module in stock.modules():  # random masks depend on the dtype
        for setting in ("p", "drop_prob", "drop_rate"):
            if hasattr(module, setting):
                setattr(module, setting, 0.0)

    def wrong_with(seed):
        x = channels_last(noise(16, 3, 96, 96, seed=seed).cuda())
        exact = everything_of(copy.deepcopy(stock).double(), x)
        models = torch_ext.accelerate(copy.deepcopy(stock)), copy.deepcopy(stock)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            found = [everything_of(model, x.float()) for model in models]
        parts = enumerate(zip(*found, exact, strict=True))
        return {(part, one) for part, results in parts for one in too_far(*map(by_name, results))}

    # A rounding across a kink is one input's luck. A wrong kernel spoils the same tensor again.
    wrong = wrong_with(seed=0)
    for seed in (1, 2):
        wrong = wrong and wrong & wrong_with(seed)
    assert not wrong


def by_name(values):
    values = [values] if isinstance(values, torch.Tensor) else values
    named = values if isinstance(values, dict) else dict(enumerate(values))
    return {name: value for name, value in named.items() if value is not None}


def assert_errs_as_stock(ours, stock, exact):
    assert not too_far(ours, stock, exact)


def too_far(ours, stock, exact):
    """Each tensor on its own. Stock's error on one of them can be small by luck, or in fp32 lack
    the few activations that a rounding carries over a kink, so its usual error counts too."""

    def errors(found):
        return {name: (found[name].double() - exact[name]).norm().item() for name in exact}

    sizes, theirs = {name: exact[name].double().norm().item() for name in exact}, errors(stock)
    usual = statistics.median(theirs[name] / sizes[name] for name in exact if sizes[name])
    bounds = {name: max(4 * theirs[name], max(4 * usual, 0.015) * sizes[name]) for name in exact}
    return [name for name, error in errors(ours).items() if not error <= bounds[name]]


def test_pretrained_model_predicts_the_same(device):
    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k from the Hugging Face Hub: {error}")
    photos = torch.tensor(numpy.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    x = torch.cat(torchvision.transforms.functional.five_crop(photos, 160)).to(device) / 64 - 2
    with torch.no_grad():
        found, expected = torch_ext.accelerate(copy.deepcopy(stock))(x), stock(x)
    assert torch.equal(found.topk(5).indices, expected.topk(5).indices)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
