"""norm -> linear layer or dense convolution, which under autocast rounds it at once"""

from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    reader = matcher.only_reader(site.nodes[-1]) if "rounds" in site.hosts else None
    product = reader and matcher.product_of(reader, lambda _: True, may_be_linear=True)
    if (
        reader
        and product
        and product.input is site.nodes[-1]
        and matcher.can_join([site], [reader])
    ):
        site.changes["rounds"] = True
        if "reader" in site.hosts and product.weight.op == "placeholder":
            site.changes["readers_weight"] = product.weight
