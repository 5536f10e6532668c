"""Norms over each image's pixels, with an activation."""

from typing import Any

import torch

from torch_ext._ops.activation import activation_code
from torch_ext._ops.group_norm import GroupNorm as GroupNormStep
from torch_ext._ops.group_norm import InstanceNorm
from torch_ext.nn._converted import ActivatedLayer


class ActivatedNorm(ActivatedLayer):
    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        activation_code(f"nn.{type(self).__name__}", activation)
        self.activation, self.negative_slope = activation, negative_slope


class GroupNorm(ActivatedNorm, torch.nn.GroupNorm, record=GroupNormStep, converts=False):
    """`torch.nn.GroupNorm` of (N, C, ...), then `activation`.

    Unlike stock's, the result keeps a channels-last input's format.

    Args:
        *args, **kwargs: the stock layer's: `num_groups`, `num_channels`, `eps` and `affine`.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
    """


class InstanceNorm1d(ActivatedNorm, torch.nn.InstanceNorm1d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm1d` of (N, C, L) or (C, L), then `activation`.

    It takes the stock layer's arguments, and those that our `GroupNorm` adds.
    """


class InstanceNorm2d(ActivatedNorm, torch.nn.InstanceNorm2d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm2d` of (N, C, H, W) or (C, H, W), then `activation`.

    It takes the stock layer's arguments, and those that our `GroupNorm` adds.
    """


class InstanceNorm3d(ActivatedNorm, torch.nn.InstanceNorm3d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm3d` of (N, C, D, H, W) or (C, D, H, W), then `activation`.

    It takes the stock layer's arguments, and those that our `GroupNorm` adds.
    """
