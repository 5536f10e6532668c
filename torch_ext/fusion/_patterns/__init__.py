"""A file for each way in which a step can take on the calls around it, or be found among them."""

from collections.abc import Sequence

from torch_ext.fusion._matcher import Matcher, Site
from torch_ext.fusion._patterns import (
    activation,
    batch_counter,
    biased,
    border,
    gated_conv,
    layer_norm,
    pending_norm,
    pixel_mean,
    pointwise,
    residual,
    residual_block,
    response_norm,
    rounded,
    squeeze_excite,
)

_FINDERS = squeeze_excite, pixel_mean, response_norm

# Each is tried on every site before the next is on any.
_PATTERNS = (
    batch_counter,
    gated_conv,
    residual,
    activation,
    border,
    pointwise,
    pending_norm,
    residual_block,
    layer_norm,
    rounded,
)


def match(matcher: Matcher) -> Sequence[Sequence[Site]]:
    for finder in _FINDERS:
        for node in matcher.graph.nodes:
            finder.find(matcher, node)
    for pattern in _PATTERNS:
        for site in list(matcher.sites):
            pattern.extend(matcher, site)
    biased.find_all(matcher)
    return matcher.runs()
