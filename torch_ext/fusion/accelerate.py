"""Converts a model's stock layers to ours."""

import itertools
from typing import Any, TypeVar

import torch

from torch_ext import nn
from torch_ext.fusion import layers

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[type, type] = {
    torch.nn.AdaptiveAvgPool1d: nn.AdaptiveAvgPool1d,
    torch.nn.AdaptiveAvgPool2d: nn.AdaptiveAvgPool2d,
    torch.nn.AvgPool1d: nn.AvgPool1d,
    torch.nn.AvgPool2d: nn.AvgPool2d,
    torch.nn.BatchNorm1d: nn.BatchNorm1d,
    torch.nn.BatchNorm2d: nn.BatchNorm2d,
    torch.nn.BatchNorm3d: nn.BatchNorm3d,
    torch.nn.SyncBatchNorm: nn.SyncBatchNorm,
}
_DEPTHWISE: dict[type, type] = {
    torch.nn.Conv1d: nn.DepthwiseConv1d,
    torch.nn.Conv2d: nn.DepthwiseConv2d,
}
_SANA_BLOCK = "diffusers.models.transformers.sana_transformer.GLUMBConv"
_TIMM_NORMS = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")


def accelerate(model: Model) -> Model:
    """Gives the model's depthwise convolutions, norms and average pools our kernels; returns it.

    A norm is fused with an activation that follows it in a `Sequential`, or that timm's
    `BatchNormAct2d` holds, and diffusers' `GLUMBConv` gets the gated convolution.

    Each layer stays the same object with a new class, so parameters, hooks,
    state-dict keys and sharing are kept. Other subclasses, and layers with a replaced `forward`,
    are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        got = type(model).__name__
        raise TypeError(f"torch_ext.accelerate: expected model to be a torch.nn.Module, got {got}")
    _convert(model)
    return model


def _convert(module: torch.nn.Module) -> None:
    for child in module.children():
        _convert(child)
    kind: Any = type(module)
    name = f"{kind.__module__}.{kind.__name__}"
    if _defines(module, "forward"):
        return
    if _is_depthwise(module):
        module.__class__ = _DEPTHWISE[kind]
    elif kind in _REPLACEMENTS:
        module.__class__ = _REPLACEMENTS[kind]
    elif name in _TIMM_NORMS and _defines(module, "act"):
        module.__class__ = layers.mixed(layers.FusingNormAct, kind)
        module.add_module("_fused", layers.NormActSurvivor().train(module.training))
    elif name == _SANA_BLOCK and layers.FusingGate.knows(kind):
        module.__class__ = layers.mixed(layers.FusingGate, kind)
    elif kind.forward is torch.nn.Sequential.forward and _has_norm_then_activation(module):
        module.__class__ = layers.mixed(layers.FusingSequential, kind)


def _defines(module: torch.nn.Module, *names: str) -> bool:
    """Whether the instance itself, rather than its class, has one of the attributes."""
    tables = vars(module), module._modules, module._parameters, module._buffers
    return any(name in table for name in names for table in tables)


def _is_depthwise(module: Any) -> bool:
    return (
        type(module) in _DEPTHWISE
        and module.groups == module.in_channels > 1
        and not module.weight.is_complex()
        and not _defines(module, "_conv_forward", "activation", "negative_slope")
    )


def _has_norm_then_activation(sequence: torch.nn.Module) -> bool:
    return any(
        type(first) in layers.NORMS and second is not None and layers.fusable_activation(second)
        for first, second in itertools.pairwise(sequence._modules.values())
    )
