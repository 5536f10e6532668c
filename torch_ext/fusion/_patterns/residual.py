"""step -> sum with another tensor. Whether that tensor fits is seen at each call."""

import operator

from torch.fx import Node

from torch_ext.fusion._calls import SUMS, other_operand
from torch_ext.fusion._matcher import Matcher, Site, Sum

_IN_PLACE = operator.iadd, "add_"


def extend(matcher: Matcher, site: Site) -> None:
    result = site.nodes[-1]
    reader = matcher.only_reader(result) if "residual" in site.hosts else None
    if reader and (sum := sum_of(reader, result)) and matcher.absorb(site, [reader]):
        site.sum = sum
        site.hosts &= {"activation", "prologue"}


def sum_of(node: Node, result: Node) -> Sum | None:
    residual = other_operand(node, SUMS + _IN_PLACE, result)
    if not isinstance(residual, Node):
        return None
    comes_second, is_in_place = node.args[0] is result, node.target in _IN_PLACE
    return Sum(residual, is_in_place, comes_second) if comes_second or not is_in_place else None
