"""1x1 that widens -> training norm, and training norm -> 1x1 that narrows"""

from torch.fx import Node

from torch_ext._ops import pointwise
from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, norm: Site) -> None:
    if not norm.hosts >= {"pending", "statistics"}:
        return
    if len(norm.input.users) == 1:
        _add(matcher, norm.input, widens=True)
    if reader := matcher.only_reader(norm.nodes[-1]):
        _add(matcher, reader, widens=False)


def _add(matcher: Matcher, node: Node, widens: bool) -> None:
    def is_wanted(inputs: int, outputs: int) -> bool:
        return pointwise.has_kernel(*((inputs, outputs) if widens else (outputs, inputs)))

    product = None if node in matcher.owners else matcher.product_of(node, is_wanted)
    if product and product.bias is None and product.device.type == pointwise.DEVICE:
        changes = {"weight": product.weight, "widens": widens}
        matcher.add(Site(pointwise.Pointwise(widens=widens), None, product.input, [node], changes))
