"""[activation ->] depthwise 3x3 -> a, b = chunk(2) -> a * [activation](b)"""

import operator

import torch
from torch.fx import Node

from torch_ext._ops.depthwise_glu import Glu
from torch_ext.fusion._calls import activation_of, bind, is_call, is_product
from torch_ext.fusion._matcher import Matcher, Site
from torch_ext.fusion._source.frame import unpack


def extend(matcher: Matcher, site: Site) -> None:
    chunk = matcher.only_reader(site.nodes[-1]) if "gate" in site.hosts else None
    if chunk is None or not is_call(chunk, (torch.chunk, "chunk")):
        return
    given = bind(chunk, {"chunks": None, "dim": 0})
    if given is None or given["chunks"] != 2 or given["dim"] not in (1, -3):
        return
    pair = matcher.only_reader(chunk)
    pair = pair if pair and pair.target is unpack and pair.args[1] == 2 else chunk
    halves = {one.args[1]: one for one in pair.users if one.target is operator.getitem}
    if len(pair.users) != 2 or halves.keys() != {0, 1}:
        return
    values, gates = halves[0], halves[1]
    product, reader = matcher.only_reader(values), matcher.only_reader(gates)
    gate = reader and activation_of(reader)
    factor = reader if reader and gate else gates
    if product is None or matcher.only_reader(factor) is not product:
        return
    nodes = {chunk, pair, values, gates, factor, product}
    if not is_product(product) or not matcher.absorb(site, nodes):
        return
    site.record, site.hosts = Glu, frozenset()
    site.changes |= {"gate": gate and gate.name, "dim": given["dim"], "unbatched_rank": None}
    if gate and gate.name == "leaky_relu":
        site.changes["negative_slope"] = gate.negative_slope
    _take_input_activation(matcher, site, site.input)


def _take_input_activation(matcher: Matcher, site: Site, node: Node) -> None:
    activation = activation_of(node) if len(node.users) == 1 else None
    if activation is None or (
        activation.is_in_place and not matcher.is_fresh(node.all_input_nodes[0])
    ):
        return
    slope = {"negative_slope": activation.negative_slope} if activation.name == "leaky_relu" else {}
    shares_slope = all(site.changes.get(name, value) == value for name, value in slope.items())
    if shares_slope and matcher.absorb(site, [node]):
        site.input = node.all_input_nodes[0]
        site.changes |= slope | {"input_activation": activation.name}
