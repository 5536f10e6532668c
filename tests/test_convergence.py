"""Accelerated models learn scikit-learn's digits along stock's loss curve."""

import copy
import functools

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import nn

import torch_ext
from tests.checks import kernel_ops
from tests.layouts import channels_last


def assert_follows_stock(stock, device, dtype, lr, first_steps_within):
    """Returns the calls of our kernels in one step."""
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images[:, None] / 8 - 1), scale_factor=2).to(device)
    images = images.expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target, device=device)

    def step(model, optimizer, batch):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(channels_last(images[batch].float())), labels[batch])
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.item()

    stock.to(device, memory_format=torch.channels_last)
    ours, batches = torch_ext.accelerate(copy.deepcopy(stock)), torch.arange(1792).view(-1, 32)
    curves = []
    for model, package in (stock, torch.optim), (ours, torch_ext.optim):
        train = functools.partial(step, model, package.AdamW(model.parameters(), lr=lr))
        curves.append(torch.tensor([train(batch) for batch in batches.repeat(2, 1)]))
    torch.testing.assert_close(curves[1][:8], curves[0][:8], rtol=first_steps_within, atol=0)
    expected, found = (curve.view(-1, 16).mean(1) for curve in curves)
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0.05)
    assert found[-1] < found[0] / 5
    with kernel_ops() as called:
        train(batches[0])
    return called


def test_depthwise_blocks(device):
    stock = nn.Sequential(
        timm.layers.ConvNormAct(3, 8, 3),
        DepthwiseSeparableConv(8, 8),
        InvertedResidual(8, 16, stride=2, exp_ratio=3, act_layer=nn.SiLU),
        InvertedResidual(16, 16, 5, exp_ratio=3, act_layer=nn.ReLU6),
        timm.layers.ClassifierHead(16, 10),
    )
    called = assert_follows_stock(stock, device, torch.float32, lr=0.01, first_steps_within=2e-3)
    assert called["_depthwise_normed_backward"]


def test_whole_blocks_under_autocast(gpu):
    stock = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        InvertedResidual(16, 16, exp_ratio=3, act_layer=nn.SiLU, se_layer=SqueezeExcite),
        InvertedResidual(16, 24, stride=2, exp_ratio=3, act_layer=nn.ReLU6),
        timm.layers.ClassifierHead(24, 10),
    )
    called = assert_follows_stock(stock, gpu, torch.bfloat16, lr=0.004, first_steps_within=0.02)
    assert {"_max_pool_backward", "_squeeze_excite_gates", "_stem_input"} <= {*called}
    assert {"_pointwise_backward", "_pointwise_tiled_backward"} <= {*called}
