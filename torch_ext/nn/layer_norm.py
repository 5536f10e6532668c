"""Norms that measure each sample alone."""

import torch

from torch_ext._ops.layer_norm import LayerNorm as LayerNormStep
from torch_ext._ops.layer_norm import RmsNorm
from torch_ext._ops.op import Step
from torch_ext._ops.response_norm import Response
from torch_ext.nn._converted import Layer


class _AlongDim(Layer):
    dim: int | None

    def _own_step(self) -> Step:
        step = super()._own_step()
        vars(step)["dim"] = self.dim
        return step

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.dim is None else f", dim={self.dim}")


class LayerNorm(_AlongDim, torch.nn.LayerNorm, record=LayerNormStep, converts=False):
    """`torch.nn.LayerNorm`, of an input with any strides.

    Args:
        dim: where `normalized_shape` begins among the input's dimensions, if not at the end. With
            `dim=1`, it normalises the channels of (N, C, H, W) in either memory format.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.dim = dim


class RMSNorm(_AlongDim, torch.nn.RMSNorm, record=RmsNorm, converts=False):
    """`torch.nn.RMSNorm`, of an input with any strides.

    Args:
        eps: by default the machine epsilon, as in stock.
        dim: as in our `LayerNorm`, so that `dim=1` normalises an image's channels.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.dim = dim


class GlobalResponseNorm(Layer, torch.nn.Module, record=Response, converts=False):
    """ConvNeXt V2's response norm of (N, C, H, W), with the state dict of timm's namesake.

    See `functional.global_response_norm`. Both parameters begin at zero, so it begins as the
    identity. An (N, H, W, C) tensor goes in as `x.permute(0, 3, 1, 2)`.
    """

    def __init__(
        self,
        channels: int,
        eps: float = 1e-6,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
