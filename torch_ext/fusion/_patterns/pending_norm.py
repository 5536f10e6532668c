"""norm -> step that applies it as it loads, and step -> norm that it measures or folds"""

from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    before = matcher.owners.get(site.input)
    if before is None or site.input is not before.nodes[-1]:
        return
    if not site.input.users.keys() <= set(site.nodes):
        return
    # A residual is checked against the run's input, so no step before it may change the shape.
    if site.sum and (site.sum.residual is site.input or before.before):
        return
    is_prologue = "pending" in before.hosts and "prologue" in site.hosts
    is_epilogue = "epilogue" in before.hosts and "pending" in site.hosts
    if (is_prologue or is_epilogue) and matcher.can_join([*before.run, site]):
        site.before = before
