"""Layer norm and RMS norm, over the last dimensions or over any others that lie together."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import dispatch, layout
from torch_ext._ops.arguments import Size, expect_number, shape_of
from torch_ext._ops.op import Fact, Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run

_HOSTS: frozenset[Part] = frozenset({"permutes", "rounds"})


def layer_norm(
    input: Tensor,
    normalized_shape: Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
) -> Tensor:
    """`F.layer_norm`, of an input with any strides.

    Args:
        dim: where `normalized_shape` begins among the input's dimensions; by default it ends with
            the last. With `dim=1` and one size, it is an image's channels, and the result keeps the
            image's memory format. Any other result is contiguous.
    """
    return call(input, LayerNorm(normalized_shape, weight, bias, eps, dim))


def rms_norm(
    input: Tensor,
    normalized_shape: Size,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """`F.rms_norm`, with `dim` as in `layer_norm`."""
    return call(input, RmsNorm(normalized_shape, weight, None, eps, dim))


def _layer_norm(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return run(input, (LayerNorm(*arguments, **keywords),))


def _rms_norm(
    input: Tensor, shape: Size, weight: Any = None, eps: Any = None, *, dim: int | None = None
) -> Tensor:
    return run(input, (RmsNorm(shape, weight, None, eps, dim),))


_SHARED = "Tensor input, SymInt[] normalized_shape, Tensor? weight=None"
_LAYER_NORM = dispatch.define_composite_op(
    f"layer_norm({_SHARED}, Tensor? bias=None, float eps=1e-05, *, int? dim=None) -> Tensor",
    _layer_norm,
)
_RMS_NORM = dispatch.define_composite_op(
    f"rms_norm({_SHARED}, float? eps=None, *, int? dim=None) -> Tensor", _rms_norm
)
_LAYER_DEFAULTS = {"normalized_shape": (), "weight": None, "bias": None, "eps": 1e-5}
_RMS_DEFAULTS = {"normalized_shape": (), "weight": None, "eps": None}


def _autocast_widens(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")


@dataclasses.dataclass(eq=False)
class LayerNorm(Step):
    normalized_shape: Any
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: Any = 1e-5
    dim: int | None = None

    name = "layer_norm"
    differentiable = "weight", "bias"
    layers = (torch.nn.LayerNorm,)
    functions: ClassVar = {
        F.layer_norm: _LAYER_DEFAULTS,
        _LAYER_NORM: _LAYER_DEFAULTS | {"dim": None},
    }
    follows_any_input = True

    centres = True
    widens = _autocast_widens(name)  # on CUDA, to fp32
    from_image = to_image = False  # with a permutation that moves the channels last, or back
    rounds = False  # its only reader is a product, which would round it to autocast's dtype at once

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        if self.is_stand_in or self.has_absorbed:
            return self.reference(self.check(input))
        shape = shape_of(self.name, "normalized_shape", self.normalized_shape)
        vectors = self.tensors()[: 1 + self.centres]
        return dispatch.call_op(self.name, None, input, shape, *vectors, self.eps, dim=self.dim)

    def check(self, input: Tensor) -> Tensor:
        self.shape = shape_of(self.name, "normalized_shape", self.normalized_shape)
        dispatch.expect_tensors_or_none(self.name, weight=self.weight, bias=self.bias)
        if self.centres or self.eps is not None:
            expect_number(self.name, "eps", self.eps)
        if not (self.dim is None or type(self.dim) is int):
            got = repr(self.dim)
            raise TypeError(f"torch_ext.{self.name}: expected dim to be an integer, got {got}")
        return input

    def takes(self, input: Tensor) -> bool:
        if not self.is_stand_in:
            return True
        return dispatch.are_ordinary(input, self.weight, self.bias) and input.is_floating_point()

    def _first_dim(self, input: Tensor) -> int:
        sizes, shape, dim = input.shape, self.shape, self.dim
        first = len(sizes) - len(shape) if dim is None else dim + len(sizes) * (dim < 0)
        if first < 0 or not shape or sizes[first : first + len(shape)] != shape:
            place = "at the end" if dim is None else f"from dim {dim} on"
            raise RuntimeError(
                f"torch_ext.{self.name}: expected input with normalized_shape {list(shape)} "
                f"{place}, got shape {list(sizes)}"
            )
        return first

    def reference(self, input: Tensor) -> Tensor:
        input = layout.as_rows(input) if self.from_image else input
        if self.dim is None:
            output = self._stock(input)
        else:
            first, count = self._first_dim(input), len(self.shape)
            own, last = tuple(range(first, first + count)), tuple(range(-count, 0))
            output = self._stock(input.movedim(own, last)).movedim(last, own)
        return layout.as_image(output) if self.to_image else output

    def _stock(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.shape, self.weight, self.bias, self.eps)

    def tensors(self) -> Tensors:
        return self.weight, self.bias

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if self.from_image == self.to_image or len(sizes) != 4:
            return sizes
        return [sizes[d] for d in (layout.TO_ROWS if self.from_image else layout.TO_IMAGE)]

    @property
    def gives_last(self) -> bool:  # type: ignore[override]
        return self.to_image and self.centres

    def result_dtype(self, input: Tensor) -> torch.dtype:
        dtype, lower = input.dtype, dispatch.autocast_dtype(input)
        if lower is None or dtype not in dispatch.AUTOCAST_SOURCES:
            return dtype
        if self.rounds and dtype in (lower, torch.float32):
            return lower
        return torch.float32 if self.widens and input.is_cuda else dtype

    def _arguments(self, input: Tensor, *vectors: Tensor | None) -> tuple[object, ...]:
        """Those that both kernel ops begin with."""
        if self.mixes_dtypes:
            wide = dispatch.accumulator_of(input.dtype)
            vectors = tuple(
                one if one is None or one.dtype in (input.dtype, wide) else one.to(wide)
                for one in vectors
            )
        return input, self.first, len(self.shape), *vectors, self.centres

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, eps = flow.tensor, self.eps
        rows = layout.as_rows(input) if self.from_image else input
        self.first, self.dtype = self._first_dim(rows), self.result_dtype(input)
        is_widened = input.is_cuda and dispatch.autocast_dtype(input) is not None
        self.mixes_dtypes = is_widened or not self.centres  # as stock then does
        if eps is None and not self.centres:
            eps = torch.finfo(dispatch.accumulator_of(input.dtype)).eps
        arguments = self._arguments(rows, self.weight, self.bias)
        output, statistics = _forward(*arguments, eps, dispatch.DTYPE_CODES.get(self.dtype, 0))
        flow.tensor = layout.as_image(output) if self.to_image else output
        return input, self.weight, self.bias, statistics

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        input, weight, bias, statistics = kept
        rows = layout.as_rows(input) if self.from_image else input
        gradient = layout.as_rows(flow.tensor) if self.to_image else flow.tensor
        arguments = self._arguments(rows, weight, bias)
        flow.tensor, *found = _backward(*arguments, gradient, statistics, *needs)
        if self.from_image and needs[0]:
            flow.tensor = layout.as_image(flow.tensor)
        return tuple(found)

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        wide = input.to(dispatch.accumulator_of(input.dtype))
        return Step.replay(self, wide, tensors, kept).to(self.dtype)

    def hosts(self) -> frozenset[Part]:
        return _HOSTS if self.dim is None else frozenset()

    def describe(self) -> Sequence[Fact]:
        return (Fact(self.rounds and self.dtype.itemsize == 2, "writes 16 bits"),)

    @classmethod
    def from_layer(cls, layer: Any) -> "LayerNorm":
        return cls(layer.normalized_shape, *dispatch.weight_and_bias(layer), layer.eps)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    def accepts(self, input: Tensor | None) -> bool:
        shape = self.normalized_shape
        return isinstance(shape, (tuple, list)) and all(type(size) is int for size in shape)

    def is_left_to_compiler(self, input: Tensor) -> bool:
        """Inductor can fuse it with the sum or the cast beside it."""
        return self.is_stand_in

    def has_usual_strides(self, input: Tensor) -> bool:
        return True

    def probe(self) -> tuple[Step, Any]:
        return copy.copy(self), (self.from_image, self.to_image)


class RmsNorm(LayerNorm):
    name = "rms_norm"
    layers = (torch.nn.RMSNorm,)  # type: ignore[assignment]
    functions: ClassVar = {
        **dict.fromkeys([F.rms_norm, torch.rms_norm], _RMS_DEFAULTS),
        _RMS_NORM: _RMS_DEFAULTS | {"dim": None},
    }

    centres = False
    widens = _autocast_widens(name)

    def _stock(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.shape, self.weight, self.eps)

    @classmethod
    def from_layer(cls, layer: Any) -> "RmsNorm":
        return cls(layer.normalized_shape, layer.weight, None, layer.eps)

    def has_usual_strides(self, input: Tensor) -> bool:
        """Stock keeps its input's."""
        if not dispatch.are_ordinary(input):
            return True  # and it is left to stock
        return layout.is_only_last(input) if self.from_image else input.is_contiguous()


def _fake_result(input: Tensor, first: int, count: int, dtype: torch.dtype) -> Tensor:
    is_last = (first, count) == (1, 1) and layout.is_channels_last(input)
    return layout.empty_in_format(input.new_empty((), dtype=dtype), input.shape, is_last)


def _fake_forward(input: Tensor, first: int, count: int, *others: Any) -> tuple[Tensor, Tensor]:
    rows = math.prod((*input.shape[:first], *input.shape[first + count :]))
    statistics = input.new_empty((2, rows), dtype=dispatch.accumulator_of(input.dtype))
    return _fake_result(input, first, count, list(dispatch.DTYPE_CODES)[others[-1]]), statistics


def _fake_backward(input: Tensor, first: int, count: int, *others: Any) -> Tensors:
    needs_input, *needs = others[-3:]
    return (
        _fake_result(input, first, count, input.dtype) if needs_input else None,
        *(
            one.new_empty(one.shape) if is_needed and one is not None else None
            for one, is_needed in zip(others[:2], needs, strict=True)
        ),
    )


_forward = dispatch.kernel_op("layer_norm", "_layer_norm_forward", _fake_forward)
_backward = dispatch.kernel_op("layer_norm", "_layer_norm_backward", _fake_backward)
