"""x + weight * x * length / (mean of length over the channels + eps) + bias

`length` is the 2-norm of x over its pixels.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_ext._ops.response_norm import Response
from torch_ext.fusion._calls import PRODUCTS, SUMS, bind, is_call, is_parameter, other_operand
from torch_ext.fusion._matcher import Matcher, Site

_NORMS = {torch.linalg.vector_norm: "ord", torch.norm: "p", "norm": "p"}
_CHANNELS = {(1, 2): 3, (2, 3): 1}  # from the pixels' dimensions
_QUOTIENTS = operator.truediv, torch.div, "div"


def find(matcher: Matcher, length: Node) -> None:
    if not is_call(length, _NORMS) or len(length.users) != 2:
        return
    order = _NORMS[length.target]
    input, given = length.args[0], bind(length, {order: 2, "dim": None, "keepdim": False})
    if given is None or matcher.constant(given[order]) != 2 or not isinstance(input, Node):
        return
    channels = _CHANNELS.get(_kept_dims(matcher, given))
    nodes = [length, next(iter(length.users))]
    while len(nodes) < 8 and (reader := matcher.only_reader(nodes[-1])):
        nodes.append(reader)
    if channels is None or len(nodes) < 7:
        return
    _, mean, padded, share, response, *ending = nodes
    averaged = bind(mean, {"dim": None, "keepdim": False})
    if not (averaged and is_call(mean, (torch.mean, "mean"))):
        return
    eps = other_operand(padded, SUMS, mean)
    is_response = (
        _kept_dims(matcher, averaged) == (channels,)
        and _is_number(eps)
        and is_call(share, _QUOTIENTS)
        and (share.args, share.kwargs) == ((length, padded), {})
        and other_operand(response, PRODUCTS, share) is input
    )
    vectors, count = _read_ending(input, response, ending)
    if is_response and vectors and all(map(is_parameter, vectors)):
        fields = dict(zip(("weight", "bias"), vectors, strict=True), eps=eps, is_optional=True)
        fields["is_rows"] = channels == 3
        matcher.add(Site(Response(), None, input, nodes[: 5 + count], fields))


def _read_ending(input: Node, response: Node, nodes: Sequence[Node]) -> tuple[Sequence[Any], int]:
    """The weight and the bias, and how many of the nodes it takes to apply them."""
    first, second, *others = nodes
    if is_call(first, (torch.addcmul,)) and first.args[2:] == (response,) and not first.kwargs:
        is_whole = other_operand(second, SUMS, first) is input
        return first.args[1::-1] if is_whole else (), 2
    if not others or other_operand(others[0], SUMS, second) is not input:
        return (), 0
    return (other_operand(first, PRODUCTS, response), other_operand(second, SUMS, first)), 3


def _kept_dims(matcher: Matcher, given: dict[str, Any]) -> Any:
    """Of an image, in order; or None."""
    dims = matcher.constant(given["dim"])
    dims = dims if isinstance(dims, (tuple, list)) else (dims,)
    if matcher.constant(given["keepdim"]) is not True or any(type(d) is not int for d in dims):
        return None
    return tuple(sorted(d + 4 * (d < 0) for d in dims))


def _is_number(value: object) -> bool:
    if isinstance(value, Node):
        value = value.meta.get("value", value.meta.get("example_value"))
    return type(value) in (float, torch.SymFloat)
