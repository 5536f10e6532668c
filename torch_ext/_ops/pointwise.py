"""A 1x1 convolution between a narrow tensor and a wide one, which hosts the wide one's norm.

It is only ever a step of a fused run on a GPU. Elsewhere cuDNN is as fast, and keeps the layer.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_ext._library import covers
from torch_ext._ops import dispatch
from torch_ext._ops.batch_norm import Norm, as_applied, take_pending
from torch_ext._ops.layout import empty_in_format, empty_with_strides_of
from torch_ext._ops.op import Fact, Flow, HostedNorm, Kept, Part, Step, Tensors

_OP = "pointwise_conv2d"
DEVICE = "cuda"

# As in csrc/pointwise/problem.h.
_MOST_NARROW, _MOST_WIDE, _CHUNK, _MOST_PIXELS = 64, 256, 8, 2**30 - 1

# Past this narrow side, a block has so many weights to load that it needs a large wide tensor. With
# a tiny one the step waits for the host, to which one run costs less than its parts.
_MOST_NARROW_AT_ANY_SIZE, _TINY, _LARGE = 32, 2**20, 2**23


def has_kernel(narrow: int, wide: int) -> bool:
    is_whole = narrow % _CHUNK == 0 and wide % _CHUNK == 0
    return bool(is_whole and 0 < narrow <= min(wide, _MOST_NARROW) and wide <= _MOST_WIDE)


@dataclasses.dataclass(eq=False)
class Pointwise(Step):
    """A pattern fills in the fields of a blank step."""

    weight: Any = None
    widens: bool = False

    name = _OP
    differentiable = ("weight",)
    is_optional = True

    prologue: Norm | None = dataclasses.field(default=None, init=False)

    def takes(self, input: Tensor) -> bool:
        """Of its run's input, whose dtype and format it will get."""
        weight, lower = self.weight, dispatch.autocast_dtype(input)
        is_master_copy = lower is not None and weight.dtype is torch.float32
        return (
            input.dtype in (torch.float16, torch.bfloat16)
            and lower in (None, input.dtype)
            and (is_master_copy or weight.dtype is input.dtype)
            and input.dim() == 4
            and input.is_contiguous(memory_format=torch.channels_last)
            and 0 < input.numel() <= _MOST_PIXELS * input.size(1)
            and input.device == weight.device
            and covers(input)
            and not (self.is_stand_in and self._loses_to_cudnn(input))
        )

    def _loses_to_cudnn(self, input: Tensor) -> bool:
        narrow, wide = sorted(self.weight.shape[:2])
        if narrow <= _MOST_NARROW_AT_ANY_SIZE:
            return False
        elements = input.numel() // input.size(1) * wide
        return type(elements) is int and _TINY <= elements < _LARGE  # a symbolic size may be any

    def reference(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight)

    def tensors(self) -> Tensors:
        return (self.weight,)

    def applies_norm(self, input: Tensor) -> bool:
        return not self.widens

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (self.prologue, norm) = flow.tensor, take_pending(flow)
        flow.tensor, moments = _forward(input, self.weight, self.widens, *norm)
        if self.widens and isinstance(following, Norm):
            flow.moments, following.can_defer = moments, True
        return input, self.weight

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        norm: HostedNorm = flow.unfinished or as_applied(self.prologue, before)
        given, flow.unfinished = flow.moments, None
        flow.tensor, grad_weight, moments = _backward(*kept, self.widens, *norm, flow.tensor, given)
        flow.is_finished = self.prologue is not None
        flow.moments = moments if flow.is_finished else None
        return (grad_weight,)

    def hosts(self) -> frozenset[Part]:
        return frozenset({"epilogue" if self.widens else "prologue"})

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.prologue is not None, "applies a norm"),
            Fact(self.widens, "measures for a norm"),
        )


def _fake_moments(weight: Tensor, widens: bool, is_wanted: bool) -> Tensor:
    return weight.new_empty((int(is_wanted), 3, weight.size(1 - widens)), dtype=torch.float64)


def _fake_forward(input: Tensor, weight: Tensor, widens: bool, *_: object) -> tuple[Tensor, Tensor]:
    output = empty_in_format(input, (input.size(0), weight.size(0), *input.shape[2:]), True)
    return output, _fake_moments(weight, widens, widens)


def _fake_backward(input: Tensor, weight: Tensor, widens: bool, *_: object) -> tuple[Tensor, ...]:
    gradients = empty_in_format(input, input.shape, True), empty_with_strides_of(weight)
    return *gradients, _fake_moments(weight, widens, not widens)


def _register_flops(op: object, products: int) -> None:
    @register_flop_formula(op)
    def count(input: Sequence[int], weight: Sequence[int], *_: object, **__: object) -> int:
        return products * 2 * math.prod(input) * weight[0]


_forward = dispatch.kernel_op(_OP, "_pointwise_forward", _fake_forward)
_backward = dispatch.kernel_op(_OP, "_pointwise_backward", _fake_backward)
_register_flops(torch.ops.torch_ext._pointwise_forward, 1)
_register_flops(torch.ops.torch_ext._pointwise_backward, 2)
