"""A module's `forward`, rewritten with its layers fused, and the cache of such programs."""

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
from torch_ext.fusion import patterns
from torch_ext.fusion.guards import Place
from torch_ext.fusion.patterns import NO_ACTIVATION, Activation, Chain, NormRun
from torch_ext.fusion.reader import Reader, UnreadableError, call
from torch_ext.nn.batch_norm import normalize, read_layer
from torch_ext.ops.activation import activation_code, stock_activation
from torch_ext.ops.chain import Norm, normed_depthwise

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm

# Layers that write nothing but their result.
_PURE = {
    getattr(package, name)
    for package in (torch.nn, nn)
    for name in dir(package)
    if name.startswith(("Conv", "DepthwiseConv", "AvgPool", "MaxPool", "AdaptiveAvgPool"))
}
_MOST_KEPT, _MOST_READ = 4, 32


class Program:
    """`run` is None if there is nothing to gain."""

    def __init__(self, module: Module, stock_class: type, sees_hooks: bool = True) -> None:
        reader = Reader(_read_our_layer, sees_hooks)
        self.guards, self._constants = reader.guards, reader.constants
        self.run: Callable[..., Any] | None = None
        self.absorbed: set[int] = set()  # the indices of modules whose work a norm does
        self.spans_children = False
        try:
            reader.read(module, stock_class)
        except UnreadableError:
            self.guards.seal(module)
            return
        graph, dialect = reader.graph, _Dialect(reader)
        found = [one for one in patterns.find(graph, dialect) if len(one.nodes) > 1]
        for nodes in (one.nodes for one in found):
            outermost = {
                id(node.meta["scope"][0]) if node.meta["scope"] else id(node) for node in nodes
            }
            self.spans_children |= len(outermost) > 1
            scopes = (node.meta["scope"] for node in nodes if patterns.activation_of(node))
            self.absorbed.update(scope[-1].index for scope in scopes if scope)
        if self.spans_children and sees_hooks:
            patterns.rewrite(graph, found, _call_for)
            for node in filter(dialect.is_pure, graph.nodes):  # no hook needs their `__call__`
                node.op, node.target = "call_method", "forward"
            code = graph.python_code("self")
            exec(compile(code.src, f"<fused {type(module).__name__}>", "exec"), code.globals)
            self.run = code.globals["forward"]


class _Cache:
    def __init__(self) -> None:
        self.programs: list[Program] = []
        self.reads = 0


_CACHES: "weakref.WeakKeyDictionary[Module, _Cache]" = weakref.WeakKeyDictionary()


def find_program(module: Module, stock_class: type) -> tuple[Program, list[Module]] | None:
    """A program that is right for the module as it is now, and the modules that it takes."""
    cache = _CACHES.get(module) or _CACHES.setdefault(module, _Cache())
    for program in cache.programs:
        if (modules := program.guards.modules_of(module)) is not None:
            return program, modules
    # A setting that changes at every step would cost more in reading than fusion gains.
    if cache.reads == _MOST_READ:
        return None
    program = Program(module, stock_class)
    cache.programs, cache.reads = [program, *cache.programs][:_MOST_KEPT], cache.reads + 1
    modules = program.guards.modules_of(module)
    return None if modules is None else (program, modules)


def bind_program(module: Module, stock_class: type) -> Callable[[Tensor], Any] | None:
    program, modules = find_program(module, stock_class) or (None, None)
    if program is None or (run := program.run) is None:
        return None
    return lambda input: run(None, input, modules, program._constants)


def _read_our_layer(reader: Reader, place: Place, input: Any) -> Any:
    """Norms become nodes of `_norm`. Those of timm then call their children."""
    forward = reader.guards.name(type(place.module), "forward")
    if getattr(forward, "applies_children", False):
        result = reader.emit(_norm, input, place, NO_ACTIVATION)
        result.meta["place"] = place
        for name in ("drop", "act"):
            result = reader.call_module(reader.guards.child(place, name), result)
        return result
    if type(place.module) not in NORMS:
        return None
    activation = reader.guards.fact(
        place, "activation", operator.methodcaller("_activation_and_slope")
    )
    result = reader.emit(_norm, input, place, activation)
    result.meta["place"] = place
    return result


class _Dialect:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def read_norm(self, node: Node) -> NormRun | None:
        if node.target is not _norm:
            return None
        input, layer, activation = node.args
        return NormRun(node, [node], input, layer, activation)  # type: ignore[arg-type]

    def input_of_depthwise(self, node: Node) -> Any:
        place = node.meta.get("place")
        if not self.is_pure(node) or type(place.module) is not nn.DepthwiseConv2d:  # type: ignore[union-attr]
            return None
        names = "padding_mode", "activation", "padding"
        mode, activation, padding = (self._reader.guards.fact(place, name) for name in names)  # type: ignore[arg-type]
        is_plain = (mode, activation, type(padding)) == ("zeros", None, tuple)
        return node.args[1] if is_plain and len(node.args) == 2 and not node.kwargs else None

    def can_add(self, run: NormRun, residual: Node) -> bool:
        return True  # as far as is known before the call

    def can_pass(self, node: Node, run: NormRun | None) -> bool:
        if node.target is _norm:
            return run is None or node.meta["place"].module is not run.norm.meta["place"].module
        return "is_lookup" in node.meta or self.is_pure(node)

    def is_pure(self, node: Node) -> bool:
        if node.target is not call or "place" not in node.meta:
            return False
        module = node.meta["place"].module
        return type(module) in _PURE and self._reader.is_quiet(module)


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
        and input.size(1) == layer.in_channels
        and covers(input)
        and all(isinstance(norm, (torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm)) for norm in norms)
    ):
        return normed_depthwise(
            input,
            first and Norm(*read_layer(first, *activation)),
            layer.weight,
            layer.bias,
            layer.stride,
            layer.padding,
            layer.dilation,
            second and Norm(*read_layer(second, *second_activation)),
        )
    output: Tensor = layer(input if first is None else _norm(input, first, activation))
    return output if second is None else _norm(output, second, second_activation)
