"""Batch norm layers, fused with a residual and an activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from torch_ext._library import covers
from torch_ext._ops import collectives, dispatch
from torch_ext._ops.activation import activation_code, describe_activation, stock_activation
from torch_ext._ops.batch_norm import layer_batch_norm
from torch_ext.nn._converted import Default, is_patched

_BUFFERS, _PARAMETERS = {"running_mean", "running_var", "num_batches_tracked"}, {"weight", "bias"}


def read_layer(
    layer: _BatchNorm, activation: str | None, negative_slope: float, residual: Tensor | None = None
) -> tuple[Any, ...]:
    """Any stock norm layer's parameters, buffers and mode, as `layer_batch_norm` takes them."""
    # A module's `__getattr__` is slow enough to show in a small step, so its tables come first.
    buffers, parameters, momentum = layer._buffers, layer._parameters, layer.momentum
    if buffers.keys() == _BUFFERS and parameters.keys() == _PARAMETERS:
        mean, var = buffers["running_mean"], buffers["running_var"]
        counter, weight, bias = (
            buffers["num_batches_tracked"],
            parameters["weight"],
            parameters["bias"],
        )
    else:
        mean, var, weight, bias = layer.running_mean, layer.running_var, layer.weight, layer.bias
        counter = getattr(layer, "num_batches_tracked", None)
    uses_batch = layer.training or (mean is None and var is None)
    if not layer.training:
        counter = None
    elif not layer.track_running_stats:
        mean = var = counter = None
    if counter is None and momentum is None:
        momentum = 0.0
    group = None
    if layer.training and isinstance(layer, torch.nn.SyncBatchNorm):
        group = collectives.name_if_shared(layer.process_group)
    stock_arguments = mean, var, weight, bias, uses_batch, momentum, layer.eps
    return *stock_arguments, activation, negative_slope, residual, counter, group


def normalize(
    layer: _BatchNorm,
    input: Tensor,
    residual: Tensor | None,
    activation: str | None,
    negative_slope: float,
) -> Tensor:
    """Runs any stock norm layer through our operator."""
    if isinstance(input, Tensor):
        layer._check_input_dim(input)
    arguments = read_layer(layer, activation, negative_slope, residual)
    if arguments[-1] is not None and not dispatch.is_traced(input) and not covers(input):
        output = torch.nn.SyncBatchNorm.forward(layer, input)  # type: ignore[arg-type]
        output = output if residual is None else output + residual
        code = activation_code("nn.SyncBatchNorm", activation)
        return stock_activation(output, code, negative_slope)
    return layer_batch_norm(input, *arguments)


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


class _Fused(_BatchNorm):
    """Takes the stock layer's arguments, and `activation` and `negative_slope` as keywords."""

    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        activation_code(f"nn.{type(self).__name__}", activation)
        super().__init__(*args, **kwargs)
        if activation is not None:
            self._fused = FusedActivation(activation, negative_slope)

    activation = Default(lambda layer: layer._activation_and_slope()[0])
    _is_converted = False
    _stock: type

    def _activation_and_slope(self) -> tuple[str | None, float]:
        fused = self._modules.get("_fused")
        return (
            (fused.name, fused.negative_slope)
            if isinstance(fused, FusedActivation)
            else (None, 0.0)
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns `activation(norm(input) + residual)`."""
        if self._is_converted and residual is None and is_patched(self._stock):
            return super().forward(input)
        return normalize(self, input, residual, *self._activation_and_slope())


class BatchNorm1d(_Fused, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, then an optional residual and `activation`."""

    _stock = torch.nn.BatchNorm1d


class BatchNorm2d(_Fused, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, then an optional residual and `activation`."""

    _stock = torch.nn.BatchNorm2d


class BatchNorm3d(_Fused, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, then an optional residual and `activation`."""

    _stock = torch.nn.BatchNorm3d


class SyncBatchNorm(_Fused, torch.nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, then an optional residual and `activation`. Runs on CPUs too."""

    _stock = torch.nn.SyncBatchNorm
