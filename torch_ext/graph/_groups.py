"""Finds the runs of nodes that one kernel can take."""

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_ext._ops.activation import ACTIVATIONS
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._inference import aligned_dim
from torch_ext.graph._node import Node
from torch_ext.graph._tensor import tensor

_NAMES = {"relu": "relu", "swish": "silu", "gelu": "gelu", "hardswish": "hardswish"}
_SUMS = "add", "bias"


@dataclass
class Group:
    """One step: a node, and those whose work its kernel does as well."""

    main: Node
    result: tensor | None  # which takes the place of the main node's first
    absorbed: list[Node] = field(default_factory=list)
    addend: tensor | None = None  # a convolution's bias, or a norm's residual
    activation: Node | None = None  # for a norm's backward, the gradient node before it
    recomputed: Node | None = None  # there, the inference node that gave the activation's input

    @property
    def nodes(self) -> list[Node]:
        return [self.main, *self.absorbed]


def activation_of(node: Node | None) -> tuple[int, float]:
    """The code and the slope of an activation's node or its gradient's; none for other nodes."""
    name = None if node is None else _NAMES.get(node.kind.removesuffix("_backward"))
    if node is None or name is None:
        return 0, 0.0
    if node.options.get("swish_beta") not in (None, 1):
        raise GraphNotSupportedError(
            expected("a swish_beta of 1", node.options["swish_beta"], node)
        )
    slope = node.options.get("negative_slope") or 0.0
    name = "leaky_relu" if slope else "relu6" if node.options.get("upper_clip") == 6 else name
    return ACTIVATIONS.index(name), float(slope)


def has_own_clips(node: Node) -> bool:
    """Whether it is a ReLU, or the gradient of one, that only the elementwise kernel takes."""
    usual = (None,) if node.options.get("negative_slope") else (None, 6)
    return bool(node.options.get("lower_clip")) or node.options.get("upper_clip") not in usual


def live_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Those that an output or an update depends on."""
    live: list[Node] = []
    needed: set[tensor] = set()
    for node in reversed(nodes):
        if _writes_buffers(node) or not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.operands())
    return live[::-1]


class Grouping:
    """`groups` are in an order in which they can run: each where its last node stands."""

    def __init__(self, nodes: Sequence[Node], fuses: bool) -> None:
        self._nodes = nodes
        self._place = {node: place for place, node in enumerate(nodes)}
        self._makers = {output: node for node in nodes for output in node.outputs}
        self._readers: dict[tensor, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for operand in node.operands():
                self._readers[operand].append(node)
        self._taken: set[Node] = set()
        self._writers = [place for place, node in enumerate(nodes) if _writes_buffers(node)]

        groups = []
        # A norm's backward claims nodes before it, and every other kernel nodes after it.
        for node in sorted(nodes, key=lambda node: node.kind != "batchnorm_backward"):
            if node not in self._taken:
                self._taken.add(node)
                groups.append(group := Group(node, node.outputs[0] if node.outputs else None))
                if fuses:
                    is_backward = node.kind == "batchnorm_backward"
                    (self._extend_backward if is_backward else self._extend)(group)
        self.groups = sorted(groups, key=lambda group: self._place[self.in_order(group)[-1]])

    def in_order(self, group: Group) -> list[Node]:
        return sorted(group.nodes, key=self._place.__getitem__)

    def is_needed(self, result: tensor) -> bool:
        return result._is_output or bool(self._readers[result])

    def _extend(self, group: Group) -> None:
        operator = group.main.operator
        node = self._follower(group) if operator.takes_activation else None
        if operator.addend and node is not None and node.kind in _SUMS:
            (other,) = (operand for operand in node.operands() if operand is not group.result)
            dim = group.main.outputs[0].get_dim()
            fitting = [
                size if d == 1 or operator.addend == "image" else 1 for d, size in enumerate(dim)
            ]
            if node.outputs[0].get_dim() != dim or [*aligned_dim(node, other, len(dim))] != fitting:
                return
            self._absorb(group, node)
            group.addend, group.result = other, node.outputs[0]
            node = self._follower(group)
        if node is not None and node.kind in _NAMES and not has_own_clips(node):
            self._absorb(group, node)
            group.activation, group.result = node, node.outputs[0]

    def _extend_backward(self, group: Group) -> None:
        inputs = group.main.inputs
        gradient = self._leader(group, inputs["grad"], may_be_output=True)
        if gradient is None or gradient.kind not in (f"{name}_backward" for name in _NAMES):
            return
        if has_own_clips(gradient):
            return
        if any(one.get_dim() != inputs["grad"].get_dim() for one in gradient.operands()):
            return
        self._absorb(group, gradient)
        group.activation, group.addend = gradient, gradient.inputs["input"]

        # The kernel can work out the activation's input, if that is this norm's output.
        def is_same_norm(node: Node | None) -> bool:
            keys = "input", "mean", "inv_variance", "scale"
            is_norm = node is not None and node.kind == "batchnorm_inference"
            return is_norm and all(node and node.inputs[key] is inputs[key] for key in keys)

        maker = self._leader(group, gradient.inputs["input"])
        routes: list[tuple[list[Node | None], tensor | None]] = [([maker], None)]
        if maker is not None and maker.kind == "add":
            a, b = maker.operands()
            if a.get_dim() == b.get_dim():
                routes = [([maker, self._leader(group, y)], other) for y, other in ((a, b), (b, a))]
        for nodes, residual in routes:
            if is_same_norm(nodes[-1]):
                for node in filter(None, nodes):
                    self._absorb(group, node)
                group.recomputed, group.addend = nodes[-1], residual
                return

    def _absorb(self, group: Group, node: Node) -> None:
        group.absorbed.append(node)
        self._taken.add(node)

    def _follower(self, group: Group) -> Node | None:
        """The only reader of the group's result, if the group can wait for it."""
        if group.result is None or group.result._is_output or len(self._readers[group.result]) != 1:
            return None
        (node,) = self._readers[group.result]
        return node if node not in self._taken and self._can_wait(group, group.main, node) else None

    def _leader(self, group: Group, result: tensor, may_be_output: bool = False) -> Node | None:
        """The node that makes `result` for one reader alone, if it can wait for the group."""
        node = self._makers.get(result)
        if node is None or node in self._taken or len(self._readers[result]) != 1:
            return None
        is_free = may_be_output or not result._is_output
        return node if is_free and self._can_wait(group, node, group.main) else None

    def _can_wait(self, group: Group, node: Node, later: Node) -> bool:
        """Whether `node` may run in the place of `later`, whatever buffers are bound.

        Any two tensors may share a buffer, so no write to one moves, and nothing moves past it.
        """
        start, end = self._place[node], self._place[later]
        own = [place for one in group.nodes if start < (place := self._place[one]) < end]
        if _writes_buffers(node) and len(own) < end - start - 1:
            return False
        writers = bisect.bisect_left(self._writers, end) - bisect.bisect_right(self._writers, start)
        if writers > sum(map(_writes_buffers, (self._nodes[place] for place in own))):
            return False
        readers = (reader for result in node.outputs[1:] for reader in self._readers[result])
        return all(self._place[reader] > end for reader in readers)


def _writes_buffers(node: Node) -> bool:
    return node.kind == "adamw" or any(one._is_output for one in node.outputs)
