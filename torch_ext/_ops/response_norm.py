"""ConvNeXt V2's global response norm, which can apply the bias and the GELU before it."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext._ops import affine_kernels as kernels
from torch_ext._ops import dispatch, layout
from torch_ext._ops.arguments import expect_number
from torch_ext._ops.op import Fact, Flow, Kept, Place, Step, Tensors
from torch_ext._ops.run import call, run

_OP = "global_response_norm"


def global_response_norm(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """`input + weight * input * length / (length.mean(1) + eps) + bias`.

    `length` is the 2-norm of each channel of each image. The result has the input's dtype.

    Args:
        input: (N, C, H, W). The result keeps its memory format.
        weight, bias: (C,), with or without more dimensions of size 1.
    """
    return call(input, Response(weight, bias, eps))


def _respond(input: Tensor, *arguments: Any) -> Tensor:
    return run(input, (Response(*arguments),))


_PUBLIC = dispatch.define_composite_op(
    f"{_OP}(Tensor input, Tensor weight, Tensor bias, float eps=1e-06) -> Tensor", _respond
)


@dataclasses.dataclass(eq=False)
class Response(Step):
    """A pattern fills in the fields of a blank step, and makes it optional."""

    weight: Any = None
    bias: Any = None
    eps: float = 1e-6
    is_rows: bool = False  # the input is (N, H, W, C)

    name = _OP
    differentiable = "weight", "bias"
    functions: ClassVar = {_PUBLIC: {"weight": None, "bias": None, "eps": 1e-6}}
    follows_any_input = takes_shift = True

    curve = 0
    has_shift = False

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        if self.is_stand_in:
            return self.reference(input)
        return dispatch.call_op(_OP, None, input, self.weight, self.bias, self.eps)

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        """Under autocast stock's result is fp32, so a product must be about to round it."""
        sizes, vectors = place.sizes, self.tensors()
        if len(sizes) != 4 or 0 in sizes or not dispatch.are_ordinary(input):
            return None
        axis = -1 if self.is_rows else -3
        dtype = (place.before or self).result_dtype(input)
        is_rounded = place.after is not None and dtype is dispatch.autocast_dtype(input)
        fits = all(
            kernels.is_per_channel(one, sizes[axis], axis, 4)
            and one.device == input.device
            and (one.dtype is dtype or (is_rounded and one.dtype is torch.float32))
            for one in vectors
        )
        is_widened = input.is_cuda and dtype.itemsize == 2 and dispatch.autocast_dtype(input)
        self.gives_last = place.before is not None or layout.is_only_last(input)
        is_same = dtype in dispatch.DTYPE_CODES and (is_rounded or not is_widened)
        return input if fits and is_same else None

    def check(self, input: Tensor) -> Tensor:
        if not self.is_stand_in:
            dispatch.expect_tensors(_OP, weight=self.weight, bias=self.bias)
            expect_number(_OP, "eps", self.eps)
            if input.dim() != 4:
                got = list(input.shape)
                raise RuntimeError(
                    f"torch_ext.{_OP}: expected input of shape [N, C, H, W], got {got}"
                )
        return input

    def reference(self, input: Tensor) -> Tensor:
        if self.is_stand_in:
            return self._formula(input, self.weight, self.bias)
        return self.replay(input, self.tensors(), ())

    def _formula(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        pixels, channels = ((1, 2), 3) if self.is_rows else ((2, 3), 1)
        lengths = torch.linalg.vector_norm(input, 2, pixels, keepdim=True)
        shares = lengths / (lengths.mean(channels, keepdim=True) + self.eps)
        return input + torch.addcmul(bias, weight, input * shares)

    def replay(self, input: Tensor, tensors: Sequence[Any], kept: Kept) -> Tensor:
        wide = dispatch.accumulator_of(input.dtype)
        shape = (-1,) if self.is_rows else (-1, 1, 1)
        vectors = (one.reshape(shape).to(wide) for one in tensors)
        return self._formula(input.to(wide), *vectors).to(input.dtype)

    def tensors(self) -> Sequence[Tensor]:
        return self.weight, self.bias

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (shift, self.curve), flow.shift = flow.tensor, flow.shift or (None, 0), None
        self.has_shift = shift is not None
        arguments = input, self.is_rows, shift, self.curve, self.weight, self.bias, self.eps
        flow.tensor, saved = kernels.response_forward(*arguments)
        return input, self.weight, self.bias, shift, saved

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        input, weight, bias, shift, saved = kept
        arguments = input, self.is_rows, shift, self.curve, weight, bias, self.eps
        flow.tensor, flow.grad_shift, *found = kernels.response_backward(
            *arguments, flow.tensor, saved, needs[0]
        )
        return tuple(found)

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.is_stand_in, "a whole response norm", "response norms"),
            Fact(self.has_shift, "applies a bias and gelu"),
        )

    @classmethod
    def from_layer(cls, layer: Any) -> "Response":
        return cls(*dispatch.weight_and_bias(layer), layer.eps)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    def has_usual_strides(self, input: Tensor) -> bool:
        return input.is_contiguous() if self.is_rows else layout.is_usual(input)

    def probe(self) -> tuple[Step, Any]:
        return copy.copy(self), self.is_rows
