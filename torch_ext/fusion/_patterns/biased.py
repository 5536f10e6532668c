"""linear layer or dense convolution -> bias -> gelu, or [scale] [drop-path] residual sum

A product with nothing but its bias is taken only beside a step that it can share a run with, or if
it is a convolution beside a layer norm: stock adds a convolution's bias in a slow pass of its own.
"""

from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from torch_ext._ops import layout
from torch_ext._ops.biased import Biased
from torch_ext._ops.layer_norm import LayerNorm
from torch_ext._ops.response_norm import Response
from torch_ext.fusion._calls import PRODUCTS, bind, is_call, is_parameter, other_operand
from torch_ext.fusion._drop_path import drop_path
from torch_ext.fusion._matcher import Matcher, Product, Site
from torch_ext.fusion._patterns import residual


def find_all(matcher: Matcher) -> None:
    """Comes after the other patterns, which have first pick of the convolutions."""
    for node in matcher.graph.nodes:
        if (site := matcher.owners.get(node)) is None:
            _find(matcher, node)
        elif site.record is Response and node is site.nodes[0]:
            _follow(matcher, site)


def _find(matcher: Matcher, node: Node) -> None:
    reader = matcher.only_reader(node)
    approximate = _gelu_of(reader) if reader and reader not in matcher.owners else None
    inputs = (matcher.owners.get(one) for one in node.all_input_nodes)
    is_second = any(one and one.record in (Biased, Response) for one in inputs)
    sides = (matcher.owners.get(one) for one in (*node.all_input_nodes, *node.users))
    is_beside_norm = any(one and {"from_image", "to_image"} <= one.changes.keys() for one in sides)
    tail, fields = ([], {}) if approximate else _tail_of(matcher, node)
    if not (approximate or is_second or is_beside_norm or "scale" in fields):
        return
    product = matcher.product_of(node, lambda _: True, may_be_linear=True)
    if product is None or product.bias is None:
        return
    if fields.get("to_image") and not product.window.is_linear:
        tail, fields = [], {}
    site = Site(Biased(), None, product.input, [node], {**product.fields(), "bias": product.bias})
    if not matcher.add(site):
        return
    if reader and approximate and matcher.absorb(site, [reader]):
        site.changes["approximate"] = approximate
    elif tail and matcher.can_join([site], tail) and matcher.absorb(site, tail[:-1]):
        site.changes |= fields
        residual.extend(matcher, site)
    _follow(matcher, site, product)


def _gelu_of(node: Node) -> str | None:
    given = bind(node, {"approximate": "none"}) if is_call(node, (F.gelu,)) else None
    return given["approximate"] if given and given["approximate"] in ("none", "tanh") else None


def _tail_of(matcher: Matcher, node: Node) -> tuple[list[Node], dict[str, Any]]:
    """The calls up to a residual sum, with it, and what they mean for the step; or else none."""
    nodes: list[Node] = []
    fields: dict[str, Any] = {}
    while (reader := matcher.only_reader(node)) and reader not in matcher.owners:
        nodes.append(reader)
        if residual.sum_of(reader, node):
            return nodes, fields
        scale = other_operand(reader, PRODUCTS, node)
        if "drop" in fields:
            break
        if is_parameter(scale) and "scale" not in fields:
            fields |= {"scale": scale, "scales_rows": "to_image" not in fields}
        elif "to_image" not in fields and matcher.permutation_of(reader) == layout.TO_IMAGE:
            fields["to_image"] = True
        elif reader.target is drop_path:
            fields["drop"] = reader.args[0]
        else:
            break
        node = reader
    return [], {}


def _follow(matcher: Matcher, site: Site, product: Product | None = None) -> None:
    """Makes one run of a norm, a product with its GELU, a response norm and a second product."""
    before = matcher.site_before(site)
    if before is None or before.sum or not site.sample.is_stand_in:
        return
    is_rows = product.window.is_linear if product else site.changes["is_rows"]
    site.changes["is_rows"] = is_rows
    if isinstance(before.sample, LayerNorm):
        fits = product is not None and (is_rows or before.changes.get("to_image"))
    else:
        is_open = before.record is Response or (
            before.record is Biased and "approximate" in before.changes
        )
        has_own = "approximate" in site.changes
        fits = is_open and not has_own and before.changes.get("is_rows") == is_rows
    if fits and matcher.can_join([*before.run, site]):
        site.before = before
