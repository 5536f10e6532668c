"""Converts a model's stock layers to ours."""

from typing import Any, TypeVar

import torch
from torch.nn import Module

from torch_ext import nn
from torch_ext.fusion import layers
from torch_ext.fusion._source import syntax

Model = TypeVar("Model", bound=Module)

REPLACEMENTS: dict[type, type] = {
    torch.nn.AdaptiveAvgPool1d: nn.AdaptiveAvgPool1d,
    torch.nn.AdaptiveAvgPool2d: nn.AdaptiveAvgPool2d,
    torch.nn.AvgPool1d: nn.AvgPool1d,
    torch.nn.AvgPool2d: nn.AvgPool2d,
    torch.nn.BatchNorm1d: nn.BatchNorm1d,
    torch.nn.BatchNorm2d: nn.BatchNorm2d,
    torch.nn.BatchNorm3d: nn.BatchNorm3d,
    torch.nn.SyncBatchNorm: nn.SyncBatchNorm,
    torch.nn.Conv1d: nn.DepthwiseConv1d,
    torch.nn.Conv2d: nn.DepthwiseConv2d,
}
_SANA_BLOCK = "diffusers.models.transformers.sana_transformer.GLUMBConv"
_TIMM_NORMS = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")


def accelerate(model: Model) -> Model:
    """Gives the model's depthwise convolutions, norms and average pools our kernels; returns it.

    Norms are fused with the residuals, activations and depthwise convolutions beside them,
    wherever a module's `forward` shows that to be safe.

    Each layer stays the same object with a new class, so parameters, hooks, state-dict keys and
    sharing are kept. Other subclasses, and layers with a replaced `forward`, are left alone.
    """
    convert(expect_model("accelerate", model), [])
    return model


def expect_model(function: str, model: Model) -> Model:
    if not isinstance(model, Module):
        got = type(model).__name__
        raise TypeError(f"torch_ext.{function}: expected model to be a torch.nn.Module, got {got}")
    return model


def convert(module: Module, converted: list[Module]) -> None:
    """Children go first, since a block is fused only with layers that are ours."""
    for child in module.children():
        convert(child, converted)
    if (kind := _class_for(module)) is not None:
        module.__class__ = kind
        converted.append(module)
        if kind in REPLACEMENTS.values():
            module._is_converted = True  # type: ignore[assignment]
        if isinstance(module, layers.FusingNormAct):
            module.add_module("_fused", layers.NormActSurvivor().train(module.training))


def why_left(layer: Module) -> str | None:
    """Why a layer does not become one of REPLACEMENTS; None if it does."""
    kind = type(layer)
    stock = next((base for base in REPLACEMENTS if isinstance(layer, base)), None)
    if stock is None:
        return "we have no kernel for it"
    if isinstance(layer, torch.nn.modules.conv._ConvNd):
        if not layer.groups == layer.in_channels > 1:
            return "it is not depthwise"
        if kind is stock and layer.weight.is_complex():
            return "it is complex"
        if _defines(layer, "_conv_forward"):
            return "its _conv_forward was replaced"
    if torch.nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    if kind is not stock:
        return f"it is an unknown subclass of {stock.__name__}"
    return "its forward was replaced" if _defines(layer, "forward") else None


def _class_for(module: Module) -> type | None:
    kind: Any = type(module)
    name = f"{kind.__module__}.{kind.__name__}"
    if why_left(module) is None:
        return REPLACEMENTS[kind]
    if _defines(module, "forward") or isinstance(module, (layers.Mixin, torch.jit.ScriptModule)):
        return None
    if name in _TIMM_NORMS and _defines(module, "act"):
        return layers.mixed(layers.FusingNormAct, kind)
    if name == _SANA_BLOCK and layers.FusingGate.knows(kind):
        return layers.mixed(layers.FusingGate, kind)
    if (
        module._modules
        and not _minds_its_class(module)
        and any(isinstance(one, torch.nn.modules.batchnorm._BatchNorm) for one in module.modules())
        and _has_source(kind)
    ):
        is_sequence = kind.forward is torch.nn.Sequential.forward
        return layers.mixed(layers.FusingSequential if is_sequence else layers.FusingBlock, kind)
    return None


def _has_source(kind: Any) -> bool:
    try:
        syntax.body_of(kind.forward)
    except syntax.UnreadableError:
        return False
    return kind.forward is not Module.forward


def _minds_its_class(module: Module) -> bool:
    """Whether it pickles in a way of its own, as FX's modules do, or will change its class back."""
    kind = type(module)
    pickles_plainly = (
        kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    )
    return not pickles_plainly or torch.nn.utils.parametrize.is_parametrized(module)


def _defines(module: Module, *names: str) -> bool:
    """Whether the instance itself, rather than its class, has one of the attributes."""
    tables = vars(module), module._modules, module._parameters, module._buffers
    return any(name in table for name in names for table in tables)
