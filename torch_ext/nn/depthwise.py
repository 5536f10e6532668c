"""Depthwise convolution layers."""

from typing import Any, Literal

import torch
from torch import Tensor

from torch_ext._ops.activation import activation_code, describe_activation
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.depthwise3d import Depthwise3d
from torch_ext._ops.depthwise_glu import depthwise_conv2d_glu
from torch_ext._ops.op import Step
from torch_ext.nn._converted import Default, Layer


class _Depthwise(Layer, torch.nn.modules.conv._ConvNd):
    # A converted layer applies no activation, whatever it holds by these names.
    activation: Any = Default(lambda _: None)
    negative_slope: Any = Default(lambda _: 0.01)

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

    def _own_step(self) -> Step:
        step = super()._own_step()
        vars(step).update(activation=self.activation, negative_slope=self.negative_slope)
        return step

    def extra_repr(self) -> str:
        stock: str = super().extra_repr()
        if self._is_converted:
            return stock
        return stock + describe_activation(self.activation, self.negative_slope)


class DepthwiseConv1d(_Depthwise, torch.nn.Conv1d, record=Depthwise):
    """`Conv1d(channels, channels * multiplier, ..., groups=channels)`, then `activation`.

    `padding` may also be "causal".
    """


class DepthwiseConv2d(_Depthwise, torch.nn.Conv2d, record=Depthwise):
    """`Conv2d(channels, channels * multiplier, ..., groups=channels)`, then `activation`."""


class DepthwiseConv3d(_Depthwise, torch.nn.Conv3d, record=Depthwise3d, converts=False):
    """`Conv3d(channels, channels * multiplier, ..., groups=channels)`, then `activation`."""


class DepthwiseConv2dGLU(torch.nn.Conv2d):
    """`depthwise_conv2d_glu`, with the state dict of a depthwise `Conv2d` of `channels`."""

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
