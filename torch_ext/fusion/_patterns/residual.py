"""step -> sum with another tensor. Whether that tensor fits is seen at each call."""

import operator

import torch
from torch.fx import Node

from torch_ext.fusion._calls import is_call
from torch_ext.fusion._matcher import Matcher, Site, Sum

_SUMS, _IN_PLACE = (operator.add, torch.add, "add"), (operator.iadd, "add_")


def extend(matcher: Matcher, site: Site) -> None:
    result = site.nodes[-1]
    reader = matcher.only_reader(result) if "residual" in site.hosts else None
    if reader is None or not is_call(reader, _SUMS + _IN_PLACE) or reader.kwargs:
        return
    comes_second, is_in_place = reader.args[0] is result, reader.target in _IN_PLACE
    match [operand for operand in reader.args if operand is not result]:
        case [Node() as residual] if len(reader.args) == 2 and (comes_second or not is_in_place):
            if matcher.absorb(site, [reader]):
                site.sum = Sum(residual, is_in_place, comes_second)
                site.hosts &= {"activation", "prologue"}
