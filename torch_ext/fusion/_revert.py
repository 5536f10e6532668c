"""Turns our layers back into stock ones."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext import nn
from torch_ext.fusion import _adapters, layers
from torch_ext.fusion._accelerate import Model, expect_model
from torch_ext.fusion._attachment import detach
from torch_ext.fusion._calls import ACTIVATION_LAYERS
from torch_ext.nn._converted import STOCK_CLASSES
from torch_ext.nn.batch_norm import SyncSurvivor
from torch_ext.nn.group_norm import ActivatedNorm

_STOCK: dict[type, type] = dict(STOCK_CLASSES)
_STOCK |= {nn.DepthwiseConv2dGLU: torch.nn.Conv2d, layers.SyncNormAct: torch.nn.SyncBatchNorm}
_ACTIVATIONS = {name: kind for kind, name in ACTIVATION_LAYERS.items()}
_PADS = {
    "zeros": "Zero",
    "reflect": "Reflection",
    "replicate": "Replication",
    "circular": "Circular",
}


def revert(model: Model) -> Model:
    """Undoes `accelerate` in place, and returns the model, which then needs nothing of ours.

    A layer that was built from `torch_ext.nn` and that `torch.nn` has no match for becomes
    a `Sequential` of stock layers, which lengthens its state-dict keys.
    """
    for module in list(expect_model("revert", model).modules()):
        _revert_module(module)
    return model


def _revert_module(module: Any) -> None:
    detach(module)
    own, kind = vars(module), type(module)
    own.pop(_adapters.REPLAYED, None)
    stock = _without_ours(kind, own.get("_is_converted", False))
    fused = module._modules.get("_fused")
    if isinstance(fused, layers.NormActSurvivor) or (stock and isinstance(fused, SyncSurvivor)):
        del module._modules["_fused"]
    if stock is None:
        return
    module.__class__ = stock
    if own.pop("_is_converted", False):
        own.pop("__module__", None)
    elif issubclass(kind, layers.SyncNormAct):
        _surround(module, [], [module._modules.pop(name) for name in ("drop", "act")])
    elif issubclass(kind, nn.SqueezeExcite):
        layers_in_order = [module.fc1, *_activation(own.pop("activation"), 0.01), module.fc2]
        module._modules.clear()
        module.__class__ = torch.nn.Sequential
        module.append(_excitation(layers_in_order, own.pop("gate")).train(module.training))
    elif issubclass(kind, (nn.LayerNorm, nn.RMSNorm)) and (dim := own.pop("dim")) is not None:
        count = len(module.normalized_shape)
        places = tuple(range(dim, dim + count)), tuple(range(-count, 0))
        _surround(module, [_move(*places)], [_move(*places[::-1])])
    elif issubclass(kind, ActivatedNorm):
        _surround(module, [], _activation(own.pop("activation"), own.pop("negative_slope")))
    elif issubclass(kind, nn.GlobalResponseNorm):
        response = _response(
            module._parameters.pop("weight"), module._parameters.pop("bias"), own.pop("eps")
        )
        module.__class__ = torch.nn.Sequential
        module.append(response.train(module.training))
    elif issubclass(kind, nn.DepthwiseConv2dGLU):
        names = "input_activation", "gate", "interleaved", "negative_slope"
        activation, gate, interleaved, slope = (own.pop(name) for name in names)
        _surround(module, _activation(activation, slope), [_gate(gate, slope, interleaved)])
    elif issubclass(kind, (nn.DepthwiseConv1d, nn.DepthwiseConv2d, nn.DepthwiseConv3d)):
        before: list[Module] = []
        if module.padding == "causal":
            sides, mode = tuple(module._reversed_padding_repeated_twice), module.padding_mode
            before = [getattr(torch.nn, f"{_PADS[mode]}Pad1d")(sides)]
            module.padding, module.padding_mode = (0,), "zeros"
        _surround(module, before, _activation(own.pop("activation"), own.pop("negative_slope")))
    elif fused is not None:
        _surround(module, [], _activation(fused.name, fused.negative_slope))


def _without_ours(kind: type, is_converted: bool) -> type | None:
    """The class as it would be without us. Parametrization and FSDP derive theirs from ours."""
    if kind in _STOCK:
        return _STOCK[kind]
    is_derived = is_converted or kind.__module__.startswith("torch.")
    stocks = {base: _without_ours(base, is_converted) for base in kind.__bases__ if is_derived}
    for ours, stock in stocks.items():
        if stock is not None:
            bases = tuple(stock if base is ours else base for base in kind.__bases__)
            return type(
                kind.__name__.replace(ours.__name__, stock.__name__), bases, dict(vars(kind))
            )
    return None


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


def _excitation(layers_in_order: list[Module], gate: str) -> Module:
    class Excitation(Module):
        def __init__(self) -> None:
            super().__init__()
            last = torch.nn.Sigmoid() if gate == "sigmoid" else torch.nn.Hardsigmoid()
            self.gate = torch.nn.Sequential(*layers_in_order, last)

        def forward(self, x: Tensor) -> Any:
            return x * self.gate(x.mean((-2, -1), keepdim=True))

    return torch.fx.symbolic_trace(Excitation())


def _move(source: tuple[int, ...], destination: tuple[int, ...]) -> Module:
    class Move(Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.movedim(source, destination)

    return torch.fx.symbolic_trace(Move())


def _response(weight: Tensor, bias: Tensor, eps: float) -> Module:
    class Response(Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight, self.bias = weight, bias

        def forward(self, x: Tensor) -> Any:
            lengths = torch.linalg.vector_norm(x, 2, (2, 3), keepdim=True)
            shares = lengths / (lengths.mean(1, keepdim=True) + eps)
            output = x + self.weight.view(-1, 1, 1) * (x * shares) + self.bias.view(-1, 1, 1)
            return output.type_as(x)

    return torch.fx.symbolic_trace(Response())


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
