"""The kernel ops that shift, bend and scale each channel: a product's bias, and a response norm.

With `is_rows` the channels are the last dimension, and otherwise dimension 1 of an image.
"""

from typing import Any

from torch import Tensor

from torch_ext._ops import dispatch, layout
from torch_ext._ops.op import Tensors

# By `F.gelu`'s `approximate`, or None for no activation, as in csrc/affine/problem.h.
CURVES = {None: 0, "none": 1, "tanh": 2}

_RESPONSE = "global_response_norm"


def is_per_channel(vector: Tensor, channels: int, axis: int, rank: int) -> bool:
    """Whether it broadcasts along nothing but that axis, which counts from the end."""
    fits = -axis <= vector.dim() <= rank and vector.size(axis) == vector.numel() == channels
    return fits and dispatch.are_ordinary(vector)


def _result(like: Tensor, channels_last: bool, code: int) -> Tensor:
    sample = like.new_empty((), dtype=list(dispatch.DTYPE_CODES)[code])
    return layout.empty_in_format(sample, like.shape, channels_last)


def _gradients_of(*vectors: Tensor | None) -> Tensors:
    return [None if one is None else one.new_empty(one.shape) for one in vectors]


def _fake_bias_forward(input: Tensor, is_rows: bool, *others: Any) -> Tensor:
    return _result(input, not is_rows, others[-1])


def _fake_bias_backward(gradient: Tensor, is_rows: bool, *others: Any) -> Tensors:
    shift, _, scale, _, _, code, needs_input = others
    grad_input = _result(gradient, not is_rows, code) if needs_input else None
    return grad_input, *_gradients_of(shift, scale)


def _response_like(input: Tensor, is_rows: bool) -> Tensor:
    return (
        input.new_empty(input.shape) if is_rows else layout.empty_in_format_of(input, input.shape)
    )


def _fake_response_forward(input: Tensor, is_rows: bool, *_: object) -> tuple[Tensor, Tensor]:
    sizes = 2, input.size(0), input.size(-1 if is_rows else 1)
    saved = input.new_empty(sizes, dtype=dispatch.accumulator_of(input.dtype))
    return _response_like(input, is_rows), saved


def _fake_response_backward(input: Tensor, is_rows: bool, *others: Any) -> Tensors:
    shift, _, weight, bias, *_, needs_input = others
    grad_input = _response_like(input, is_rows) if needs_input else None
    return grad_input, *_gradients_of(shift, weight, bias)


bias_forward = dispatch.kernel_op("bias", "_bias_forward", _fake_bias_forward)
bias_backward = dispatch.kernel_op("bias", "_bias_backward", _fake_bias_backward)
response_forward = dispatch.kernel_op(_RESPONSE, "_response_norm_forward", _fake_response_forward)
response_backward = dispatch.kernel_op(
    _RESPONSE, "_response_norm_backward", _fake_response_backward
)
