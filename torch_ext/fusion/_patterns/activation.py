"""step -> activation"""

from torch_ext.fusion._calls import activation_of
from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    reader = matcher.only_reader(site.nodes[-1]) if "activation" in site.hosts else None
    if reader and (activation := activation_of(reader)) and matcher.absorb(site, [reader]):
        site.changes |= {"activation": activation.name, "negative_slope": activation.negative_slope}
        site.hosts -= {"activation", "residual", "epilogue", "excites"}
