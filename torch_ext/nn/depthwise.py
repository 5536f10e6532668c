"""Depthwise convolution layers."""

from typing import Any, Literal

import torch
from torch import Tensor

from torch_ext._ops.activation import activation_code
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.depthwise3d import Depthwise3d
from torch_ext._ops.depthwise_glu import depthwise_conv2d_glu
from torch_ext.nn._converted import ActivatedLayer


class _Depthwise(ActivatedLayer, torch.nn.modules.conv._ConvNd):
    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] | str = 0,
        dilation: int | tuple[int, ...] = 1,
        *,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        multiplier: int = 1,
        activation: str | None = None,
        negative_slope: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layer = f"nn.{type(self).__name__}"
        activation_code(layer, activation)
        for name, value in (("channels", channels), ("multiplier", multiplier)):
            if value < 1:
                raise ValueError(f"torch_ext.{layer}: expected {name} of 1 or more, got {value}")
        is_causal = padding == "causal" and isinstance(self, torch.nn.Conv1d)
        initialize_stock_layer: Any = super().__init__
        initialize_stock_layer(
            channels,
            channels * multiplier,
            kernel_size,
            stride,
            0 if is_causal else padding,
            dilation,
            groups=channels,
            bias=bias,
            padding_mode=padding_mode,
            device=device,
            dtype=dtype,
        )
        if is_causal:
            self.padding = "causal"
            self._reversed_padding_repeated_twice = [
                self.dilation[0] * (self.kernel_size[0] - 1),
                0,
            ]
        self.activation = activation
        self.negative_slope = negative_slope

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "activation" not in state:  # 0.1 marked its converted layers in no other way
            self._is_converted = True


class DepthwiseConv1d(_Depthwise, torch.nn.Conv1d, record=Depthwise):
    """`Conv1d(channels, channels * multiplier, ..., groups=channels)`, then `activation`.

    As `DepthwiseConv2d`, for (N, C, L) or (C, L). `padding` may also be "causal": all of it goes
    before the sequence. A (B, L, C) tensor goes in as `x.transpose(1, 2)`, with no copy.
    """


class DepthwiseConv2d(_Depthwise, torch.nn.Conv2d, record=Depthwise):
    """`Conv2d(channels, channels * multiplier, ..., groups=channels)`, then `activation`.

    The input is (N, C, H, W) or (C, H, W), and the result keeps its memory format.

    Args:
        channels: of the input.
        kernel_size, stride, dilation: one number, or one each for height and width.
        padding: likewise, or "same" or "valid".
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        multiplier: filters for each channel.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
    """


class DepthwiseConv3d(_Depthwise, torch.nn.Conv3d, record=Depthwise3d, converts=False):
    """`Conv3d(channels, channels * multiplier, ..., groups=channels)`, then `activation`.

    As `DepthwiseConv2d`, for (N, C, D, H, W) or (C, D, H, W).
    """


class DepthwiseConv2dGLU(torch.nn.Conv2d):
    """`input_activation`, a depthwise 3x3 `Conv2d`, and `values * gate(gates)`, in one kernel.

    It has that convolution's state dict. The result of (N, C, H, W) has C / 2 channels.

    Args:
        channels: of the input; an even number.
        kernel_size: only 3.
        input_activation, gate: any activation that `DepthwiseConv2d` takes.
        interleaved: whether the values are the even channels, rather than the first half.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, int] = 3,
        padding: int | tuple[int, int] | str = 1,
        *,
        bias: bool = True,
        input_activation: str | None = None,
        gate: str | None = "silu",
        interleaved: bool = False,
        negative_slope: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layer = "nn.DepthwiseConv2dGLU"
        activation_code(layer, input_activation, "input_activation")
        activation_code(layer, gate, "gate")
        if channels < 2 or channels % 2:
            raise ValueError(
                f"torch_ext.{layer}: expected an even number of channels, got {channels}"
            )
        if kernel_size not in (3, (3, 3), [3, 3]):
            raise ValueError(f"torch_ext.{layer}: expected kernel_size 3, got {kernel_size}")
        super().__init__(
            channels,
            channels,
            3,
            1,
            padding,
            groups=channels,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.input_activation = input_activation
        self.gate = gate
        self.interleaved = interleaved
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return depthwise_conv2d_glu(
            input,
            self.weight,
            self.bias,
            self.padding,
            input_activation=self.input_activation,
            gate=self.gate,
            interleaved=self.interleaved,
            negative_slope=self.negative_slope,
        )

    def extra_repr(self) -> str:
        stock: str = super().extra_repr()
        names = "input_activation", "gate", "interleaved"
        return ", ".join([stock, *(f"{name}={getattr(self, name)!r}" for name in names)])
