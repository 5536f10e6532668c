"""The kernel ops of 1x1 convolutions and stems, with their fakes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_ext._ops import dispatch
from torch_ext._ops.batch_norm_kernels import fake_moments
from torch_ext._ops.layout import empty_in_format, empty_with_strides_of

OP = "pointwise_conv2d"

# As in csrc/pointwise.
CHUNK, MOST_STRIDE, MOST_SIDE, MOST_STEM_CHANNELS = 8, 8, 2**15, 4
MOST_ELEMENTS = 2**31 - 1
MOST_WIDENED, _MOST_NARROW, _MOST_WIDE = 64, 48, 256

Shape = Sequence[int]


def is_thin(narrow: int, wide: int, most_narrow: int = _MOST_NARROW) -> bool:
    """Whether a weight fits the kernels that keep it in registers."""
    is_whole = narrow % CHUNK == 0 and wide % CHUNK == 0
    return bool(is_whole and 0 < narrow <= min(wide, most_narrow) and wide <= _MOST_WIDE)


def output_sizes(input: Shape, weight: Shape, stride: int = 1, padding: int = 0) -> Shape:
    height = (input[2] + 2 * padding - weight[2]) // stride + 1
    return input[0], weight[0], height, (input[3] + 2 * padding - weight[3]) // stride + 1


def _fake_output(input: Tensor, weight: Tensor, stride: int = 1, *_: object) -> Tensor:
    return empty_in_format(input, output_sizes(input.shape, weight.shape, stride), True)


def _fake_thin_forward(
    input: Tensor, weight: Tensor, widens: bool, *_: object
) -> tuple[Tensor, Tensor]:
    return _fake_output(input, weight), fake_moments(input, int(widens), weight.size(1 - widens))


def _fake_thin_backward(
    input: Tensor, weight: Tensor, widens: bool, *_: object
) -> tuple[Tensor, ...]:
    gradients = empty_in_format(input, input.shape, True), empty_with_strides_of(weight)
    return *gradients, fake_moments(input, int(not widens), weight.size(1 - widens))


def _fake_tiled_forward(input: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    output = _fake_output(input, weight, *others)
    return output, fake_moments(output, int(others[-1]))


def _fake_tiled_backward(input: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    _, gate, statistics, *_, needs_input, needs_weight = others
    sums = needs_input and statistics is not None and gate is None
    return (
        empty_in_format(input, input.shape, True) if needs_input else None,
        empty_with_strides_of(weight) if needs_weight else None,
        fake_moments(input, int(sums)),
    )


def _fake_stem_input(
    image: Tensor, filter: Shape, stride: int, padding: int, is_bfloat: bool
) -> Tensor:
    torch._check(
        image.dim() == 4 and len(filter) == 2 and stride > 0,
        lambda: (
            f"torch_ext.{OP}: expected images, a filter and a stride, got "
            f"{list(image.shape)}, {filter} and {stride}"
        ),
    )
    batch, _, height, width = output_sizes(image.shape, (0, 0, *filter), stride, padding)
    pixels = 1 if stride % 2 else 2  # in a chunk
    height = (height - 1) * stride + filter[0]
    width = (width - 1) * stride + filter[1] + filter[1] % pixels
    like = image.new_empty(0, dtype=torch.bfloat16 if is_bfloat else torch.float16)
    return empty_in_format(like, (batch, CHUNK // pixels, height, width), True)


def _flops(input: Shape, weight: Shape, stride: int = 1) -> int:
    return 2 * math.prod(output_sizes(input, weight, stride)) * math.prod(weight[1:])


def _count_thin(input: Shape, weight: Shape, *_: object, out_shape: Shape) -> int:
    return _flops(input, weight) * (len(out_shape) - 1)  # the last result is the moments


def _count_forward(input: Shape, weight: Shape, stride: int, *_: object, **__: object) -> int:
    return _flops(input, weight, stride)


def _count_backward(input: Shape, weight: Shape, stride: int, *others: Any, **_: object) -> int:
    return _flops(input, weight, stride) * int(sum(others[-2:]))


thin_forward = dispatch.kernel_op(OP, "_pointwise_forward", _fake_thin_forward)
thin_backward = dispatch.kernel_op(OP, "_pointwise_backward", _fake_thin_backward)
tiled_forward = dispatch.kernel_op(OP, "_pointwise_tiled_forward", _fake_tiled_forward)
tiled_infer = dispatch.kernel_op(OP, "_pointwise_tiled_infer", _fake_output)
tiled_backward = dispatch.kernel_op(OP, "_pointwise_tiled_backward", _fake_tiled_backward)
stem_input = dispatch.kernel_op(OP, "_stem_input", _fake_stem_input)

_OPS = torch.ops.torch_ext
register_flop_formula([_OPS._pointwise_forward, _OPS._pointwise_backward])(_count_thin)
register_flop_formula([_OPS._pointwise_tiled_forward, _OPS._pointwise_tiled_infer])(_count_forward)
register_flop_formula(_OPS._pointwise_tiled_backward)(_count_backward)
