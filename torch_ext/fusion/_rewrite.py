"""Rewrites Dynamo's graph of a stock or an accelerated model to our operators."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_ext import functional
from torch_ext._library import covers
from torch_ext._ops.chain import Norm, normed_depthwise
from torch_ext._ops.layout import is_channels_last
from torch_ext.fusion import _patterns as patterns
from torch_ext.fusion._patterns import Chain, NormRun, bind

ExampleOf = Callable[[Any], Tensor | None]

_OURS = torch.ops.torch_ext
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

# Below this many elements, Inductor's own kernels for a training norm are as fast on a GPU.
_SMALLEST_NORM = 1 << 20

_NORM = {
    "input": None,
    **dict.fromkeys(Norm._fields[:4]),
    "training": False,
    "momentum": 0.1,
    "eps": 1e-5,
}
_FUSED = {"activation": None, "negative_slope": 0.01}
_NORMS: dict[Any, dict[str, Any]] = {
    F.batch_norm: _NORM,
    _OURS.batch_norm: _NORM | _FUSED | {"residual": None},
    _OURS._batch_norm_layer: _NORM | _FUSED | dict.fromkeys(Norm._fields[-3:]),
}
_CONVOLUTION = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
}
_CONVOLUTIONS: dict[Any, dict[str, Any]] = {
    **dict.fromkeys([torch.conv1d, torch.conv2d], _CONVOLUTION | {"groups": 1}),
    _OURS.depthwise_conv2d: _CONVOLUTION | _FUSED,
}
_POOLS: dict[Any, Any] = {F.avg_pool1d: functional.avg_pool1d, F.avg_pool2d: functional.avg_pool2d}
_GLOBAL_POOLS: dict[Any, Any] = {
    _OURS.adaptive_avg_pool1d: F.adaptive_avg_pool1d,
    _OURS.adaptive_avg_pool2d: F.adaptive_avg_pool2d,
}
_PURE = {*_CONVOLUTIONS, *_POOLS, *_GLOBAL_POOLS, _OURS.avg_pool1d, _OURS.avg_pool2d, F.max_pool2d}


def rewrite(module: GraphModule, example_of: ExampleOf) -> dict[str, Any]:
    """Changes the module, and the bodies of its checkpoints. Returns settings for Inductor."""
    modules = [one for one in module.modules() if isinstance(one, GraphModule)]
    dialects = [_Dialect(one.graph, example_of) for one in modules]
    has_planes = any(dialect.has_planes() for dialect in dialects)

    # Inductor turns a dense channels-first network channels-last, which gains more than our norms
    # would, and would copy around each of them. With a depthwise convolution it does not.
    if has_planes and not any(dialect.has_depthwise_or_ours() for dialect in dialects):
        return {}
    for one, dialect in zip(modules, dialects, strict=True):
        dialect.rewrite()
        one.recompile()
    return {"layout_optimization": False} if has_planes else {}


class _Dialect:
    def __init__(self, graph: Graph, example_of: ExampleOf) -> None:
        self._graph, self._example_of = graph, example_of

    def has_planes(self) -> bool:
        """Whether a dense convolution gives channels-first images."""
        nodes = (node for node in self._graph.nodes if node.target is torch.conv2d)
        examples = (self._example_of(node) for node in nodes)
        return any(one is not None and _is_channels_first(one) for one in examples)

    def has_depthwise_or_ours(self) -> bool:
        ours = _OURS.batch_norm, _OURS._batch_norm_layer
        return any(self._depthwise(node) or node.target in ours for node in self._graph.nodes)

    def rewrite(self) -> None:
        patterns.rewrite(self._graph, patterns.find(self._graph, self), self._call_for)
        for node in self._graph.nodes:
            if node.op != "call_function":
                continue
            if node.target in (torch.conv1d, torch.conv2d) and (given := self._depthwise(node)):
                example, arguments = self._example(node), [given[name] for name in _CONVOLUTION]
                node.target, node.kwargs = _convolve, {}
                node.args = is_channels_last(example), *arguments
            elif node.target in _POOLS and node.args and self._is_ours(node.args[0]):
                node.target = _POOLS[node.target]
            elif node.target in _GLOBAL_POOLS and list(node.args[1]) in ([1], [1, 1]):
                node.target = _GLOBAL_POOLS[node.target]  # which Inductor fuses with its neighbours

    def read_norm(self, node: Node) -> NormRun | None:
        is_norm = node.op == "call_function" and node.target in _NORMS
        given = bind(node, _NORMS[node.target]) if is_norm else None
        if (
            given is None
            or not self._is_ours(given["input"])
            or type(given["training"]) is not bool
        ):
            return None
        dtype = self._example(given["input"]).dtype
        vectors = [
            self._example_of(given[name]) for name in Norm._fields[:4] if given[name] is not None
        ]
        allowed = dtype, torch.promote_types(dtype, torch.float32)
        if not all(vector is not None and vector.dtype in allowed for vector in vectors):
            return None
        nodes = [node]
        if node.target is F.batch_norm and given["training"] and self._counts(node.prev):
            nodes, given["counter"] = [node.prev, node], node.prev.args[0]
        activation = given.get("activation"), given.get("negative_slope", 0.0)
        return NormRun(node, nodes, given["input"], given, activation, given.get("residual"))

    def input_of_depthwise(self, node: Node) -> Any:
        given = self._depthwise(node)
        if not given or given.get("activation") or self._example(given["weight"]).dim() != 4:
            return None
        image = self._example(given["input"])
        sizes = given["stride"], given["padding"], given["dilation"]
        is_plain = all(map(_pair, sizes)) and image.dim() == 4
        keeps_format = is_channels_last(image) or not is_channels_last(self._example(node))
        return given["input"] if is_plain and keeps_format else None

    def can_add(self, run: NormRun, residual: Node) -> bool:
        other, own = self._example_of(residual), self._example(run.norm)
        return (
            other is not None
            and (other.dtype, other.device, other.dim()) == (own.dtype, own.device, own.dim())
            and statically_known_true(sym_eq(other.shape, own.shape))
            and is_channels_last(other) == is_channels_last(own)
        )

    def can_pass(self, node: Node, run: NormRun | None) -> bool:
        if node.op in ("placeholder", "get_attr") or node.target in _PURE:
            return True
        own = (
            set() if run is None else {run.layer.get(name) for name in ("running_mean", "counter")}
        )
        if self._counts(node) or node.target in _NORMS:
            return own.isdisjoint(node.all_input_nodes)
        return node.target in ("item", operator.getitem)

    def _call_for(self, found: NormRun | Chain) -> tuple[Any, ...] | None:
        if isinstance(found, Chain):
            given = self._depthwise(found.convolution) or {}
            sizes = (_pair(given[name]) for name in ("stride", "padding", "dilation"))
            input = found.first.input if found.first else given["input"]
            first, second = (run and _arguments(run) for run in (found.first, found.second))
            return _chain, input, first, given["weight"], given["bias"], *sizes, second
        image = self._example(found.input)
        if found.norm.target is F.batch_norm:
            # In evaluation a norm is pointwise, and Inductor fuses it with more than we do.
            is_small = image.is_cuda and statically_known_true(image.numel() < _SMALLEST_NORM)
            if is_small or not found.layer["training"]:
                return None
        return _OURS._batch_norm_layer, found.input, *_arguments(found)

    def _depthwise(self, node: Node) -> dict[str, Any] | None:
        is_convolution = node.op == "call_function" and node.target in _CONVOLUTIONS
        given = bind(node, _CONVOLUTIONS[node.target]) if is_convolution else None
        if given is None or not (self._is_ours(given["input"]) and self._is_ours(given["weight"])):
            return None
        has_one_input = statically_known_true(self._example(given["weight"]).size(1) == 1)
        groups = given.get("groups", 2)
        return given if has_one_input and (isinstance(groups, Node) or groups > 1) else None

    def _counts(self, node: Node) -> bool:
        """Whether this is a stock layer's `num_batches_tracked.add_(1)`."""
        if (node.op, node.target, node.args[1:]) != ("call_method", "add_", (1,)) or node.users:
            return False
        counter = self._example_of(node.args[0])
        return counter is not None and (counter.dtype, counter.dim()) == (torch.int64, 0)

    def _is_ours(self, value: Any) -> bool:
        example = self._example_of(value)
        return example is not None and example.dtype in _DTYPES and covers(example)

    def _example(self, value: Any) -> Tensor:
        example = self._example_of(value)
        assert example is not None
        return example


def _is_channels_first(image: Tensor) -> bool:
    has_choice = image.dim() == 4 and not statically_known_true(image.size(2) * image.size(3) == 1)
    return (
        has_choice and not statically_known_true(image.size(1) == 1) and not is_channels_last(image)
    )


def _pair(size: Any) -> tuple[int, ...] | None:
    sizes = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    return (sizes * 2)[:2] if all(type(one) is int for one in sizes) else None


def _arguments(run: NormRun) -> tuple[Any, ...]:
    name, slope = run.activation
    given = run.layer | {"activation": name, "negative_slope": slope, "residual": run.residual}
    return tuple(given.get(field) for field in Norm._fields)


def _chain(input: Tensor, first: Any, *others: Any) -> Tensor:
    *convolution, second = others
    return normed_depthwise(input, first and Norm(*first), *convolution, second and Norm(*second))  # type: ignore[call-arg]


def _convolve(is_last: bool, input: Tensor, weight: Tensor, *others: Any) -> Tensor:
    """Gives the memory format that stock would, on which a later `view` may rely."""
    convolve = functional.depthwise_conv1d if weight.dim() == 3 else functional.depthwise_conv2d
    output = convolve(input, weight, *others)
    if is_channels_last(output) == is_last:
        return output
    return output.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else output.contiguous()


INSERTED_FUNCTIONS: list[Callable[..., Tensor]] = [_chain, _convolve, *_POOLS.values()]
