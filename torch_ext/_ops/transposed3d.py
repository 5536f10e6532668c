"""The transposed depthwise convolution with which networks of volumes upsample.

It is a convolution's input gradient, so it runs on that one's kernels, the other way round.
"""

import copy
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import depthwise_kernels as kernels
from torch_ext._ops import dispatch, layout
from torch_ext._ops.depthwise import cast_arguments
from torch_ext._ops.op import Flow, Kept, Step, Tensors

_FILTERS = (1, 3, 3, 3), (1, 5, 5, 5)
_STRIDES = (1, 1, 1), (1, 2, 2), (2, 2, 2)
_MOST_VOXELS = 2**30 - 1


@dataclasses.dataclass(eq=False)
class Transposed3d(Step):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    output_padding: Any
    groups: int
    dilation: Any

    name = "conv_transpose3d"
    differentiable = "weight", "bias"
    unbatched_rank = 4
    layers = (torch.nn.ConvTranspose3d,)
    functions: ClassVar = {
        torch.conv_transpose3d: dict(
            weight=None, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
        )
    }

    def __post_init__(self) -> None:
        options = self.stride, self.padding, self.output_padding, self.dilation
        self.stride, self.padding, self.output_padding, self.dilation = (
            tuple(one) if isinstance(one, (tuple, list)) else (one,) * 3 for one in options
        )

    def accepts(self, input: Tensor | None) -> bool:
        """Only where the tuned kernels take it."""
        channels, *taps = self.weight.shape
        stride, padding, extra = self.stride, self.padding, self.output_padding
        if not all(type(size) is int for size in (channels, *taps, *stride, *padding, *extra)):
            return False
        return (
            self.groups == channels > 1
            and (tuple(taps) in _FILTERS and stride in _STRIDES and self.dilation == (1, 1, 1))
            and len(padding) == len(extra) == 3
            and all(0 <= 2 * pad < taps[1] for pad in padding)
            and all(0 <= one < step for one, step in zip(extra, stride, strict=True))
        )

    def takes(self, input: Tensor) -> bool:
        """Stock says what is wrong with any other."""
        if input.dim() != 5 or input.size(1) != self.groups or input.numel() == 0:
            return False
        casts = dispatch.AUTOCAST_SOURCES if dispatch.autocast_dtype(input) else ()
        return (
            input.is_floating_point()
            and dispatch.are_ordinary(input, self.weight, self.bias)
            and math.prod(self.result_sizes(input.shape)[2:]) <= _MOST_VOXELS
            and all(
                one.dtype is input.dtype or (one.dtype in casts and input.dtype in casts)
                for one in self.tensors()
                if one is not None
            )
        )

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        axes = zip(sizes[2:], self.stride, self.padding, self.output_padding, strict=False)
        volume = (
            (size - 1) * step - 2 * pad + self.weight.size(2) + more
            for size, step, pad, more in axes
        )
        return *sizes[:2], *volume

    def reference(self, input: Tensor) -> Tensor:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose3d(input, self.weight, self.bias, *options)

    def cast(self, input: Tensor) -> Tensor:
        input, self.weight, self.bias = cast_arguments(self.name, input, self.weight, self.bias)
        return input

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, sides = flow.tensor, (pad for pad in self.padding for _ in range(2))
        self.window = *self.stride, *sides, *self.dilation
        sizes = self.result_sizes(input.shape)
        flow.tensor = kernels.transposed_3d(input, self.weight, self.window, sizes)
        if self.bias is not None:
            flow.tensor += self.bias.to(input.dtype)[:, None, None, None]
        return input, self.weight, self.bias

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, bias), gradient = kept, flow.tensor
        if needs[0]:
            flow.tensor = kernels.forward_3d(gradient, weight, None, self.window)
        _, grad_weight, _ = kernels.backward_3d(
            input, gradient, weight, None, self.window, False, needs[1], False
        )
        return grad_weight, gradient.sum((0, 2, 3, 4), dtype=bias.dtype) if needs[2] else None

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        if not layer.groups == layer.in_channels > 1:
            return "it is not depthwise"
        if layer.padding_mode != "zeros" or "_output_padding" in vars(layer):
            return "its padding was changed"
        return None if cls.from_layer(layer).accepts(None) else "no tuned kernel takes its filter"

    @classmethod
    def from_layer(cls, layer: Any) -> "Transposed3d":
        options = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
        return cls(*dispatch.weight_and_bias(layer), *options)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    def has_usual_strides(self, input: Tensor) -> bool:
        is_first = input.dim() == 5 and input.is_contiguous()
        return is_first and 1 not in (input.stride(1), self.weight.stride(1))

    def probe(self) -> tuple[Step, Hashable]:
        return copy.copy(self), layout.order_of(self.weight)
