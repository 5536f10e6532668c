"""Depthwise convolution of volumes. It has the arguments of that of images, and fuses nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ext._ops import depthwise, dispatch
from torch_ext._ops import depthwise_kernels as kernels
from torch_ext._ops.activation import activation_backward, activation_forward
from torch_ext._ops.arguments import Size
from torch_ext._ops.op import Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call


def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv3d(input, weight, bias, stride, padding, dilation, groups=C))`.

    As `depthwise_conv2d`, for an input of (N, C, D, H, W) or (C, D, H, W) and a weight of
    (C * multiplier, 1, kD, kH, kW). `activation` and `out` each take a pass of their own.
    """
    step = Depthwise3d(3, weight, bias, stride, padding, dilation, activation, negative_slope)
    return call(input, step, out)


class Depthwise3d(depthwise.Depthwise):
    layers = (torch.nn.Conv3d,)  # type: ignore[assignment]
    pins_layout = False  # Inductor changes that of images only

    def _takes_border(self, input: Tensor, sides: Sequence[int], mode: str) -> bool:
        return False

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input = flow.tensor
        self._expect_channels(input)
        output = flow.tensor = kernels.forward_3d(input, self.weight, self.bias, self.window)
        if self.code:
            flow.tensor = activation_forward(output, self.code, self.negative_slope)
        return input, self.weight, self.bias, output if self.code else None

    def forward_into(self, input: Tensor, out: Tensor) -> None:
        self.forward(flow := Flow(input, False), None)
        dispatch.copy_to_out(self.name, flow.tensor, out)

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (*convolution, output), gradient = kept, flow.tensor
        if output is not None:
            gradient = activation_backward(gradient, output, self.code, self.negative_slope)
        flow.tensor, *found = kernels.backward_3d(gradient, *convolution, self.window, *needs)
        return tuple(found)

    def hosts(self) -> frozenset[Part]:
        return frozenset()

    def has_usual_strides(self, input: Tensor) -> bool:
        return input.is_contiguous() and self.weight.stride(1) != 1  # or it is channels-last


Depthwise3d.functions = {
    torch.conv3d: depthwise.STOCK_DEFAULTS,
    depthwise.declare(3, Depthwise3d): depthwise.OWN_DEFAULTS,
}
