"""Norms over each image's pixels, with an activation."""

from typing import Any

import torch

from torch_ext._ops.activation import activation_code, describe_activation
from torch_ext._ops.group_norm import GroupNorm as GroupNormStep
from torch_ext._ops.group_norm import InstanceNorm
from torch_ext._ops.op import Step
from torch_ext.nn._converted import Layer


class ActivatedNorm(Layer):
    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        activation_code(f"nn.{type(self).__name__}", activation)
        self.activation, self.negative_slope = activation, negative_slope

    def _own_step(self) -> Step:
        step = super()._own_step()
        vars(step).update(activation=self.activation, negative_slope=self.negative_slope)
        return step

    def extra_repr(self) -> str:
        return super().extra_repr() + describe_activation(self.activation, self.negative_slope)


class GroupNorm(ActivatedNorm, torch.nn.GroupNorm, record=GroupNormStep, converts=False):
    """`torch.nn.GroupNorm` and then `activation`. The result keeps the input's memory format."""


class InstanceNorm1d(ActivatedNorm, torch.nn.InstanceNorm1d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm1d` and then `activation`."""


class InstanceNorm2d(ActivatedNorm, torch.nn.InstanceNorm2d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm2d` and then `activation`."""


class InstanceNorm3d(ActivatedNorm, torch.nn.InstanceNorm3d, record=InstanceNorm, converts=False):
    """`torch.nn.InstanceNorm3d` and then `activation`."""
