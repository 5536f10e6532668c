"""Batch norm layers, fused with a residual and an activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from torch_ext._ops.activation import activation_code, describe_activation
from torch_ext._ops.batch_norm import Norm
from torch_ext._ops.run import call
from torch_ext.nn._converted import Default, Layer


class SyncSurvivor(torch.nn.Module):
    """A child that keeps its parent's activation through `convert_sync_batchnorm`.

    That function builds a stock layer and copies the children over, which would silently drop a
    fused activation. When it adds this child, the hook below gives the new layer `sync_class()`.
    """

    def sync_class(self) -> type[torch.nn.SyncBatchNorm]:
        return SyncBatchNorm


def _restore_activation(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(child, SyncSurvivor) and type(parent) is torch.nn.SyncBatchNorm:
        parent.__class__ = child.sync_class()


torch.nn.modules.module.register_module_module_registration_hook(_restore_activation)


class FusedActivation(SyncSurvivor):
    """Names the activation that its parent applies."""

    def __init__(self, name: str, negative_slope: float) -> None:
        super().__init__()
        self.name = name
        self.negative_slope = negative_slope

    def extra_repr(self) -> str:
        return describe_activation(self.name, self.negative_slope).removeprefix(", ")


class _Fused(Layer, _BatchNorm):
    """Takes the stock layer's arguments, and `activation` and `negative_slope` as keywords."""

    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        activation_code(f"nn.{type(self).__name__}", activation)
        super().__init__(*args, **kwargs)
        if activation is not None:
            self._fused = FusedActivation(activation, negative_slope)

    activation = Default(lambda layer: getattr(layer._modules.get("_fused"), "name", None))

    def _own_step(self) -> Norm:
        step, fused = Norm.from_layer(self), self._modules.get("_fused")
        if isinstance(fused, FusedActivation):
            step.activation, step.negative_slope = fused.name, fused.negative_slope
        return step

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns `activation(norm(input) + residual)`."""
        if residual is None:
            return super().forward(input)
        step = self._own_step()
        step.residual = residual
        return call(input, step)


class BatchNorm1d(_Fused, torch.nn.BatchNorm1d, record=Norm):
    """`torch.nn.BatchNorm1d` of (N, C) or (N, C, L), then an optional residual and `activation`.

    It takes the stock layer's arguments. The others, and the call, are those of our `BatchNorm2d`.
    """


class BatchNorm2d(_Fused, torch.nn.BatchNorm2d, record=Norm):
    """`torch.nn.BatchNorm2d` of (N, C, H, W), then an optional residual and `activation`.

    `layer(input, residual=None)` is `activation(norm(input) + residual)`.
    It keeps the input's memory format.

    Args:
        *args, **kwargs: the stock layer's: `num_features`, `eps`, `momentum`, `affine` and so on.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
    """


class BatchNorm3d(_Fused, torch.nn.BatchNorm3d, record=Norm):
    """`torch.nn.BatchNorm3d` of (N, C, D, H, W), then an optional residual and `activation`.

    It takes the stock layer's arguments. The others, and the call, are those of our `BatchNorm2d`.
    """


class SyncBatchNorm(_Fused, torch.nn.SyncBatchNorm, record=Norm):
    """`torch.nn.SyncBatchNorm` of (N, C, ...), then an optional residual and `activation`.

    It takes the stock layer's arguments. The others, and the call, are those of our `BatchNorm2d`.
    It runs on CPUs too, and the ranks' batches may be uneven or empty.
    """
