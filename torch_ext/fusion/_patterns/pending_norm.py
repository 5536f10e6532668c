"""norm -> step that applies it as it loads, and step -> norm that it measures or folds"""

from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    before = matcher.owners.get(site.input)
    if before is None or site.input is not before.nodes[-1] or len(site.input.users) != 1:
        return
    is_prologue = "pending" in before.hosts and "prologue" in site.hosts
    is_epilogue = "epilogue" in before.hosts and "pending" in site.hosts
    if (is_prologue or is_epilogue) and matcher.can_join([*before.run, site]):
        site.before = before
