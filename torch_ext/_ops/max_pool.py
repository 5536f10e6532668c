"""Max pooling, which can apply the norm and the activation before it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext._ops.arguments import Size, integers
from torch_ext._ops.avg_pool_geometry import read_window
from torch_ext._ops.batch_norm import Norm, take_pending
from torch_ext._ops.layout import empty_in_format, is_channels_last
from torch_ext._ops.op import Fact, Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run

_OP = "max_pool2d"
_HOSTS: frozenset[Part] = frozenset({"prologue"})
_TAPS_IN_A_BYTE = 256


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`F.max_pool2d` of (N, C, H, W) or (C, H, W), with any strides, and without its indices."""
    return call(input, MaxPool(kernel_size, stride, padding, dilation, ceil_mode))


def _pool(input: Tensor, *arguments: Any) -> Tensor:
    return run(input, (MaxPool(*arguments),))


_PUBLIC = dispatch.define_composite_op(
    f"{_OP}(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
    "int[2] dilation=1, bool ceil_mode=False) -> Tensor",
    _pool,
)
_DEFAULTS = {"kernel_size": (), "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}


@dataclasses.dataclass(eq=False)
class MaxPool(Step):
    """Keeps only the winners: for each output, which tap of its window it was."""

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    dilation: Size = 1
    ceil_mode: bool = False
    return_indices: bool = False  # of a traced call, which is then not ours

    name = _OP
    unbatched_rank = 3
    layers = (torch.nn.MaxPool2d,)
    functions: ClassVar = {F.max_pool2d: _DEFAULTS | {"return_indices": False}, _PUBLIC: _DEFAULTS}

    has_prologue = False

    def _sizes(self) -> tuple[tuple[int, ...], ...]:
        window = read_window(_OP, 2, self.kernel_size, self.stride, self.padding)
        return *window, integers(_OP, "dilation", self.dilation, 2)

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return dispatch.call_op(_OP, None, input, *self._sizes(), self.ceil_mode)

    def check(self, input: Tensor) -> Tensor:
        kernel, stride, padding, dilation = self.sizes = self._sizes()
        for name, pair in (("kernel_size", kernel), ("stride", stride), ("dilation", dilation)):
            if min(pair) < 1:
                raise _error(f"a positive {name}", list(pair))
        if not (0 <= padding[0] <= kernel[0] // 2 and 0 <= padding[1] <= kernel[1] // 2):
            raise _error(f"padding from 0 to half of kernel_size {list(kernel)}", list(padding))
        if input.dim() != 4 or 0 in input.shape[1:]:
            expected = "input of shape [N, C, H, W] or [C, H, W], with only N as 0"
            raise _error(expected, list(input.shape))
        return input

    def takes(self, input: Tensor) -> bool:
        return input.is_floating_point() or not self.is_stand_in  # stock pools integers too

    def reference(self, input: Tensor) -> Tensor:
        kernel, stride, padding, dilation = self.sizes
        output: Tensor = F.max_pool2d(input, kernel, stride, padding, dilation, self.ceil_mode)
        return output

    def applies_norm(self, input: Tensor, norm: Norm) -> bool:
        return input.numel() > 0

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        sizes: list[Any] = [*shape[:2]]
        for size, kernel, step, pad, dilation in zip(shape[2:], *self.sizes, strict=True):
            spare = size + 2 * pad - dilation * (kernel - 1) - 1 + (step - 1) * bool(self.ceil_mode)
            if spare < 0:
                expected = "a dilated kernel_size that fits the padded input"
                raise _error(expected, f"{list(self.sizes[0])} for shape {list(shape)}")
            # Rounding up may not add a window that starts after the input.
            spare = torch.sym_min(spare, size + pad - 1) if self.ceil_mode else spare
            sizes.append(spare // step + 1)
        return sizes

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, winners = flow.tensor, None
        self.input_shape, self.channels_last = input.shape, is_channels_last(input)
        shape, (norm, prologue) = self._output_shape(input.shape), take_pending(flow)
        self.has_prologue = norm is not None
        flow.tensor = empty_in_format(input, shape, self.channels_last)
        if flow.differentiates:
            # A CPU's vectors lie across the channels in either layout.
            order = (0, 2, 3, 1) if self.channels_last or input.is_cpu else (0, 1, 2, 3)
            dtype = torch.uint8 if math.prod(self.sizes[0]) <= _TAPS_IN_A_BYTE else torch.int32
            winners = torch.empty_permuted(shape, order, dtype=dtype, device=input.device)
        _forward(input, flow.tensor, winners, sum(self.sizes, ()), *prologue)
        return (winners,)

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        gradient = flow.tensor
        flow.tensor = empty_in_format(gradient, self.input_shape, self.channels_last)
        _backward(gradient, kept[0], flow.tensor, sum(self.sizes, ()))
        return ()

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        return (dispatch.zeros_for(gradient, self.input_shape),)

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        """Given its winners, it only picks."""
        winners, (kernel, stride, padding, dilation) = kept[0].long(), self.sizes
        places = []
        for d, taps in enumerate((winners // kernel[1], winners % kernel[1])):
            windows = torch.arange(winners.size(2 + d), device=input.device).view(
                -1, *[1] * (1 - d)
            )
            place = windows * stride[d] - padding[d] + taps * dilation[d]
            places.append(place.clamp(max=input.size(2 + d)))
        padded = F.pad(input, (0, 1, 0, 1))  # for a window that dilation leaves with only padding
        index = places[0] * padded.size(3) + places[1]
        return padded.flatten(2).gather(2, index.flatten(2)).view(winners.shape)

    def hosts(self) -> frozenset[Part]:
        return _HOSTS

    def describe(self) -> Sequence[Fact]:
        return (Fact(self.has_prologue, "applies a norm"),)

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        return "it returns indices" if layer.return_indices else None

    @classmethod
    def from_layer(cls, layer: Any) -> "MaxPool":
        return cls(layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    def accepts(self, input: Tensor | None) -> bool:
        """A window that is worked out from a size, as for a global pool, may be symbolic."""
        is_fixed = all(type(size) is int for size in sum(self._sizes(), ()))
        return is_fixed and not self.return_indices

    def is_left_to_compiler(self, input: Tensor) -> bool:
        """Unless it has a norm to apply, Inductor can fuse it with what comes before."""
        return self.is_stand_in


def _error(expected: str, got: object) -> RuntimeError:
    return RuntimeError(f"torch_ext.{_OP}: expected {expected}, got {got}")


_forward = dispatch.kernel_op(_OP, "_max_pool_forward", lambda *_: None)
_backward = dispatch.kernel_op(_OP, "_max_pool_backward", lambda *_: None)
