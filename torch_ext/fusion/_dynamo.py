"""The compile backend's front end: finds the steps in Dynamo's graph of any model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_ext._library import covers
from torch_ext._ops import dispatch, layout
from torch_ext._ops.op import RECORDS, Step, records_by_function
from torch_ext._ops.run import run
from torch_ext.fusion import _fused, _patterns
from torch_ext.fusion._calls import Window, bind, is_call, linear_window_of, window_of
from torch_ext.fusion._matcher import Matcher, Product, Site

ExampleOf = Callable[[object], Tensor | None]
Arguments = Sequence[tuple[str, object]]
# The record, the function, its arguments, and whether that function is stock's.
Source = tuple[str, str, Arguments, bool]
Parts = Sequence[tuple[Source, _fused.Changes]]

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_PURE = torch.conv1d, torch.conv2d, torch.conv3d, F.max_pool2d, F.linear
_CONVOLUTION = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class _Call(NamedTuple):
    function: str
    arguments: Arguments


_BLANK = _Call("", ())


def rewrite(module: GraphModule, example_of: ExampleOf) -> dict[str, object]:
    """Changes the module, and the bodies of its checkpoints. Returns settings for Inductor."""
    modules = [one for one in module.modules() if isinstance(one, GraphModule)]
    for one in modules:
        _remove_idle_dropouts(one.graph)
        one.recompile()
    found = [_sites_in(one.graph, example_of) for one in modules]
    convolved = (node for one in modules for node in one.graph.nodes if node.target is torch.conv2d)
    has_planes = any(_is_channels_first(example_of(node)) for node in convolved)

    # Inductor turns a dense channels-first network channels-last, which gains more than our norms
    # would, and would copy around each of them. With a depthwise convolution it does not.
    samples = (site.sample for sites in found for site in sites)
    if has_planes and not any(step.pins_layout or not step.is_stand_in for step in samples):
        return {}
    for one, sites in zip(modules, found, strict=True):
        _fuse(one.graph, sites, example_of)
        one.recompile()
    return {"layout_optimization": False} if has_planes else {}


def _sites_in(graph: Graph, example_of: ExampleOf) -> list[Site]:
    records = records_by_function()
    sites = []
    for node in graph.nodes:
        record = records.get(node.target) if node.op == "call_function" else None
        given = None if record is None else bind(node, record.functions[node.target])
        input = example_of(node.args[0]) if given else None
        if (
            not (record and given)
            or input is None
            or input.dtype not in _DTYPES
            or not covers(input)
        ):
            continue
        examples: Any = torch.fx.node.map_arg(given, lambda one: one.meta.get("example_value"))
        tensors = (
            one for one in node.all_input_nodes if isinstance(one.meta.get("example_value"), Tensor)
        )
        step = record.from_call(node.target.__name__, examples)
        step.is_stand_in = not isinstance(node.target, torch._ops.OpOverloadPacket)
        if all(example_of(one) is not None for one in tensors) and step.accepts(input):
            call = _Call(node.target.__name__, tuple(given.items()))
            sites.append(Site(step, call, node.args[0], [node]))
    return sites


def _fuse(graph: Graph, sites: Sequence[Site], example_of: ExampleOf) -> None:
    def is_left(steps: Sequence[Site]) -> bool:
        input = example_of(steps[0].input)
        return input is not None and _is_left([site.sample for site in steps], input)

    def call_for(steps: Sequence[Site]) -> tuple[object, ...]:
        def source_of(site: Site) -> object:
            return site.record.__name__, *(site.source or _BLANK), site.sample.is_stand_in

        arguments, result = _fused.arguments_for(steps, source_of), example_of(steps[-1].nodes[-1])
        if is_left(steps):
            return stock_run, *arguments[:2]
        return fused_run, *arguments, result is not None and layout.is_channels_last(result)

    product_of = functools.partial(_product_of, example_of)
    matcher = Matcher(graph, sites, lambda node: is_call(node, _PURE), product_of)
    runs = _patterns.match(matcher)
    matcher.replace(
        [one for one in runs if not (is_left(one) and all(s.sample.is_stand_in for s in one))],
        call_for,
    )


def _remove_idle_dropouts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.dropout):
        given = bind(node, {"p": 0.5, "training": True, "inplace": False})
        if (
            given
            and type(given["p"]) in (int, float)
            and (given["p"] == 0 or given["training"] is False)
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _product_of(
    example_of: ExampleOf,
    node: Node,
    is_wanted: Callable[[Window], bool],
    in_16_bits: bool = False,
    may_be_linear: bool = False,
) -> Product | None:
    is_linear = may_be_linear and is_call(node, (F.linear,))
    given = bind(node, _CONVOLUTION) if is_linear or is_call(node, (torch.conv2d,)) else None
    if given is None:
        return None
    input, weight = node.args[0], example_of(given["weight"])
    if weight is None or example_of(input) is None or not covers(weight):
        return None
    if in_16_bits and getattr(example_of(node), "itemsize", 0) != 2:
        return None
    sizes = (given[name] for name in list(_CONVOLUTION)[2:])
    window = linear_window_of(weight.shape) if is_linear else window_of(weight.shape, *sizes)
    if not (window and isinstance(input, Node) and is_wanted(window)):
        return None
    return Product(input, given["weight"], given["bias"], window, weight.device)


def _is_channels_first(image: Tensor | None) -> bool:
    if image is None or image.dim() != 4 or dispatch.is_known(image.size(2) * image.size(3) == 1):
        return False
    return not dispatch.is_known(image.size(1) == 1) and not layout.is_channels_last(image)


def _steps_of(parts: Parts) -> list[Step]:
    def step_of(record: str, function: str, arguments: Arguments, is_stock: bool) -> Step:
        kind = RECORDS[record]
        step = kind.from_call(function, dict(arguments)) if function else kind()
        step.is_stand_in = is_stock
        return step

    return [_fused.changed(step_of(*source), changes) for source, changes in parts]


def fused_run(
    input: Tensor, parts: Parts, sum: _fused.PlainSum | None, channels_last: bool
) -> Tensor:
    """Gives the memory format that was traced, on which a later `view` may rely."""
    steps = _steps_of(parts)
    output = _fused.run_fused(_run, input, steps, sum)
    if layout.is_channels_last(output) == channels_last:
        return output
    return (
        output.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else output.contiguous()
    )


def _is_left(steps: Sequence[Step], input: Tensor) -> bool:
    """To Inductor: a lone step that it does better, or a transformer's norm and products."""
    is_simple = len(steps) == 1 or all(step.follows_any_input for step in steps)
    return is_simple and all(step.is_left_to_compiler(input) for step in steps)


def _run(input: Tensor, steps: Sequence[Step]) -> Tensor:
    """A step may be alone only now, as those beside it were left to stock."""
    if _is_left(steps, input):
        for step in steps:
            input = step.reference(step.check(input))
        return input
    return run(input, steps)


def stock_run(input: Tensor, parts: Parts) -> Tensor:
    (step,) = _steps_of(parts)
    return step.reference(step.check(input))
