"""Average pooling, with fixed and with adaptive windows."""

import copy
import dataclasses
import functools
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import dispatch
from torch_ext._ops.arguments import Size, axes_of, integers
from torch_ext._ops.avg_pool_geometry import Window, geometry, read_window, stock_arguments
from torch_ext._ops.layout import empty_in_format, is_channels_last
from torch_ext._ops.op import Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.avg_pool1d` of (N, C, L) or (C, L), with any strides.

    A `stride` of None or 0 is the kernel size. `out` receives the result, whatever its strides;
    such a call is not differentiable.
    """
    window = kernel_size, stride, padding
    return call(input, Pool("avg_pool1d", (*window, ceil_mode, count_include_pad)), out)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.avg_pool2d` of (N, C, H, W) or (C, H, W); `stride` and `out` as for `avg_pool1d`."""
    window = kernel_size, stride, padding
    options = ceil_mode, count_include_pad, divisor_override
    return call(input, Pool("avg_pool2d", (*window, *options)), out)


def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.avg_pool3d` of (N, C, D, H, W) or (C, D, H, W); `stride` and `out` as for `avg_pool1d`."""
    arguments = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return call(input, Pool("avg_pool3d", arguments), out)


def adaptive_avg_pool1d(input: Tensor, output_size: Size, *, out: Tensor | None = None) -> Tensor:
    """`F.adaptive_avg_pool1d`; `out` as for `avg_pool1d`."""
    return call(input, Pool("adaptive_avg_pool1d", (output_size,)), out)


def adaptive_avg_pool2d(
    input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None
) -> Tensor:
    """`F.adaptive_avg_pool2d`, where a size of None is the input's; `out` as for `avg_pool1d`."""
    return call(input, Pool("adaptive_avg_pool2d", (output_size,)), out)


def adaptive_avg_pool3d(
    input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None
) -> Tensor:
    """`F.adaptive_avg_pool3d`, where a size of None is the input's; `out` as for `avg_pool1d`."""
    return call(input, Pool("adaptive_avg_pool3d", (output_size,)), out)


def plan(
    source: Tensor, target: Tensor, window: Window, backward: bool, limits: Sequence[int] = ()
) -> dict[str, Any]:
    """The kernels and workspace of one direction of a call; `limits` as for depthwise's `plan`."""
    return dict(
        json.loads(torch.ops.torch_ext._pool_plan(source, target, window, backward, limits))
    )


def _declare(op: str, arguments: str) -> object:
    def pool(input: Tensor, *arguments: object) -> Tensor:
        return run(input, (Pool(op, arguments),))

    def pool_into(out: Tensor, input: Tensor, *arguments: object) -> None:
        run(input, (Pool(op, arguments),), out)

    dispatch.define_composite_op(
        f"_{op}_into(Tensor(a!) result, Tensor input, {arguments}) -> ()", pool_into
    )
    return dispatch.define_composite_op(f"{op}(Tensor input, {arguments}) -> Tensor", pool)


_WINDOW = "int[{0}] kernel_size, int[{0}] stride=[], int[{0}] padding=0"
_OPTIONS = "bool ceil_mode=False, bool count_include_pad=True"
_declare("avg_pool1d", f"{_WINDOW.format(1)}, {_OPTIONS}")
_declare("avg_pool2d", f"{_WINDOW.format(2)}, {_OPTIONS}, int? divisor_override=None")
_declare("avg_pool3d", f"{_WINDOW.format(3)}, {_OPTIONS}, int? divisor_override=None")
_DEFAULTS = {
    "kernel_size": None,
    "stride": None,
    "padding": 0,
    "ceil_mode": False,
    "count_include_pad": True,
}
_LAYERS: dict[type[Module], str] = {
    torch.nn.AvgPool1d: "avg_pool1d",
    torch.nn.AvgPool2d: "avg_pool2d",
    torch.nn.AvgPool3d: "avg_pool3d",
    torch.nn.AdaptiveAvgPool1d: "adaptive_avg_pool1d",
    torch.nn.AdaptiveAvgPool2d: "adaptive_avg_pool2d",
    torch.nn.AdaptiveAvgPool3d: "adaptive_avg_pool3d",
}


@dataclasses.dataclass(eq=False)
class Pool(Step):
    """Pooling is linear, so it keeps no tensor."""

    name: str
    arguments: Sequence[Any]  # the function's, after its input

    layers = tuple(_LAYERS)
    functions: ClassVar = {
        F.avg_pool1d: _DEFAULTS,
        F.avg_pool2d: _DEFAULTS | {"divisor_override": None},
        F.avg_pool3d: _DEFAULTS | {"divisor_override": None},
        F.adaptive_avg_pool1d: {"output_size": None},
        F.adaptive_avg_pool2d: {"output_size": None},
        F.adaptive_avg_pool3d: {"output_size": None},
        _declare("adaptive_avg_pool1d", "int[1] output_size"): {"output_size": None},
        _declare("adaptive_avg_pool2d", "SymInt[2] output_size"): {"output_size": None},
        _declare("adaptive_avg_pool3d", "SymInt[3] output_size"): {"output_size": None},
    }

    def _parsed(self, input: Tensor) -> tuple[Any, ...]:
        op, axes = self.name, axes_of(self.name)
        if op.startswith("adaptive"):
            (sizes,) = self.arguments
            if axes > 1 and isinstance(sizes, (tuple, list)) and len(sizes) == axes:
                sizes = [
                    input.size(d - axes) if one is None else one for d, one in enumerate(sizes)
                ]
            return (integers(op, "output_size", sizes, axes),)
        flags, divisor = self.arguments[3:5], self.arguments[5:]
        if divisor and divisor[0] is not None:
            divisor = integers(op, "divisor_override", divisor[0], 1)
        return *read_window(op, axes, *self.arguments[:3]), *flags, *divisor

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return dispatch.call_op(self.name, out, input, *self._parsed(input))

    def check(self, input: Tensor) -> Tensor:
        self.arguments = self._parsed(input)
        work_out = (
            _remembered_geometry if type(input) is Tensor else geometry
        )  # sizes may be symbolic
        self.geometry = work_out(self.name, input.shape, *self.arguments)
        self.input_shape = input.shape
        self.channels_last = self.geometry.is_batched and is_channels_last(input)
        return input

    def takes(self, input: Tensor) -> bool:
        return input.is_floating_point() or not self.is_stand_in  # stock pools integers too

    def reference(self, input: Tensor) -> Tensor:
        shape, window, _ = self.geometry
        # Stock's channels-last backward on CUDA is wrong with padding.
        input = input.contiguous() if input.is_cuda and input.requires_grad else input
        # A CPU has no stock pooling of 16-bit volumes.
        widens = input.is_cpu and input.itemsize == 2 and self.name == "avg_pool3d"
        output: Tensor = getattr(F, self.name)(
            input.float() if widens else input, *stock_arguments(window, shape, self.arguments)
        )
        return output.to(input.dtype) if widens else output

    def cast(self, input: Tensor) -> Tensor:
        widens = input.is_cpu and input.itemsize == 2 and axes_of(self.name) == 3
        return input.float() if widens and dispatch.autocast_dtype(input) else input

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        flow.tensor = self._pool(flow.tensor, self.geometry.shape, False)
        return ()

    def forward_into(self, input: Tensor, out: Tensor) -> None:
        dispatch.expect_out(self.name, out, self.geometry.shape, input)
        _kernel(input, out, self.geometry.window, False)

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        flow.tensor = self._pool(flow.tensor, self.input_shape, True)
        return ()

    def _pool(self, source: Tensor, shape: Sequence[int], backward: bool) -> Tensor:
        target = empty_in_format(source, shape, self.channels_last)
        _kernel(source, target, self.geometry.window, backward)
        return target

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        return (dispatch.zeros_for(gradient, self.input_shape),)

    def hosts(self) -> frozenset[Part]:
        is_global = self.name == "adaptive_avg_pool2d" and self.arguments[0] in (1, (1, 1), [1, 1])
        return frozenset({"squeeze"} if is_global else ())

    @classmethod
    def from_layer(cls, layer: Any) -> "Pool":
        name = next(_LAYERS[kind] for kind in type(layer).__mro__ if kind in _LAYERS)
        if name.startswith("adaptive"):
            return cls(name, (layer.output_size,))
        window = (
            layer.kernel_size,
            layer.stride,
            layer.padding,
            layer.ceil_mode,
            layer.count_include_pad,
        )
        return cls(name, window if name == "avg_pool1d" else (*window, layer.divisor_override))

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(function, tuple(arguments.values()))

    def is_left_to_compiler(self, input: Tensor) -> bool:
        """A global one, which Inductor fuses with its neighbours, and a stock adaptive one."""
        return self.name.startswith("adaptive") and (
            self.is_stand_in or self._parsed(input) == ((1,) * axes_of(self.name),)
        )

    def has_usual_strides(self, input: Tensor) -> bool:
        is_volume = axes_of(self.name) == 3  # whose format stock keeps only at times
        return input.is_contiguous() if is_volume else super().has_usual_strides(input)

    def probe(self) -> tuple[Step, Hashable]:
        return copy.copy(self), (self.name, repr(self.arguments))


@dataclasses.dataclass(eq=False)
class PixelMean(Pool):
    """`input.mean(dim, keepdim)`, which pools globally if the input is a batch of images."""

    name: str = "adaptive_avg_pool2d"
    arguments: Sequence[Any] = (1,)
    dim: Sequence[int] = ()
    keepdim: bool = False

    is_optional = True

    def takes(self, input: Tensor) -> bool:
        return input.dim() == 4 and input.numel() > 0 and input.is_floating_point()

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return self.reference(input)

    def reference(self, input: Tensor) -> Tensor:
        return input.mean(tuple(self.dim), self.keepdim)

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (shape, window, _) = flow.tensor, self.geometry
        flow.tensor = input.new_empty(shape if self.keepdim else shape[:2])
        _kernel(input, flow.tensor.view(shape), window, False)
        return ()

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        flow.tensor = flow.tensor.view(self.geometry.shape)
        return super().backward(flow, kept, needs, before)


_kernel = dispatch.kernel_op("avg_pool", "_pool", lambda *_: None)
_remembered_geometry = functools.lru_cache(maxsize=1024)(geometry)
