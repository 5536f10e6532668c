"""Functions with the arguments, defaults and results of their torch.nn.functional namesakes."""

from torch_ext.ops.batch_norm import batch_norm
from torch_ext.ops.depthwise import depthwise_conv2d

__all__ = ["batch_norm", "depthwise_conv2d"]
