"""run -> dense convolution -> run that ends in a residual sum

Only such a block is joined. A plain chain would become one long run, which would free its saved
tensors late and keep DDP waiting for all its gradients.
"""

from torch_ext._ops import pointwise
from torch_ext._ops.dense import Dense
from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    while site.sum and _join_run_before(matcher, site):
        pass


def _join_run_before(matcher: Matcher, last: Site) -> bool:
    first = last.run[0]
    node = first.input
    if "pending" not in first.sample.hosts() or len(node.users) > 1 or node in matcher.owners:
        return False
    product = matcher.product_of(node, lambda _: True, in_16_bits=True)
    if product is None or product.bias is not None or product.device.type != pointwise.DEVICE:
        return False
    before = matcher.owners.get(product.input)
    if before is None or "pending" not in before.hosts or len(product.input.users) > 1:
        return False
    site = Site(Dense(), None, product.input, [node], product.fields())
    if not (matcher.can_join([*before.run, site, *last.run]) and matcher.add(site)):
        return False
    site.before, first.before = before, site
    return True
