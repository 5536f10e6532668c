"""1x1 or stem -> norm, and norm or squeeze-excite -> 1x1"""

from torch.fx import Node

from torch_ext._ops import pointwise
from torch_ext._ops import pointwise_kernels as kernels
from torch_ext.fusion._calls import Window
from torch_ext.fusion._matcher import Matcher, Site

_MOST_STEM_FILTER = 8


def extend(matcher: Matcher, site: Site) -> None:
    if "pending" in site.sample.hosts() and len(site.input.users) == 1:
        _add(matcher, site.input, may_be_stem=True)
    if site.hosts & {"pending", "excites"} and (reader := matcher.only_reader(site.nodes[-1])):
        _add(matcher, reader, may_be_stem=False)


def _add(matcher: Matcher, node: Node, may_be_stem: bool) -> None:
    def is_stem(window: Window) -> bool:
        is_small = max(window.filter) <= _MOST_STEM_FILTER and window.padding < min(window.filter)
        has_few = window.groups == 1 and window.inputs <= kernels.MOST_STEM_CHANNELS
        return may_be_stem and has_few and is_small

    def is_wanted(window: Window) -> bool:
        sides = window.inputs, window.outputs
        fits = (
            window.stride <= kernels.MOST_STRIDE
            and 1 < min(sides) <= max(sides) <= kernels.MOST_SIDE
        )
        return fits and (window.is_pointwise or is_stem(window))

    product = (
        None if node in matcher.owners else matcher.product_of(node, is_wanted, in_16_bits=True)
    )
    if product and product.bias is None and product.device.type == pointwise.DEVICE:
        record = pointwise.Pointwise if product.window.is_pointwise else pointwise.Stem
        fields = product.fields() | {"is_replayed": product.is_replayed}
        matcher.add(Site(record(), None, product.input, [node], fields))
