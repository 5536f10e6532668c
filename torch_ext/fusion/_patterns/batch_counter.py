"""num_batches_tracked.add_(1) -> batch_norm, as Dynamo traces a stock layer"""

import torch
import torch.nn.functional as F

from torch_ext.fusion._matcher import Matcher, Site


def extend(matcher: Matcher, site: Site) -> None:
    node = site.nodes[0].prev
    if site.nodes[0].target is not F.batch_norm or not site.sample.written():
        return
    if (node.op, node.target, node.args[1:]) != ("call_method", "add_", (1,)) or node.users:
        return
    counter = node.all_input_nodes[0].meta.get("example_value")
    is_counter = (
        isinstance(counter, torch.Tensor) and counter.dtype == torch.int64 and not counter.dim()
    )
    if is_counter and matcher.absorb(site, [node]):
        site.changes["num_batches_tracked"] = node.args[0]
