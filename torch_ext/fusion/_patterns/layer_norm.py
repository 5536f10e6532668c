"""[depthwise ->] [channels moved last ->] layer norm [-> channels moved back]"""

from torch.fx import Node

from torch_ext._ops import layout
from torch_ext._ops.depthwise import Depthwise
from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    if "permutes" not in site.hosts:
        return
    node = site.input
    is_moved = len(node.users) == 1 and matcher.permutation_of(node) == layout.TO_ROWS
    if is_moved and isinstance(image := node.args[0], Node) and matcher.absorb(site, [node]):
        site.input, site.changes["from_image"] = image, True
        _follow_depthwise(matcher, site)
    reader = matcher.only_reader(site.nodes[-1])
    if reader and matcher.permutation_of(reader) == layout.TO_IMAGE:
        site.changes["to_image"] = matcher.absorb(site, [reader])


def _follow_depthwise(matcher: Matcher, site: Site) -> None:
    before = matcher.site_before(site)
    is_bare = before and before.record is Depthwise and not before.before
    if before and is_bare and "epilogue" in before.hosts and matcher.can_join([before, site]):
        site.before = before
