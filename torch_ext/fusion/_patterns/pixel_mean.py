"""x.mean((2, 3)), outside squeeze-excite"""

from torch.fx import Node

from torch_ext._ops.avg_pool import PixelMean
from torch_ext.fusion._calls import pixel_mean_of
from torch_ext.fusion._matcher import Matcher, Site


def find(matcher: Matcher, node: Node) -> None:
    if (mean := pixel_mean_of(node)) and isinstance(input := node.args[0], Node):
        matcher.add(Site(PixelMean(), None, input, [node], mean._asdict()))
