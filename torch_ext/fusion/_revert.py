"""Turns our layers back into stock ones."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext import nn
from torch_ext.fusion import layers
from torch_ext.fusion._accelerate import REPLACEMENTS, Model, expect_model

_STOCK = {ours: stock for stock, ours in REPLACEMENTS.items()}
_ACTIVATIONS = {name: kind for kind, name in layers.ACTIVATIONS.items()}
_PADS = {
    "zeros": "Zero",
    "reflect": "Reflection",
    "replicate": "Replication",
    "circular": "Circular",
}


def revert(model: Model) -> Model:
    """Undoes `accelerate` in place, and returns the model, which then needs nothing of ours.

    A layer that was built from `torch_ext.nn` with an activation, causal padding or a gate becomes
    a `Sequential` of stock layers, which lengthens its state-dict keys.
    """
    for module in list(expect_model("revert", model).modules()):
        revert_layer(module)
    return model


def revert_layer(module: Any) -> None:
    kind = type(module)
    if kind.__module__ == layers.__name__ and issubclass(kind, layers.Mixin):
        mixin, module.__class__ = kind.__bases__
        module._modules.pop("_fused", None)
        # What `convert_sync_batchnorm` made of a timm norm calls its children only through us.
        if mixin is layers.FusingNormAct and type(module) is torch.nn.SyncBatchNorm:
            _surround(module, [], [_take_child(module, name) for name in ("drop", "act")])
    elif kind is nn.DepthwiseConv2dGLU:
        names = "input_activation", "gate", "interleaved", "negative_slope"
        activation, gate, interleaved, slope = (vars(module).pop(name) for name in names)
        module.__class__ = torch.nn.Conv2d
        _surround(module, _activation(activation, slope), [_gate(gate, slope, interleaved)])
    elif kind in _STOCK:
        before: list[Module] = []
        fused = module._modules.pop("_fused", None)
        activation, slope = (fused.name, fused.negative_slope) if fused else (None, 0.0)
        if not vars(module).pop("_is_converted", False) and hasattr(module, "_conv_forward"):
            activation, slope = (
                vars(module).pop(name) for name in ("activation", "negative_slope")
            )
        module.__class__ = _STOCK[kind]
        if getattr(module, "padding", None) == "causal":
            sides, mode = tuple(module._reversed_padding_repeated_twice), module.padding_mode
            before = [getattr(torch.nn, f"{_PADS[mode]}Pad1d")(sides)]
            module.padding, module.padding_mode = (0,), "zeros"
        _surround(module, before, _activation(activation, slope))


def _take_child(module: Module, name: str) -> Any:
    return module._modules.pop(name)


def _activation(name: str | None, slope: float) -> list[Module]:
    if name is None:
        return []
    return [torch.nn.LeakyReLU(slope) if name == "leaky_relu" else _ACTIVATIONS[name]()]


def _gate(name: str | None, slope: float, interleaved: bool) -> Module:
    class Gate(Module):
        def __init__(self) -> None:
            super().__init__()
            self.activation = torch.nn.Sequential(*_activation(name, slope))

        def forward(self, x: Tensor) -> Any:
            pair = x.unflatten(-3, (-1, 2)).unbind(-3) if interleaved else x.chunk(2, -3)
            return pair[0] * self.activation(pair[1])

    return torch.fx.symbolic_trace(
        Gate()
    )  # which pickles as its code, and so needs no class of ours


def _surround(layer: Module, before: list[Module], after: list[Module]) -> None:
    """Makes the layer a `Sequential` around its former self. Its hooks stay on the outside."""
    if not (before or after):
        return
    inner, outer = copy.copy(layer), vars(torch.nn.Sequential())
    hooks = {name: vars(layer)[name] for name in outer if "ward_" in name}
    vars(inner).update({name: outer[name] for name in hooks})
    vars(layer).clear()
    vars(layer).update(outer | hooks)
    layer.__class__ = torch.nn.Sequential
    for index, child in enumerate([*before, inner, *after]):
        layer.add_module(str(index), child)
    layer.train(inner.training)
