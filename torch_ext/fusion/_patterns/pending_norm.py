"""norm or gate -> step that applies it as it loads, and step -> norm that it measures or folds"""

from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    if (before := matcher.site_before(site)) is None:
        return
    is_prologue = "pending" in before.hosts and "prologue" in site.hosts
    is_gated = "excites" in before.hosts and "excited" in site.hosts
    own = site.sample.hosts() if "summing" in before.hosts else site.hosts
    is_epilogue = "epilogue" in before.hosts and "pending" in own
    if (is_prologue or is_gated or is_epilogue) and matcher.can_join([*before.run, site]):
        site.before = before
