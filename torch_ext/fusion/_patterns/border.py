"""padding with zeros -> step that pads for itself"""

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_ext.fusion._calls import bind, is_call
from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    pad = site.input
    if (
        "border" not in site.hosts
        or len(pad.users) > 1
        or not is_call(pad, (F.pad, torch._C._nn.pad))
    ):
        return
    given = bind(pad, {"pad": None, "mode": "constant", "value": None})
    if given is None or given["mode"] != "constant" or given["value"] not in (None, 0):
        return
    if isinstance(input := pad.args[0], Node) and matcher.absorb(site, [pad]):
        site.input, site.changes["border"] = input, (given["pad"], "constant")
        site.changes["may_keep_input"] = matcher.is_fresh(input)
        site.hosts -= {"prologue"}  # it may have to pad its run's input after all
