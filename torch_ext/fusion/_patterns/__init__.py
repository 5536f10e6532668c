"""A file for each way in which a step can take on the calls around it."""

from collections.abc import Sequence

from torch_ext.fusion._matcher import Matcher, Site
from torch_ext.fusion._patterns import activation, batch_counter, gated_conv, pending_norm, residual

# Each is tried on every site before the next is on any.
_PATTERNS = batch_counter, gated_conv, residual, activation, pending_norm


def match(matcher: Matcher) -> Sequence[Sequence[Site]]:
    for pattern in _PATTERNS:
        for site in matcher.sites:
            pattern.extend(matcher, site)
    return matcher.runs()
