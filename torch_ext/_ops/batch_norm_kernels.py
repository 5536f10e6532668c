"""Batch norm's kernel ops, with their fakes."""

import math

import torch
from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext._ops.layout import empty_in_format_of, is_channels_last

_OP = "batch_norm"

# The bits of the backward op's `needs`.
INPUT, RESIDUAL, WEIGHT, BIAS, MOMENTS = 1, 2, 4, 8, 16


def _mask_bytes(input: Tensor) -> int:
    """The rule of Problem::mask_bytes in csrc/batch_norm/problem.h."""
    batch, channels, plane = input.size(0), input.size(1), math.prod(input.shape[2:])
    if is_channels_last(input) or plane <= 1:
        return batch * plane * ((channels + 7) // 8) + 4
    return batch * channels * (plane // 8 + 2) + 4


def _fake_statistics(input: Tensor, *_: object) -> Tensor:
    torch._check(
        input.dim() > 1,
        lambda: f"torch_ext.{_OP}: expected input of shape [N, C, ...], got {list(input.shape)}",
    )
    return input.new_empty((2, input.size(1)), dtype=dispatch.accumulator_of(input.dtype))


def _fake_forward(input: Tensor, *others: object) -> tuple[Tensor | None, ...]:
    statistics, wants_mask = _fake_statistics(input), others[-1]
    return (
        empty_in_format_of(input, input.shape),
        statistics,
        input.new_empty(_mask_bytes(input) if wants_mask else 0, dtype=torch.uint8),
    )


def fake_moments(input: Tensor, sets: int = 1, channels: int | None = None) -> Tensor:
    channels = input.size(1) if channels is None else channels
    return input.new_empty((sets, 3, channels), dtype=torch.float64)


def _fake_backward(
    grad_output: Tensor, input: Tensor, residual: object, weight: Tensor, bias: Tensor, *others: int
) -> tuple[Tensor | None, ...]:
    needs = others[-1]
    return (
        empty_in_format_of(input, input.shape) if needs & INPUT else None,
        empty_in_format_of(input, input.shape) if needs & RESIDUAL else None,
        weight.new_empty(weight.shape) if needs & WEIGHT else None,
        bias.new_empty(bias.shape) if needs & BIAS else None,
        fake_moments(input) if needs & MOMENTS else None,
    )


train = dispatch.kernel_op(_OP, "_batch_norm_train", _fake_forward)
infer = dispatch.kernel_op(_OP, "_batch_norm_infer", _fake_forward)
measure = dispatch.kernel_op(_OP, "_batch_norm_measure", _fake_statistics)
moments = dispatch.kernel_op(_OP, "_batch_norm_moments", fake_moments)
backward = dispatch.kernel_op(_OP, "_batch_norm_backward", _fake_backward)
