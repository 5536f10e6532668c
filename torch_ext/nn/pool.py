"""Pooling layers."""

import torch

from torch_ext._ops.avg_pool import Pool
from torch_ext._ops.max_pool import MaxPool
from torch_ext._ops.op import Step
from torch_ext.nn._converted import Layer


class AvgPool1d(Layer, torch.nn.AvgPool1d, record=Pool):
    """`torch.nn.AvgPool1d`."""


class AvgPool2d(Layer, torch.nn.AvgPool2d, record=Pool):
    """`torch.nn.AvgPool2d`."""


class AvgPool3d(Layer, torch.nn.AvgPool3d, record=Pool, converts=False):
    """`torch.nn.AvgPool3d`."""


class AdaptiveAvgPool1d(Layer, torch.nn.AdaptiveAvgPool1d, record=Pool):
    """`torch.nn.AdaptiveAvgPool1d`."""


class AdaptiveAvgPool2d(Layer, torch.nn.AdaptiveAvgPool2d, record=Pool):
    """`torch.nn.AdaptiveAvgPool2d`."""


class AdaptiveAvgPool3d(Layer, torch.nn.AdaptiveAvgPool3d, record=Pool, converts=False):
    """`torch.nn.AdaptiveAvgPool3d`."""


class MaxPool2d(Layer, torch.nn.MaxPool2d, record=MaxPool, converts=False):
    """`torch.nn.MaxPool2d`, without `return_indices`."""

    def _own_step(self) -> Step:
        if self.return_indices:
            raise ValueError(
                "torch_ext.nn.MaxPool2d: expected return_indices=False, got True; "
                "use torch.nn.MaxPool2d for the indices"
            )
        return super()._own_step()
