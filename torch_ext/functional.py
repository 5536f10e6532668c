"""The operators as functions. Namesakes of torch.nn.functional's take the same arguments."""

from torch_ext._ops.adamw import adamw_
from torch_ext._ops.avg_pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
)
from torch_ext._ops.batch_norm import batch_norm
from torch_ext._ops.depthwise import depthwise_conv1d, depthwise_conv2d
from torch_ext._ops.depthwise3d import depthwise_conv3d
from torch_ext._ops.depthwise_glu import depthwise_conv2d_glu
from torch_ext._ops.group_norm import group_norm, instance_norm
from torch_ext._ops.layer_norm import layer_norm, rms_norm
from torch_ext._ops.max_pool import max_pool2d
from torch_ext._ops.response_norm import global_response_norm
from torch_ext._ops.squeeze_excite import squeeze_excite

__all__ = [
    "adamw_",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "depthwise_conv2d_glu",
    "depthwise_conv3d",
    "global_response_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "max_pool2d",
    "rms_norm",
    "squeeze_excite",
]
