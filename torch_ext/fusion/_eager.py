"""`accelerate`'s front end: finds the steps in a graph that was read from a module's `forward`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_ext._ops import dispatch, stand_in
from torch_ext._ops.op import Step, records_by_function
from torch_ext.fusion import _adapters, _calls, _drop_path, _fused, _mixers, _patterns
from torch_ext.fusion._matcher import Matcher, Product, Site
from torch_ext.fusion._programs import Function
from torch_ext.fusion._source import effects
from torch_ext.fusion._source.builder import Builder
from torch_ext.fusion._source.frame import Rest
from torch_ext.fusion._source.guards import Guards, current, is_known
from torch_ext.fusion._source.syntax import UnreadableError
from torch_ext.nn._converted import Layer

# Stock layers that write nothing but a new tensor, and those that are read to see what they are.
_PURE = "Conv", "Linear", "MaxPool", "AvgPool", "AdaptiveAvgPool"
_READ: tuple[type, ...] = *_calls.ACTIVATION_LAYERS, torch.nn.Hardtanh, torch.nn.Identity
_READ += torch.nn.Sigmoid, torch.nn.Hardsigmoid, torch.nn.ZeroPad1d, torch.nn.ZeroPad2d
_READ += torch.nn.ConstantPad1d, torch.nn.ConstantPad2d


def fused_run(
    input: Tensor, parts: Sequence[tuple[Step, _fused.Changes]], sum: _fused.PlainSum | None
) -> Tensor:
    steps = [_fused.changed(step, changes) for step, changes in parts]
    return _fused.run_fused(_run, input, steps, sum)


def _run(input: Tensor, steps: Sequence[Step]) -> Tensor:
    tensors: list[Tensor | None] = [input]
    for step in steps:
        tensors += step.tensors()
    if not dispatch.is_traced(*tensors):  # as by a subclass among the weights
        return stand_in.run_for_stock(input, steps)
    for step in steps:
        input = step.as_op(input)
    return input


def conv2d(layer: torch.nn.Conv2d, input: Tensor) -> Tensor:
    """The layer's `forward`, which spends as long in Python as a small step does."""
    if layer.padding_mode != "zeros":
        return layer.forward(input)
    weight, bias = dispatch.weight_and_bias(layer)
    return F.conv2d(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def linear(layer: torch.nn.Linear, input: Tensor) -> Tensor:
    return F.linear(input, *dispatch.weight_and_bias(layer))


_PRODUCTS: dict[type, object] = {torch.nn.Conv2d: conv2d, torch.nn.Linear: linear}


class Fuser:
    """The reader's client for one graph."""

    def __init__(self) -> None:
        self._sites: dict[Node, Site] = {}

    def is_served(self, layer: torch.nn.Module) -> bool:
        """Whether `accelerate` gave our kernels to a layer that keeps its class."""
        return _adapters.ATTACHMENT in vars(layer)

    def read_layer(self, reader: Builder, layer: Node, input: object) -> object:
        module, guards = layer.meta["value"], reader.guards
        kind = type(module)
        forward = guards.of_class(kind, "forward")
        if _adapters.step_maker(kind) is not None:
            is_attached = _adapters.ATTACHMENT in vars(module)
            guards.require("({} in {}.__dict__) is {}", _adapters.ATTACHMENT, layer, is_attached)
            is_ours = isinstance(module, Layer) and effects.is_known_function(forward)
            if is_ours or self.is_served(module):
                return self._read_step(reader, layer, input)
        if _drop_path.may_be_drop_path(module):
            result = _read_drop_path(reader, layer, input)
            return self.skip(module, input) if result is input else result
        if kind is torch.nn.Dropout and effects.is_known_function(forward):
            guards.require("{}({}) is {}", _is_idle, layer, _is_idle(module))
            if _is_idle(module):
                return self.skip(module, input)
        helper = (
            guards.of_class(kind, "_conv_forward") if hasattr(kind, "_conv_forward") else forward
        )
        is_stock = kind.__module__.startswith("torch.nn.modules.") and kind not in _READ
        if not is_stock or not all(map(effects.is_known_function, (forward, helper))):
            return None
        if guards.children(layer) or "_conv_forward" in vars(module):
            return None
        guards.require("'_conv_forward' not in {}.__dict__", layer)
        is_dense = kind in _PRODUCTS and not stand_in.is_patched(kind)
        return reader.emit_layer(_PRODUCTS[kind] if is_dense else "forward", layer, input)

    def skip(self, layer: torch.nn.Module, input: object) -> object:
        """Stands for a layer that does nothing, as it is now."""
        return input

    def read_call(
        self,
        reader: Builder,
        callee: Node,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> object:
        function = callee.meta["value"]
        if function is _adapters.own_forward and reader.is_plain(arguments[1]):
            assert isinstance(arguments[0], Node)
            return self._read_step(reader, arguments[0], arguments[1])
        if function is torch.permute and len(arguments) == 2 and not keywords:
            return _read_permute(reader, callee, *arguments)
        if type(function) is functools.partial and not function.args:
            return _read_partial(reader, callee, arguments, keywords)
        if type(function) not in (FunctionType, BuiltinFunctionType) or not reader.is_plain(
            (*arguments, *keywords.values())
        ):
            return None
        if (record := records_by_function().get(function)) is not None:
            return self._read_function(reader, callee, record, arguments, keywords)
        is_matched = function is F.pad or _calls.is_activation_function(function)
        if not (is_matched and effects.is_known_function(function)):
            return None
        options = {name: reader.folded(value) for name, value in keywords.items()}
        varying = 2 if function is F.pad else 1  # sides may follow from sizes
        folded = *arguments[:varying], *map(reader.folded, arguments[varying:])
        return reader.emit(reader.guards.value_of(callee), *folded, **options)

    def must_call(self, module: torch.nn.Module) -> bool:
        return _mixers.is_mixer(module)

    def call_apart(self, function: FunctionType) -> Callable[..., object]:
        return Function(function, type(self))

    def fuse(self, reader: Builder, rest: Rest | None) -> None:
        # Sites of an attempt that was taken back are no longer in the graph.
        sites = [self._sites.pop(node) for node in reader.graph.nodes if node in self._sites]
        for site in self._sites.values():
            reader.guards.forget(site.source[0])
        product_of = functools.partial(_product_of, reader.guards)
        matcher = Matcher(reader.graph, sites, _is_pure, product_of, reader.folded)
        runs = _patterns.match(matcher)
        self.review(matcher, rest)

        def expect_hosts(site: Site) -> None:
            reader.guards.require("{}.hosts() == {}", site.source[0], site.sample.hosts())

        def source_of(site: Site) -> Node:
            for part in site.merged:
                expect_hosts(part)
            if site.source is None:
                return reader.guards.computed(type.__call__, reader.guards.held(site.record))
            step, layer = site.source
            if site.changes or site.sum or site.before or site in joined:
                expect_hosts(site)
            is_own = site.record is type(site.sample)
            return step if is_own else reader.guards.computed(site.record.from_layer, layer)

        joined = {site.before for site in matcher.sites}
        matcher.replace(runs, lambda run: (fused_run, *_fused.arguments_for(run, source_of)))

    def review(self, matcher: Matcher, rest: Rest | None) -> None:
        """Sees the runs before they are put in."""

    def _read_function(
        self,
        reader: Builder,
        callee: Node,
        record: type[Step],
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> Node | None:
        """The guards make the step, so all but its input must be there before the graph runs."""
        function = reader.guards.value_of(callee)
        given = _calls.by_name(arguments, keywords, record.functions[function])
        if given is None or not isinstance(input := arguments[0], Node):
            return None
        if not all(is_known(one) or effects.is_constant(current(one)) for one in given.values()):
            return None
        step = reader.guards.computed(_step_for_call, record, function, *given.values())
        if step.meta["value"] is None:
            return None
        result = reader.emit_layer(fused_run, input)
        site = self._sites[result] = Site(step.meta["value"], (step, None), input, [result])
        site.hosts -= {"gate"}  # whose step is made from a layer
        return result

    def _read_step(self, reader: Builder, layer: Node, input: object) -> object:
        module = layer.meta["value"]
        make = _adapters.step_maker(type(module))
        step = make and reader.guards.computed(make, layer)
        if step is None or step.meta["value"] is None or not isinstance(input, Node):
            raise UnreadableError("only stock code follows what has become of the layer")
        result: object = reader.emit_layer(fused_run, input)
        assert isinstance(result, Node)
        self._sites[result] = Site(step.meta["value"], (step, layer), input, [result])
        for name in step.meta["value"].children_after(module):
            result = reader.call(reader.attribute(layer, name), [result], {})
        return result


def _is_idle(dropout: torch.nn.Dropout) -> bool:
    """It then returns its very input."""
    rate = dropout.p
    return type(rate) in (int, float) and (rate == 0 or (0 < rate <= 1 and not dropout.training))


def _read_drop_path(reader: Builder, layer: Node, input: object) -> object:
    settings = _drop_path.settings_of(layer.meta["value"])
    reader.guards.require("{}({}) == {}", _drop_path.settings_of, layer, settings)
    drops = _drop_path.try_out(layer.meta["value"])
    if drops is None:
        return None
    return reader.emit_layer(_drop_path.drop_path, layer, input) if drops else input


def _read_permute(reader: Builder, callee: Node, input: object, dims: Any) -> Node | None:
    """For an order that a layer keeps as a list."""
    order = current(dims)
    if type(order) is not list or any(type(dim) is not int for dim in order):
        return None
    reader.guards.require("tuple({}) == {}", dims, tuple(order))
    return reader.emit(reader.guards.value_of(callee), input, tuple(order))


def _read_partial(
    reader: Builder, callee: Node, arguments: Sequence[object], keywords: Mapping[str, object]
) -> object:
    partial = callee.meta["value"]
    if not effects.is_constant(tuple(partial.keywords.values())):
        return None
    reader.guards.value_of(callee)
    reader.guards.require("{}.keywords == {}", callee, dict(partial.keywords))
    return reader.call(reader.guards.held(partial.func), arguments, partial.keywords | keywords)


def _step_for_call(record: type[Step], function: Any, *values: object) -> Step | None:
    given = dict(zip(record.functions[function], values, strict=True))
    step = record.from_call(function.__name__, given)
    step.is_stand_in = True
    try:
        return step if step.accepts(None) else None
    except (AttributeError, IndexError, TypeError):  # stock will say what is wrong
        return None


def _is_pure(node: Node) -> bool:
    is_layer = node.target in (conv2d, linear, "forward")
    return is_layer and type(node.all_input_nodes[0].meta["value"]).__name__.startswith(_PURE)


class _ProductFacts(NamedTuple):
    """What a step was built for, to be compared at each call."""

    shape: torch.Size
    device: torch.device
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: object = 1
    is_replayed: bool = False


def _product_facts(layer: Any) -> tuple[Any, ...] | None:
    """None if it cannot be a step. A plain tuple, as making the record would slow each call."""
    weight = layer._parameters.get("weight")
    if type(layer) is torch.nn.Linear:
        return None if weight is None else (weight.shape, weight.device)
    if weight is None or layer.padding_mode != "zeros":
        return None
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return weight.shape, weight.device, *geometry, _adapters.REPLAYED in layer.__dict__


def _may_be_in_16_bits(guards: Guards, layer: Node) -> bool:
    """A step that is sure to be left to stock would only cost host time."""
    weight = layer.meta["value"].weight
    if weight.itemsize == 2 or torch._C._is_any_autocast_enabled():
        return True
    guards.require("not {}()", torch._C._is_any_autocast_enabled)
    if isinstance(found := guards.attribute(layer, "weight"), Node):
        guards.require("{}.itemsize > 2", found)
    return False


def _stays_channels_first(guards: Guards, layer: Node) -> bool:
    """Likewise, as far as the layer's weight and the graph's own images can tell."""
    given = (node for node in layer.graph.nodes if type(node.meta.get("value")) is Tensor)
    images = tuple(node for node in given if node.meta["value"].dim() == 4)
    weight = guards.attribute(layer, "weight")
    if not (
        images and isinstance(weight, Node) and _are_channels_first(*current((weight, images)))
    ):
        return False
    guards.require("{}({}, {})", _are_channels_first, weight, images)
    return True


def _are_channels_first(weight: Tensor, images: Sequence[Tensor]) -> bool:
    is_plain = dispatch.are_ordinary(weight, *images) and weight.stride(-1) == 1
    return is_plain and all(map(Tensor.is_contiguous, images))


def _product_of(
    guards: Guards,
    node: Node,
    is_wanted: Callable[[_calls.Window], bool],
    in_16_bits: bool = False,
    may_be_linear: bool = False,
) -> Product | None:
    is_product = node.target is conv2d or (may_be_linear and node.target is linear)
    layer, input = node.args if is_product else (None, None)
    if not (isinstance(layer, Node) and isinstance(input, Node)):
        return None
    module = layer.meta["value"]
    if (fields := _product_facts(module)) is None:
        return None
    facts = _ProductFacts(*fields)
    if node.target is conv2d:
        geometry = facts.stride, facts.padding, facts.dilation, facts.groups
        window = _calls.window_of(facts.shape, *geometry)
    else:
        window = _calls.linear_window_of(facts.shape)
    if window is None or not is_wanted(window):
        return None
    if in_16_bits and (
        not _may_be_in_16_bits(guards, layer) or _stays_channels_first(guards, layer)
    ):
        return None
    guards.require("{}({}) == {}", _product_facts, layer, fields)
    weight, bias = (guards.attribute(layer, name) for name in ("weight", "bias"))
    if not (isinstance(weight, Node) and isinstance(bias, Node) and weight.meta["is_plain"]):
        return None
    own_bias = None if module.bias is None else bias
    return Product(input, weight, own_bias, window, facts.device, facts.is_replayed)
