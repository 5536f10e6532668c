"""x * gate(1x1([activation](1x1(mean of x over its pixels))))"""

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_ext._ops.squeeze_excite import PARAMETERS, Excite
from torch_ext.fusion._calls import Window, activation_of, is_call, is_product, pixel_mean_of
from torch_ext.fusion._matcher import Matcher, Site

_GATES: dict[object, str] = {F.hardsigmoid: "hardsigmoid"}
_GATES |= dict.fromkeys([torch.sigmoid, F.sigmoid, "sigmoid", "sigmoid_"], "sigmoid")


def find(matcher: Matcher, mean: Node) -> None:
    if not _is_squeeze(matcher, mean):
        return
    nodes = [mean]
    while len(nodes) < 6 and (reader := matcher.only_reader(nodes[-1])):
        nodes.append(reader)
    hidden = activation_of(nodes[2]) if len(nodes) > 2 else None
    nodes = nodes[: 5 + bool(hidden)]
    if len(nodes) < 5 + bool(hidden):
        return
    input, (first, *_, second, gate, product) = mean.args[0], nodes[1:]
    if not (is_call(gate, _GATES) and gate.args[:1] == (second,) and "out" not in gate.kwargs):
        return
    if not (is_product(product) and product.args in ((input, gate), (gate, input))):
        return
    reduce, expand = (matcher.product_of(one, _keeps_pixels) for one in (first, second))
    if reduce is None or expand is None or (reduce.input, expand.input) != (mean, nodes[-4]):
        return
    assert isinstance(input, Node)
    parameters = reduce.weight, reduce.bias, expand.weight, expand.bias
    site = Site(Excite(), None, input, nodes, dict(zip(PARAMETERS, parameters, strict=True)))
    site.changes["gate"] = _GATES[gate.target]
    if hidden:
        site.changes |= {"hidden_activation": hidden.name, "hidden_slope": hidden.negative_slope}
    site.merged = [matcher.owners[mean]] if mean in matcher.owners else []
    matcher.add(site)


def _keeps_pixels(window: Window) -> bool:
    return window.is_pointwise and window.stride == 1


def _is_squeeze(matcher: Matcher, node: Node) -> bool:
    if node in matcher.owners:
        return "squeeze" in matcher.owners[node].hosts
    mean = pixel_mean_of(node)
    return mean is not None and mean.keepdim
