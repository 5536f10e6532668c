"""Grows the steps that a front end found in a graph into fused runs. It knows no operator.

A run takes the place of its last node. So each node before that must be able to wait, and no
result within it may have a second reader.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_ext._ops.op import Part, Step
from torch_ext.fusion._calls import RESHAPES, Window, activation_of, is_call
from torch_ext.fusion._drop_path import drop_path
from torch_ext.fusion._source.frame import unpack

# Calls that only look at a tensor, or give views of it.
_VIEWS = *RESHAPES, getattr, slice, unpack, torch.chunk, "chunk", "item", "size", "dim"


class Sum(NamedTuple):
    residual: Node
    is_in_place: bool
    comes_second: bool  # the residual does


class Product(NamedTuple):
    """A dense convolution, or a linear layer."""

    input: Node
    weight: Node
    bias: Node | None
    window: Window
    device: torch.device
    is_replayed: bool = True  # or compiled, so that its launches cost the host little

    def fields(self) -> dict[str, object]:
        """Of the step that stands for it."""
        _, _, _, stride, padding, groups, _ = self.window
        return {"weight": self.weight, "stride": stride, "padding": padding, "groups": groups}


class ProductOf(Protocol):
    def __call__(
        self,
        node: Node,
        is_wanted: Callable[[Window], bool],
        in_16_bits: bool = False,
        may_be_linear: bool = False,
    ) -> Product | None:
        """Finds one in a node, if its window is wanted."""


@dataclass(eq=False)
class Site:
    """Where a step stands in a graph."""

    sample: Step  # made from what the front end knew as it read
    source: Any  # from which the front end makes the step at each call; None for a blank one
    input: Node
    nodes: list[Node]  # in order
    record: type[Step] = field(init=False)
    hosts: frozenset[Part] = field(init=False)  # what it can still take on
    changes: dict[str, object] = field(default_factory=dict)  # to the step's fields
    sum: Sum | None = None
    before: "Site | None" = None  # in its run
    merged: list["Site"] = field(default_factory=list)  # whose nodes it has taken over

    def __post_init__(self) -> None:
        self.record, self.hosts = type(self.sample), self.sample.hosts()

    @property
    def run(self) -> list["Site"]:
        """Up to this one."""
        return [*(self.before.run if self.before else ()), self]


class Matcher:
    def __init__(
        self,
        graph: Graph,
        sites: Sequence[Site],
        is_pure: Callable[[Node], bool],
        product_of: ProductOf,
        constant: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`is_pure` says whether a node writes nothing but a new tensor. `constant` gives the value
        of an argument that is a setting, and any other as it is."""
        self.graph, self.sites, self._is_pure = graph, list(sites), is_pure
        self.product_of, self.constant = product_of, constant
        self.owners = {node: site for site in sites for node in site.nodes}
        self._places = {node: place for place, node in enumerate(graph.nodes)}

    def only_reader(self, node: Node) -> Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def site_before(self, site: Site) -> Site | None:
        """The one whose result is this one's input, and is read by nothing else."""
        before, node = self.owners.get(site.input), site.input
        if (
            before is None
            or node is not before.nodes[-1]
            or (site.sum and site.sum.residual is node)
        ):
            return None
        return before if node.users.keys() <= set(site.nodes) else None

    def permutation_of(self, node: Node) -> object:
        if not is_call(node, (torch.permute, "permute")) or node.kwargs:
            return None
        dims = node.args[1] if len(node.args) == 2 else node.args[1:]
        return self.constant(tuple(dims) if isinstance(dims, list) else dims)

    def is_fresh(self, node: Node) -> bool:
        """Whether a change in place to its result could be seen by no one but its one reader."""
        readers = [user for user in node.users if not _reads_sizes(user)]
        return len(readers) == 1 and (node in self.owners or self._is_pure(node))

    def absorb(self, site: Site, nodes: Iterable[Node]) -> bool:
        """Makes the nodes part of the site, if they are free and all can run at the last one."""
        nodes = list(nodes)
        if any(node in self.owners for node in nodes) or not self.can_join([site], nodes):
            return False
        site.nodes = sorted([*site.nodes, *nodes], key=self._places.__getitem__)
        self.owners |= dict.fromkeys(nodes, site)
        return True

    def add(self, site: Site) -> bool:
        """Adds a site that a pattern found among stock calls, if all can run at the last one."""
        owners = {self.owners.get(node) for node in site.nodes} - {None}
        if owners != set(site.merged) or not self.can_join([site]):
            return False
        site.sample.is_stand_in = site.changes["is_stand_in"] = True
        self.owners |= dict.fromkeys(site.nodes, site)
        self.sites = [*(other for other in self.sites if other not in site.merged), site]
        self.sites.sort(key=lambda one: self._places[one.nodes[0]])
        return True

    def can_join(self, sites: Sequence[Site], others: Sequence[Node] = ()) -> bool:
        own = {*others, *(node for site in sites for node in site.nodes)}
        first, last = (end(own, key=self._places.__getitem__) for end in (min, max))
        return all(node in own or self._is_harmless(node, sites) for node in _between(first, last))

    def runs(self) -> list[list[Site]]:
        joined = {site.before for site in self.sites}
        return [site.run for site in self.sites if site not in joined]

    def replace(
        self,
        runs: Sequence[Sequence[Site]],
        call_for: Callable[[Sequence[Site]], tuple[object, ...]],
    ) -> None:
        """`call_for` gives a run's function, and then its arguments."""
        replaced: dict[Node, Node] = {}
        for run in sorted(runs, key=lambda run: self._places[run[-1].nodes[-1]]):
            function, *arguments = call_for(run)
            current = torch.fx.node.map_arg(tuple(arguments), lambda node: replaced.get(node, node))  # type: ignore[type-var]
            last = run[-1].nodes[-1]
            with self.graph.inserting_after(last):
                replaced[last] = self.graph.call_function(function, current)  # type: ignore[arg-type]
            replaced[last].meta.update(last.meta)
            last.replace_all_uses_with(replaced[last])
        nodes = (node for run in runs for site in run for node in site.nodes)
        for node in sorted(nodes, key=self._places.__getitem__, reverse=True):
            self.graph.erase_node(node)

    def _is_harmless(self, node: Node, sites: Sequence[Site]) -> bool:
        """Whether it changes nothing that the sites read, and reads nothing that they change."""
        if _reads(node, {id(buffer) for site in sites for buffer in site.sample.written()}):
            return False
        if node.target is drop_path:  # random numbers must be drawn in their order
            return False
        if (other := self.owners.get(node)) is not None:
            return not any(_conflict(other.sample, site.sample) for site in sites)
        if activation := activation_of(node):
            return not activation.is_in_place or self.is_fresh(node.all_input_nodes[0])
        if is_call(node, _VIEWS):
            return node.meta.get("is_plain", True)  # type: ignore[no-any-return]
        return node.op in ("placeholder", "get_attr") or self._is_pure(node)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last and (first := first.next) is not last:
        yield first


def _reads_sizes(node: Node) -> bool:
    return is_call(node, ("size",)) or (is_call(node, (getattr,)) and "shape" in node.args)


def _reads(node: Node, buffers: set[int]) -> bool:
    return any(
        id(one.meta.get("value", one.meta.get("example_value"))) in buffers
        or (is_call(one, _VIEWS) and _reads(one, buffers))
        for one in node.all_input_nodes
    )


def _conflict(a: Step, b: Step) -> bool:
    def touches(step: Step, other: Step) -> bool:
        held = {id(value) for value in vars(step).values() if isinstance(value, Tensor)}
        return any(id(tensor) in held for tensor in other.written())

    return touches(a, b) or touches(b, a)
