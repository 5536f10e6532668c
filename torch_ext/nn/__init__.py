"""Layers whose parameters and state dicts are those of their torch.nn counterparts."""

from torch_ext.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from torch_ext.nn.depthwise import (
    DepthwiseConv1d,
    DepthwiseConv2d,
    DepthwiseConv2dGLU,
    DepthwiseConv3d,
)
from torch_ext.nn.group_norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from torch_ext.nn.layer_norm import GlobalResponseNorm, LayerNorm, RMSNorm
from torch_ext.nn.pool import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool2d,
)
from torch_ext.nn.squeeze_excite import SqueezeExcite

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "DepthwiseConv2dGLU",
    "DepthwiseConv3d",
    "GlobalResponseNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "MaxPool2d",
    "RMSNorm",
    "SqueezeExcite",
    "SyncBatchNorm",
]
