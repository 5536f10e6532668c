"""The squeeze-excite layer."""

import torch

from torch_ext._ops.squeeze_excite import Excite, check_options
from torch_ext.nn._converted import Layer


class SqueezeExcite(Layer, torch.nn.Module, record=Excite, converts=False):
    """Scales each channel of (N, C, H, W) by a gate that two small layers make of the means.

    Its state dict is that of torchvision's `SqueezeExcitation` and timm's `SEModule`: `fc1` and
    `fc2` hold the parameters, and never run.

    Args:
        reduced_channels: between the two layers.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        gate: "sigmoid" or "hardsigmoid".
    """

    def __init__(
        self,
        channels: int,
        reduced_channels: int,
        *,
        bias: bool = True,
        activation: str | None = "relu",
        gate: str = "sigmoid",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(activation, gate)
        if min(channels, reduced_channels) < 1:
            raise ValueError(
                "torch_ext.nn.SqueezeExcite: expected positive channels and reduced_channels, "
                f"got {channels} and {reduced_channels}"
            )
        self.activation, self.gate = activation, gate
        self.fc1, self.fc2 = (
            torch.nn.Conv2d(a, b, 1, bias=bias, device=device, dtype=dtype)
            for a, b in ((channels, reduced_channels), (reduced_channels, channels))
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, gate={self.gate!r}"
