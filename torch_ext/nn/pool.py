"""Pooling layers."""

import torch

from torch_ext._ops.avg_pool import Pool
from torch_ext._ops.max_pool import MaxPool
from torch_ext._ops.op import Step
from torch_ext.nn._converted import Layer


class AvgPool1d(Layer, torch.nn.AvgPool1d, record=Pool):
    """`torch.nn.AvgPool1d`: the mean of each window of (N, C, L) or (C, L).

    `stride` is the kernel size unless given. The result keeps the input's memory format.
    """


class AvgPool2d(Layer, torch.nn.AvgPool2d, record=Pool):
    """`torch.nn.AvgPool2d`: the mean of each window of (N, C, H, W) or (C, H, W).

    `stride` is the kernel size unless given. The result keeps the input's memory format.
    """


class AvgPool3d(Layer, torch.nn.AvgPool3d, record=Pool, converts=False):
    """`torch.nn.AvgPool3d`: the mean of each window of (N, C, D, H, W) or (C, D, H, W).

    `stride` is the kernel size unless given. The result keeps the input's memory format.
    """


class AdaptiveAvgPool1d(Layer, torch.nn.AdaptiveAvgPool1d, record=Pool):
    """`torch.nn.AdaptiveAvgPool1d`: (N, C, L) or (C, L) averaged to `output_size`.

    The result keeps the input's memory format.
    """


class AdaptiveAvgPool2d(Layer, torch.nn.AdaptiveAvgPool2d, record=Pool):
    """`torch.nn.AdaptiveAvgPool2d`: (N, C, H, W) or (C, H, W) averaged to `output_size`.

    A size of None is the input's. The result keeps the input's memory format.
    """


class AdaptiveAvgPool3d(Layer, torch.nn.AdaptiveAvgPool3d, record=Pool, converts=False):
    """`torch.nn.AdaptiveAvgPool3d`: (N, C, D, H, W) or (C, D, H, W) averaged to `output_size`.

    A size of None is the input's. The result keeps the input's memory format.
    """


class MaxPool2d(Layer, torch.nn.MaxPool2d, record=MaxPool, converts=False):
    """`torch.nn.MaxPool2d`: the largest value in each window of (N, C, H, W) or (C, H, W).

    `return_indices` must be False. Backward keeps a byte an output, where stock keeps eight
    and the input.
    """

    def _own_step(self) -> Step:
        if self.return_indices:
            raise ValueError(
                "torch_ext.nn.MaxPool2d: expected return_indices=False, got True; "
                "use torch.nn.MaxPool2d for the indices"
            )
        return super()._own_step()
