"""Average pooling layers."""

import torch

from torch_ext._ops.avg_pool import Pool
from torch_ext.nn._converted import Layer


class AvgPool1d(Layer, torch.nn.AvgPool1d, record=Pool):
    """`torch.nn.AvgPool1d`."""


class AvgPool2d(Layer, torch.nn.AvgPool2d, record=Pool):
    """`torch.nn.AvgPool2d`."""


class AdaptiveAvgPool1d(Layer, torch.nn.AdaptiveAvgPool1d, record=Pool):
    """`torch.nn.AdaptiveAvgPool1d`."""


class AdaptiveAvgPool2d(Layer, torch.nn.AdaptiveAvgPool2d, record=Pool):
    """`torch.nn.AdaptiveAvgPool2d`."""
