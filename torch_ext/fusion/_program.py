"""Fuses the layers in a graph that was read from a module's `forward`."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from torch_ext import nn
from torch_ext._library import covers
from torch_ext._ops.activation import activation_code, stock_activation
from torch_ext._ops.arguments import integers
from torch_ext._ops.chain import Norm, normed_depthwise
from torch_ext.fusion import _patterns as patterns
from torch_ext.fusion._patterns import NO_ACTIVATION, Activation, Chain, NormRun
from torch_ext.fusion._programs import Function
from torch_ext.fusion._source import effects
from torch_ext.fusion._source.reader import Reader
from torch_ext.fusion._source.syntax import UnreadableError
from torch_ext.nn.batch_norm import normalize, read_layer

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm

# Layers that write nothing but their result.
_PURE = {
    getattr(package, name)
    for package in (torch.nn, nn)
    for name in dir(package)
    if name.startswith(("Conv", "DepthwiseConv", "AvgPool", "MaxPool", "AdaptiveAvgPool"))
}
_INLINED = {"Identity", "ReLU", "ReLU6", "LeakyReLU", "SiLU", "Hardswish", "GELU", "Hardtanh"}
_FUNCTIONS: "weakref.WeakKeyDictionary[Module, Function]" = weakref.WeakKeyDictionary()
STANDS_FOR: dict[object, type] = {}  # a mixin's `forward`, and the class whose own it stands for
APPLY_CHILDREN: set[object] = set()
ABSORBED: "weakref.WeakSet[Module]" = weakref.WeakSet()


def fused_forward(module: Module, forward: Any) -> Callable[..., Any]:
    if not hasattr(forward, "__code__"):
        return forward  # type: ignore[no-any-return]
    found = _FUNCTIONS.get(module)
    if found is None or found.function is not forward or found.code is not forward.__code__:
        found = _FUNCTIONS[module] = Function(forward, _Fuser)
    return found


class _Fuser:
    def forward_of(self, reader: Reader, kind: type) -> object:
        forward = reader.guards.of_class(kind, "forward")
        stock_class = STANDS_FOR.get(forward)
        return forward if stock_class is None else reader.guards.of_class(stock_class, "forward")

    def folds_arguments(self, function: object) -> bool:
        return patterns.is_activation_function(function)

    def call_apart(self, function: Any) -> Callable[..., object]:
        return Function(function, _Fuser)

    def read_layer(self, reader: Reader, layer: Node, input: object) -> object:
        module, guards = layer.meta["value"], reader.guards
        forwards = [guards.of_class(base, "forward") for base in type(module).__mro__[:-1]]
        if forwards[0] in APPLY_CHILDREN:
            if not type(module).stands_in():
                raise UnreadableError("its class has changed")
            result: object = reader.emit_layer(_norm, input, layer, NO_ACTIVATION)
            for name in ("drop", "act"):
                result = reader.call(guards.attribute(layer, name), [result], {})
            return result
        if not all(map(effects.is_known_function, forwards)) or type(module).__name__ in _INLINED:
            return None
        if type(module) in NORMS:
            guards.require(
                "{}._activation_and_slope() == {}", layer, module._activation_and_slope()
            )
            return reader.emit_layer(_norm, input, layer, module._activation_and_slope())
        if guards.children(layer) or type(module).__module__.partition(".")[0] not in (
            "torch",
            "torch_ext",
        ):
            return None
        guards.require(
            "'_conv_forward' not in {}.__dict__"
            if "_conv_forward" not in vars(module)
            else "False",
            layer,
        )
        return reader.emit_layer("forward", layer, input)

    def fuse(self, reader: Reader) -> None:
        self._guards = reader.guards
        found = [one for one in patterns.find(reader.graph, self) if len(one.nodes) > 1]
        for node in (node for one in found for node in one.nodes):
            if patterns.activation_of(node) and node.meta["scope"]:
                ABSORBED.add(node.meta["scope"][-1].meta["value"])
        patterns.rewrite(reader.graph, found, _call_for)

    def read_norm(self, node: Node) -> NormRun | None:
        if node.target is not _norm:
            return None
        input, layer, activation = node.args
        return NormRun(node, [node], input, layer, activation)  # type: ignore[arg-type]

    def input_of_depthwise(self, node: Node) -> Any:
        layer = _layer_of(node)
        if type(layer) is not nn.DepthwiseConv2d:
            return None
        self._guards.require("{}._is_plain() is {}", node.args[0], layer._is_plain())
        return node.args[1] if layer._is_plain() else None

    def can_add(self, run: NormRun, residual: Node) -> bool:
        return True  # as far as is known before the call

    def can_pass(self, node: Node, run: NormRun | None) -> bool:
        if node.target is _norm:
            return run is None or node.args[1].meta["value"] is not run.layer.meta["value"]  # type: ignore[union-attr]
        return type(_layer_of(node)) in _PURE


def _layer_of(node: Node) -> Any:
    is_layer = (node.op, node.target) == ("call_method", "forward")
    return node.args[0].meta["value"] if is_layer else None  # type: ignore[union-attr]


def _call_for(found: NormRun | Chain) -> tuple[Any, ...]:
    if isinstance(found, Chain):
        layer, input = found.convolution.args
        norms = [
            (None, None) if run is None else (run.layer, run.activation)
            for run in (found.first, found.second)
        ]
        return _chain, found.first.input if found.first else input, *norms[0], layer, *norms[1]
    if found.sum is None:
        return _norm, found.input, found.layer, found.activation
    is_in_place, comes_first = (
        found.sum.target in (operator.iadd, "add_"),
        found.sum.args[0] is found.norm,
    )
    return (
        _norm_sum,
        found.input,
        found.layer,
        found.residual,
        is_in_place,
        comes_first,
        found.activation,
    )


def _norm(input: Tensor, layer: Any, activation: Activation) -> Tensor:
    return normalize(layer, input, None, *activation)


def _norm_sum(
    input: Tensor,
    layer: Any,
    residual: Any,
    is_in_place: bool,
    comes_first: bool,
    activation: Activation,
) -> Tensor:
    if (
        type(input) is type(residual) is Tensor
        and (residual.shape, residual.stride()) == (input.shape, input.stride())
        and (residual.dtype, residual.device) == (input.dtype, input.device)
    ):
        return normalize(layer, input, residual, *activation)
    output = _norm(input, layer, NO_ACTIVATION)
    add = operator.iadd if is_in_place else operator.add
    output = add(output, residual) if comes_first else add(residual, output)
    return stock_activation(output, activation_code("batch_norm", activation[0]), activation[1])


def _chain(
    input: Tensor, first: Any, activation: Any, layer: Any, second: Any, second_activation: Any
) -> Tensor:
    norms = [norm for norm in (first, second) if norm is not None]
    if (
        type(input) is Tensor
        and input.dim() == 4
        and input.size(1) == layer.groups
        and covers(input)
        and all(isinstance(norm, (torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm)) for norm in norms)
    ):
        names = "stride", "padding", "dilation"
        sizes: Any = [integers("depthwise_conv2d", name, getattr(layer, name), 2) for name in names]
        return normed_depthwise(  # type: ignore[call-arg]
            input,
            first and Norm(*read_layer(first, *activation)),
            layer.weight,
            layer.bias,
            *sizes,
            second and Norm(*read_layer(second, *second_activation)),
        )
    output: Tensor = layer(input if first is None else _norm(input, first, activation))
    return output if second is None else _norm(output, second, second_activation)
