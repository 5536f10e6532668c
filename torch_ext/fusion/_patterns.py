"""Finds the runs of nodes in an FX graph that one of our calls can replace.

It serves both `accelerate`, whose graphs call layers, and the compile backend, whose graphs call
functions. Each says through a `Dialect` what its norms and convolutions look like.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

Activation = tuple[str | None, float]  # with its negative slope
NO_ACTIVATION: Activation = None, 0.0

# The function's arguments after its input, with their defaults.
_ACTIVATIONS: dict[Any, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys([torch.relu, torch.relu_, "relu", "relu_"], ("relu", {})),
    F.relu: ("relu", {"inplace": False}),
    F.relu6: ("relu6", {"inplace": False}),
    F.hardtanh: ("relu6", {"min_val": -1, "max_val": 1, "inplace": False}),
    F.leaky_relu: ("leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    F.silu: ("silu", {"inplace": False}),
    F.hardswish: ("hardswish", {"inplace": False}),
    F.gelu: ("gelu", {"approximate": "none"}),
}
_SUMS = operator.add, torch.add, "add"
_SUMS_IN_PLACE = operator.iadd, "add_"


@dataclass
class NormRun:
    """A norm, then perhaps the sum with a residual, then perhaps an activation."""

    norm: Node
    nodes: list[Node]
    input: Any
    layer: Any  # the dialect's own account of the norm
    activation: Activation = NO_ACTIVATION
    residual: Any = None
    sum: Node | None = None


@dataclass
class Chain:
    """A depthwise convolution in 2d, with a norm before it, after it or both."""

    first: NormRun | None
    convolution: Node
    second: NormRun | None

    @property
    def nodes(self) -> list[Node]:
        before, after = (run.nodes if run else [] for run in (self.first, self.second))
        return [*before, self.convolution, *after]


class Dialect(Protocol):
    def read_norm(self, node: Node) -> NormRun | None:
        """A run whose last node is `node`, if that is a norm."""

    def input_of_depthwise(self, node: Node) -> Any:
        """None unless the node is a convolution that a chain can hold."""

    def can_add(self, run: NormRun, residual: Node) -> bool: ...

    def can_pass(self, node: Node, run: NormRun | None) -> bool:
        """Whether `node` changes nothing that the run, or a convolution, reads or updates."""


def is_activation_function(value: Any) -> bool:
    return any(value is function for function in _ACTIVATIONS if callable(function))


def bind(node: Node, defaults: dict[str, Any], skipped: int = 0) -> dict[str, Any] | None:
    """A call's arguments by name, after the first `skipped`; None if it has others."""
    if len(node.args) - skipped > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    return defaults | dict(zip(defaults, node.args[skipped:], strict=False)) | node.kwargs


def activation_of(node: Node) -> Activation | None:
    if not _is_call(node, _ACTIVATIONS) or not node.args:
        return None
    name, defaults = _ACTIVATIONS[node.target]
    given = bind(node, defaults, skipped=1)
    if given is None or len(node.all_input_nodes) != 1:
        return None
    limits = given.get("min_val", 0), given.get("max_val", 6)
    if limits != (0, 6) or given.get("approximate", "none") != "none":
        return None
    return name, float(given.get("negative_slope", 0.0))


def find(graph: Graph, dialect: Dialect) -> list[NormRun | Chain]:
    """Every norm is in one of the results. No intermediate of theirs has a second reader."""
    taken: set[Node] = set()
    runs = [
        _extended(run, dialect, taken) for node in graph.nodes if (run := dialect.read_norm(node))
    ]
    ending = {run.nodes[-1]: run for run in runs if run.residual is None}
    starting = {run.input: run for run in runs if run.residual is None}
    chains: list[Chain] = []
    chained: set[Node] = set()
    for node in graph.nodes:
        if (input := dialect.input_of_depthwise(node)) is None:
            continue
        first, second = ending.get(input), starting.get(node)
        if second and not _can_wait(None, node, second.nodes[-1], second.nodes, dialect):
            second = None
        last = second.nodes[-1] if second else node
        is_free = first is not None and first.norm not in chained
        own = [node, *(second.nodes if second else ())]
        if not (first and is_free and _can_wait(first, input, last, own, dialect)):
            first = None
        if first and second and not dialect.can_pass(second.norm, first):
            first = None
        if first or second:
            chains.append(chain := Chain(first, node, second))
            chained.update(chain.nodes)
    return [*chains, *(run for run in runs if run.norm not in chained)]


def rewrite(
    graph: Graph, found: Sequence[Any], call_for: Callable[[Any], Sequence[Any] | None]
) -> None:
    """Replaces each by the function and arguments of `call_for`, unless that gives None."""
    calls = [(one.nodes, call) for one in found if (call := call_for(one)) is not None]
    replaced: dict[Node, Node] = {}
    order = {node: place for place, node in enumerate(graph.nodes)}
    for nodes, (function, *arguments) in sorted(calls, key=lambda pair: order[pair[0][-1]]):
        current = torch.fx.node.map_arg(arguments, lambda node: replaced.get(node, node))
        last = nodes[-1]
        with graph.inserting_after(last):
            replaced[last] = graph.call_function(function, tuple(current))
        replaced[last].meta.update(last.meta)
        last.replace_all_uses_with(replaced[last])
    for node in sorted((node for nodes, _ in calls for node in nodes), key=order.__getitem__)[::-1]:
        graph.erase_node(node)


def _is_call(node: Node, targets: Any) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def _between(start: Node, end: Node) -> Iterator[Node]:
    node = start.next
    while node is not end:
        yield node
        node = node.next


def _can_wait(
    run: NormRun | None, start: Node, end: Node, own: Sequence[Node], dialect: Dialect
) -> bool:
    """Whether `start` has one reader, and could as well run at `end`, with the nodes `own`."""

    def is_harmless(node: Node) -> bool:
        if node in own or dialect.can_pass(node, run):
            return True
        # An activation, even in place, of a fresh tensor that nothing else reads.
        source = node.all_input_nodes[0] if activation_of(node) else None
        return source is not None and len(source.users) == 1 and bool(dialect.read_norm(source))

    return len(start.users) == 1 and all(map(is_harmless, _between(start, end)))


def _extended(run: NormRun, dialect: Dialect, taken: set[Node]) -> NormRun:
    def only_reader() -> Node | None:
        last = run.nodes[-1]
        reader = next(iter(last.users), None)
        if reader is None or reader in taken or run.activation[0] is not None:
            return None
        return reader if _can_wait(run, last, reader, (), dialect) else None

    reader = only_reader()
    if reader and run.residual is None and _is_call(reader, _SUMS + _SUMS_IN_PLACE):
        others = [operand for operand in reader.args if operand is not run.nodes[-1]]
        writes_ours = reader.target in _SUMS or reader.args[0] is run.nodes[-1]
        if reader.kwargs or len(reader.args) != 2 or len(others) != 1 or not writes_ours:
            return run
        if not (isinstance(others[0], Node) and dialect.can_add(run, others[0])):
            return run
        run.residual, run.sum = others[0], reader
        run.nodes.append(reader)
        taken.add(reader)
        reader = only_reader()
    if reader and (activation := activation_of(reader)):
        run.activation = activation
        run.nodes.append(reader)
    return run
