"""Depthwise convolution layers."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext.ops.activation import activation_code, describe_activation
from torch_ext.ops.depthwise import depthwise_conv2d, try_shortcut


class DepthwiseConv2d(torch.nn.Conv2d):
    """`Conv2d(channels, channels * multiplier, ..., groups=channels)`, then `activation`."""

    # Defaults for layers that `accelerate` converted, which never ran this __init__.
    activation: str | None = None
    negative_slope: float = 0.01

    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        *,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        multiplier: int = 1,
        activation: str | None = None,
        negative_slope: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        activation_code("nn.DepthwiseConv2d", activation)
        for name, value in (("channels", channels), ("multiplier", multiplier)):
            if value < 1:
                raise ValueError(
                    f"torch_ext.nn.DepthwiseConv2d: expected {name} of 1 or more, got {value}"
                )
        super().__init__(
            channels,
            channels * multiplier,
            kernel_size,
            stride,
            padding,
            dilation,
            groups=channels,
            bias=bias,
            padding_mode=padding_mode,
            device=device,
            dtype=dtype,
        )
        self.activation = activation
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        if (output := try_shortcut(self, input)) is not None:
            return output
        # The function would take half the channels for a multiplier of two.
        if isinstance(input, Tensor) and input.dim() > 2 and input.shape[-3] != self.in_channels:
            raise RuntimeError(
                f"torch_ext.nn.DepthwiseConv2d: expected input with {self.in_channels} channels, "
                f"got shape {list(input.shape)}"
            )
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0, 0)
        return depthwise_conv2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            activation=self.activation,
            negative_slope=self.negative_slope,
        )

    def extra_repr(self) -> str:
        stock: str = super().extra_repr()
        return stock + describe_activation(self.activation, self.negative_slope)
