"""A linear layer or a dense convolution, whose product is stock's, and what follows in one pass.

That is the bias, and then either a GELU, or a scale for each channel, drop-path and a residual.
Backward, one pass gives the product's gradient, the bias's and the scale's.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._library import covers
from torch_ext._ops import affine_kernels as kernels
from torch_ext._ops import dispatch, layout, products
from torch_ext._ops.op import Fact, Flow, Kept, Part, Place, Shift, Step, Tensors
from torch_ext._ops.pointwise_kernels import output_sizes

_HOSTS: frozenset[Part] = frozenset({"residual"})


@dataclasses.dataclass(eq=False)
class Biased(Step):
    """A pattern fills in the fields of a blank step."""

    weight: Any = None
    bias: Any = None
    stride: int = 1
    padding: int = 0
    groups: int = 1
    approximate: str | None = None  # of its GELU, if it has one
    to_image: bool = False  # a permutation moves a linear layer's channels to dimension 1
    scale: Tensor | None = None
    scales_rows: bool = False  # the scale comes before that permutation
    drop: Module | None = None  # multiplies each sample by a random factor
    residual: Tensor | None = None

    name = "bias"
    differentiable = "weight", "bias", "scale", "residual"
    is_optional = follows_any_input = gives_last = True

    factors: Tensor | None = dataclasses.field(default=None, init=False)  # that `drop` has drawn
    is_first = is_pending = has_drop = has_scale = has_residual = False

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        weight, lower = self.weight, dispatch.autocast_dtype(input)
        is_cast = weight.dtype in dispatch.AUTOCAST_SOURCES
        self.dtype: torch.dtype = lower if lower and is_cast else weight.dtype  # of the product
        self.wide = self.dtype  # and after the scale
        self.is_linear, self.is_first = weight.dim() == 2, place.before is None
        if not (self._takes_vectors(input) and self._takes_input(input, place)):
            return None
        if self.scale is not None:
            self.wide = _wider(self.dtype, self.scale.dtype)
        if self.drop is not None:
            sizes = place.sizes[0], *[1] * (len(place.sizes) - 1)
            self.factors = self.drop.forward(input.new_ones(sizes, dtype=self.wide))
        return input

    def _takes_vectors(self, input: Tensor) -> bool:
        weight, bias, scale, dtype = self.weight, self.bias, self.scale, self.dtype
        return (
            dtype in dispatch.DTYPE_CODES
            and dispatch.are_ordinary(input, weight, bias)
            and weight.device == bias.device == input.device
            and (bias.dtype is weight.dtype and bias.dtype in (dtype, torch.float32))
            and bias.shape == weight.shape[:1]
            and (scale is None or scale.dtype in (dtype, dispatch.accumulator_of(dtype)))
            and (scale is None or scale.device == input.device)
        )

    def _takes_input(self, input: Tensor, place: Place) -> bool:
        sizes, scale = place.sizes, self.scale
        if len(sizes) < 2 or 0 in sizes or 0 in self.weight.shape:
            return False
        if dispatch.in_func_transform() or not covers(input):
            return False
        axis = -1 if self.is_linear and (self.scales_rows or not self.to_image) else -3
        if not (scale is None or kernels.is_per_channel(scale, len(self.bias), axis, len(sizes))):
            return False
        if self.is_linear:
            return len(sizes) == 4 or not self.to_image
        is_last = layout.is_only_last(input) if place.before is None else place.before.gives_last
        return len(sizes) == 4 and is_last and products.keeps_channels_last(input, self.dtype)

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if not self.is_linear:
            return output_sizes(sizes, self.weight.shape, self.stride, self.padding)
        channels = self.weight.size(0)
        return (sizes[0], channels, *sizes[1:-1]) if self.to_image else (*sizes[:-1], channels)

    def result_dtype(self, input: Tensor) -> torch.dtype:
        return self.wide

    def adds(self, input: Tensor, sizes: Sequence[int], residual: Tensor, in_place: bool) -> bool:
        is_wider = residual.dtype is torch.float32 and self.wide.itemsize == 2 and not in_place
        last = torch.contiguous_format if self._is_rows() else torch.channels_last
        return (residual.dtype in (self.dtype, self.wide) or is_wider) and (
            dispatch.are_ordinary(residual)
            and residual.shape == tuple(self.result_sizes(sizes))
            and residual.is_contiguous(memory_format=last)
        )

    def _is_rows(self) -> bool:
        return self.is_linear and not self.to_image

    def _window(self) -> products.Window:
        return products.Window(self.stride, self.padding, self.groups)

    def check(self, input: Tensor) -> Tensor:
        self.is_around = self.residual is input
        return input

    def reference(self, input: Tensor) -> Tensor:
        output = products.stock(input, self.weight, self.bias, self._window())
        if self.approximate is not None:
            output = F.gelu(output, approximate=self.approximate)
        if self.scale is not None and self.scales_rows:
            output = output * self.scale
        output = layout.as_image(output) if self.to_image else output
        if self.scale is not None and not self.scales_rows:
            output = output * self.scale
        if self.factors is not None:
            output = output * self.factors
        elif self.drop is not None:
            output = self.drop.forward(output)
        return output if self.residual is None else output + self.residual

    def cast(self, input: Tensor) -> Tensor:
        """A run's input is cast outside it, so that what is kept has its place in the graph."""
        return self._lowered(input) if self.is_first else input

    def _lowered(self, input: Tensor) -> Tensor:
        is_cast = input.dtype is not self.dtype and input.dtype in dispatch.AUTOCAST_SOURCES
        return input.to(dtype=self.dtype) if is_cast and dispatch.autocast_dtype(input) else input

    def tensors(self) -> Tensors:
        return self.weight, self.bias, self.scale, self.residual

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, bias, scale, residual = self._lowered(flow.tensor), *self.tensors()[1:]
        rounded, factors, self.factors = self.weight.to(dtype=self.dtype), self.factors, None
        self.curve, self.has_drop, self.drop = (
            kernels.CURVES[self.approximate],
            bool(self.drop),
            None,
        )
        self.has_scale, self.has_residual = scale is not None, residual is not None
        self.is_pending = following is not None and following.takes_shift
        self.is_plain = not (self.curve or self.has_drop or self.has_scale)
        is_left = self.is_plain and residual is None and self.is_linear  # to cuBLAS's epilogue
        own_bias = self.bias.to(dtype=self.dtype) if is_left else None
        product = products.forward(input, rounded, own_bias, self._window())
        flow.tensor = product = layout.as_image(product) if self.to_image else product
        if self.is_pending:
            flow.shift = Shift(self.bias, self.curve)
        elif not is_left:
            dtype = self.wide if residual is None else _wider(self.wide, residual.dtype)
            vectors = bias, self.curve, scale, factors
            flow.tensor = kernels.bias_forward(
                product, self._is_rows(), *vectors, residual, dispatch.DTYPE_CODES[dtype]
            )
        is_needed = self.has_scale or (self.curve and not self.is_pending)
        return input, self.weight, bias, scale, factors, rounded, product if is_needed else None

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, bias, scale, factors, rounded, product), gradient = kept, flow.tensor
        grad_product, grad_bias, grad_scale = gradient, flow.grad_shift, None
        changes = not self.is_plain or gradient.dtype is not self.dtype
        if not self.is_pending and (changes or needs[2]):
            vectors = bias, self.curve, scale, factors
            changed, grad_bias, grad_scale = kernels.bias_backward(
                gradient,
                self._is_rows(),
                *vectors,
                product,
                dispatch.DTYPE_CODES[self.dtype],
                changes,
            )
            grad_product = changed if changes else gradient
        grad_product = layout.as_rows(grad_product) if self.to_image else grad_product
        flow.tensor, grad_weight = products.backward(
            grad_product, input, rounded, self._window(), needs[0], needs[1], weight.dtype
        )
        return grad_weight, grad_bias, grad_scale, gradient if self.has_residual else None

    def sum_of_gradients(self, around: Tensor, through: Tensor) -> Tensor:
        narrow, wide = sorted((through, around), key=Tensor.element_size)
        if narrow.dtype is not wide.dtype and wide.dtype is not torch.float32:
            return around + through
        code = dispatch.DTYPE_CODES[wide.dtype]
        total: Tensor = kernels.bias_forward(
            narrow, self._is_rows(), None, 0, None, None, wide, code
        )
        return total

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        return *kept[:4], dispatch.zeros_for(gradient) if self.has_residual else None

    def replay(self, input: Tensor, tensors: Sequence[Any], kept: Kept) -> Tensor:
        twin, (weight, bias, *others) = copy.copy(self), tensors
        twin.weight, twin.bias = weight.to(self.dtype), bias.to(self.dtype)
        twin.scale, twin.residual, twin.factors = *others, kept[4]
        return twin.reference(input.to(self.dtype))

    def hosts(self) -> frozenset[Part]:
        return _HOSTS

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(True, "the bias of stock's product", "biases"),
            Fact(self.approximate is not None, "with gelu", "activations"),
            Fact(self.is_pending, "applied by the next layer"),
            Fact(self.has_scale, "with a scale", "scales"),
            Fact(self.has_drop, "with drop-path"),
            Fact(self.has_residual, "with a residual", "residual sums"),
        )

    @classmethod
    def may_lie_within(cls, block: Module) -> bool:
        kinds = {type(child) for child in block.children()}
        return torch.nn.GELU in kinds and not kinds.isdisjoint((torch.nn.Linear, torch.nn.Conv2d))

    def is_left_to_compiler(self, input: Tensor) -> bool:
        return True

    def has_usual_strides(self, input: Tensor) -> bool:
        return True

    def probe(self) -> tuple[Step, Any]:
        return copy.copy(self), (self.is_linear, self.to_image)


def _wider(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a.itemsize >= b.itemsize else b
