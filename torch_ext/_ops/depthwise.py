"""Depthwise convolution, which can host the norms on either side of it and an activation."""

import copy
import dataclasses
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import depthwise_kernels as kernels
from torch_ext._ops import dispatch, layout
from torch_ext._ops.activation import (
    CLAMPS,
    activation_backward,
    activation_code,
    activation_forward,
    stock_activation,
)
from torch_ext._ops.arguments import Size, axes_of, integers
from torch_ext._ops.batch_norm import Norm, as_applied, as_running, take_pending
from torch_ext._ops.depthwise_kernels import Window
from torch_ext._ops.op import Fact, Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run

_NAMES = {1: "depthwise_conv1d", 2: "depthwise_conv2d", 3: "depthwise_conv3d"}
_STOCK = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_PADDINGS = {1: ("same", "valid", "causal"), 2: ("same", "valid"), 3: ("same", "valid")}
_PLAIN_WINDOW = [int] * 8
_BETWEEN_NORMS: frozenset[Part] = frozenset({"activation", "border", "prologue", "epilogue"})


def depthwise_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv1d(input, weight, bias, stride, padding, dilation, groups=C))`.

    As `depthwise_conv2d`, for an input of (N, C, L) or (C, L) and a weight of
    (C * multiplier, 1, K). `padding` may also be "causal": all of it goes before the sequence.
    """
    return call(
        input,
        Depthwise(1, weight, bias, stride, padding, dilation, activation, negative_slope),
        out,
    )


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv2d(input, weight, bias, stride, padding, dilation, groups=C))`.

    Args:
        input: (N, C, H, W) or (C, H, W), with any strides. The result keeps its memory format.
        weight: (C * multiplier, 1, kH, kW).
        bias: (C * multiplier,).
        stride: one number, or one each for height and width.
        padding: as `stride`, or "same" or "valid".
        dilation: as `stride`.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
        out: receives the result, whatever its strides. Such a call is not differentiable.
    """
    return call(
        input,
        Depthwise(2, weight, bias, stride, padding, dilation, activation, negative_slope),
        out,
    )


def plan(
    input: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    *,
    backward: bool = False,
    limits: Sequence[int] = (),
) -> dict[str, Any]:
    """The kernel, tile and workspace of a call, on the input's device or on a GPU with `limits`:
    its multiprocessors, shared bytes a block, compute capability and largest cluster."""
    window = _window(input.dim() - 2, weight, stride, padding, dilation)
    described = torch.ops.torch_ext._depthwise_plan(input, weight, window, backward, limits)
    return dict(json.loads(described))


def cast_arguments(
    op: str, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Applies autocast, under which the kernels round fp32 parameters as they load them."""
    dtype, lower = input.dtype, dispatch.autocast_dtype(input)
    if lower is not None and dtype is not lower and dtype in dispatch.AUTOCAST_SOURCES:
        input, dtype = input.to(dtype=lower), lower

    def cast(name: str, value: Tensor) -> Tensor:
        if dtype is lower and value.dtype in dispatch.AUTOCAST_SOURCES:
            return value if value.dtype is torch.float32 else value.to(dtype)
        expected, got = (str(t.dtype).removeprefix("torch.") for t in (input, value))
        raise RuntimeError(
            f"torch_ext.{op}: expected {name} to be {expected} like input, got {got}"
        )

    return (
        input,
        weight if weight.dtype is dtype else cast("weight", weight),
        bias if bias is None or bias.dtype is dtype else cast("bias", bias),
    )


def _window(axes: int, weight: Tensor, stride: Size, padding: Size | str, dilation: Size) -> Window:
    if axes == 2 and type(stride) is type(padding) is type(dilation) is tuple:  # as in a layer
        window = stride + padding[:1] + padding + padding[1:] + dilation
        if len(stride) == len(padding) == 2 and [*map(type, window)] == _PLAIN_WINDOW:
            return window
    op = _NAMES[axes]
    stride = integers(op, "stride", stride, axes)
    dilation = integers(op, "dilation", dilation, axes)
    if not isinstance(padding, str):
        pads = integers(op, "padding", padding, axes)
        return (*stride, *(pads[side // 2] for side in range(2 * axes)), *dilation)
    if padding not in _PADDINGS[axes]:
        *others, last = map(repr, _PADDINGS[axes])
        raise ValueError(
            f"torch_ext.{op}: expected padding to be numbers, {', '.join(others)} or {last}, "
            f"got {padding!r}"
        )
    if padding == "valid" or weight.dim() != 2 + axes:
        return (*stride, *(0, 0) * axes, *dilation)
    if padding == "same" and stride != (1,) * axes:
        raise RuntimeError(f"torch_ext.{op}: expected stride 1 with padding='same', got {stride}")
    sides: list[int] = []
    for step, size in zip(dilation, weight.shape[2:], strict=True):
        total = step * (int(size) - 1)
        sides += (total, 0) if padding == "causal" else (total // 2, total - total // 2)
    return (*stride, *sides, *dilation)


def declare(axes: int, record: Callable[..., Step]) -> object:
    def convolve(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return run(input, (record(axes, *arguments, **keywords),))

    def convolve_into(out: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> None:
        run(input, (record(axes, *arguments, **keywords),), out)

    op, size = _NAMES[axes], f"int[{axes}]"
    for overload, padding in (("", f"{size} padding=0"), (".padding", 'str padding="valid"')):
        arguments = (
            f"Tensor input, Tensor weight, Tensor? bias=None, {size} stride=1, {padding}, "
            f"{size} dilation=1, *, str? activation=None, float negative_slope=0.01"
        )
        # Not an `out=` overload, for which older compilers insist on a contiguous tensor.
        into = f"_{op}_into{overload}(Tensor(a!) result, {arguments}) -> ()"
        dispatch.define_composite_op(into, convolve_into)
        packet = dispatch.define_composite_op(f"{op}{overload}({arguments}) -> Tensor", convolve)
    return packet


_DEFAULTS = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1}
STOCK_DEFAULTS = _DEFAULTS | {"groups": 1}
OWN_DEFAULTS = _DEFAULTS | {"activation": None, "negative_slope": 0.01}


class Border(NamedTuple):
    """The arguments of an `F.pad` before the convolution."""

    sides: Sequence[int]
    mode: str


@dataclasses.dataclass(eq=False)
class Depthwise(Step):
    axes: int
    weight: Tensor
    bias: Tensor | None = None
    stride: Size = 1
    padding: Size | str = 0
    dilation: Size = 1
    activation: str | None = None
    negative_slope: float = 0.01
    border: Border | None = None

    differentiable = "weight", "bias"
    layers = torch.nn.Conv1d, torch.nn.Conv2d
    functions: ClassVar = dict.fromkeys([torch.conv1d, torch.conv2d], STOCK_DEFAULTS)
    pins_layout = True

    channels = 0  # that a layer expects. The function would take half for a multiplier of two.
    prologue: Norm | None = dataclasses.field(default=None, init=False)
    measures = folds = has_own_border = False
    may_keep_input = False  # where stock keeps a padded copy, and lets the input be changed

    def __post_init__(self) -> None:
        self.name, self.unbatched_rank = _NAMES[self.axes], 1 + self.axes

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        self._expect_channels(input)
        op, axes, input = self.name, self.axes, self._with_border(input)
        padding = self.padding
        arguments = (
            *(input, self.weight, self.bias, integers(op, "stride", self.stride, axes)),
            padding if isinstance(padding, str) else integers(op, "padding", padding, axes),
            integers(op, "dilation", self.dilation, axes),
        )
        keywords = {"activation": self.activation, "negative_slope": self.negative_slope}
        return dispatch.call_op(op, out, *arguments, **keywords)

    def check(self, input: Tensor) -> Tensor:
        if not isinstance(self.weight, Tensor):
            dispatch.expect_tensors(self.name, weight=self.weight)
        self.window = _window(self.axes, self.weight, self.stride, self.padding, self.dilation)
        self.code = activation_code(self.name, self.activation)
        if self.border is None or self._takes_border(input, *self.border):
            return input
        return self._with_border(input)

    def _takes_border(self, input: Tensor, sides: Sequence[int], mode: str) -> bool:
        """Makes it the kernel's own padding, unless a GPU would then lose its tuned kernel."""
        axes, window = self.axes, list(self.window)
        if mode != "constant" or (torch.is_grad_enabled() and not self.may_keep_input):
            return False
        is_plain = all(type(side) is int and side >= 0 for side in sides)
        if not (is_plain and len(sides) in (2, 2 * axes) and layout.is_usual(input)):
            return False
        for index, side in enumerate(sides):  # which begin with the last axis
            window[3 * axes - 2 - index + 2 * (index % 2)] += side
        if input.is_cuda and axes == 2:
            pads, filters = window[2:6], self.weight.shape[2:]
            is_half = all(2 * pad < size for pad, size in zip(pads[::2], filters, strict=False))
            if pads[::2] != pads[1::2] or not is_half:
                return False
        self.window, self.border = tuple(window), None
        self.has_own_border = True
        return True

    def _with_border(self, input: Tensor) -> Tensor:
        return input if self.border is None else F.pad(input, *self.border)

    def _expect_channels(self, input: Tensor) -> None:
        """Not part of `check`, which sees the run's input."""
        axis = -1 - self.axes
        is_image = isinstance(input, Tensor) and input.dim() > self.axes
        if self.channels and is_image and input.size(axis) != self.channels:
            raise RuntimeError(
                f"torch_ext.nn.DepthwiseConv{self.axes}d: expected input with {self.channels} "
                f"channels, got shape {list(input.shape)}"
            )

    def reference(self, input: Tensor) -> Tensor:
        self._expect_channels(input)
        axes, window = self.axes, self.window
        before, after = window[axes : 3 * axes : 2], window[axes + 1 : 3 * axes : 2]
        if before != after:
            input = F.pad(
                input, [pad for d in reversed(range(axes)) for pad in (before[d], after[d])]
            )
            before = (0,) * axes
        sizes = window[:axes], before, window[-axes:], input.size(-1 - axes)
        output = _STOCK[axes](input, self.weight, self.bias, *sizes)
        return stock_activation(output, self.code, self.negative_slope)

    def cast(self, input: Tensor) -> Tensor:
        input, self.weight, self.bias = cast_arguments(self.name, input, self.weight, self.bias)
        return input

    def tensors(self) -> Tensors:
        return self.weight, self.bias

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        window = _window(self.axes, self.weight, self.stride, self.padding, self.dilation)
        filters = self.weight.shape
        if len(filters) != 4 or 0 in window[:2]:
            return sizes  # the op will say what is wrong
        spare_h = sizes[2] + window[2] + window[3] - window[6] * (filters[2] - 1) - 1
        spare_w = sizes[3] + window[4] + window[5] - window[7] * (filters[3] - 1) - 1
        return sizes[0], filters[0], spare_h // window[0] + 1, spare_w // window[1] + 1

    def applies_norm(self, input: Tensor, norm: Norm) -> bool:
        self.hosting = kernels.hosting(input, self.weight, self.window)
        return self.hosting.pays(norm.can_defer) if norm.training else self.hosting.running

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, first = flow.tensor, flow.pending
        assert first is None or isinstance(first, Norm)
        self._expect_channels(input)
        convolution = input, self.weight, self.bias, self.window
        activation = self.code, self.negative_slope
        is_inference = not flow.differentiates and (first is None or first.statistics is None)
        second = following if isinstance(following, Norm) and not self.code else None
        if second is not None and second.group is None:
            hosting = self.hosting if first else kernels.hosting(input, self.weight, self.window)
            self.measures = second.training and hosting.pays(first is not None)
            second.can_defer = self.measures and kernels.finishes_norms(input)
            self.folds = second.is_folded = hosting.folds and is_inference and not second.training

        if first is None and not (self.measures or self.folds):
            flow.tensor = kernels.forward(*convolution, *activation)
            # Stock's ReLU6 does not keep its result, so its caller may change that in place.
            is_kept = self.code in CLAMPS and not (self.has_absorbed and self.activation == "relu6")
            return input, self.weight, self.bias, flow.tensor if is_kept else None
        self.prologue = first
        if is_inference and not self.measures:
            flow.pending = None
            after = as_running(second) if self.folds else (*as_running(None)[:-2], *activation)
            flow.tensor = kernels.normed_infer(*convolution, *as_running(first), *after)
            return ()

        _, before = take_pending(flow)
        output, moments = kernels.normed_forward(*convolution, *before, self.measures)
        flow.moments = moments if self.measures else None
        flow.tensor = activation_forward(output, *activation) if self.code else output
        return None if first else input, self.weight, self.bias, output if self.code else None

    def forward_into(self, input: Tensor, out: Tensor) -> None:
        kernels.forward_out(
            input, self.weight, self.bias, self.window, self.code, self.negative_slope, out
        )

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, bias, output), gradient, code = kept, flow.tensor, self.code
        if output is not None:  # or else the kernel op convolves again, for the activation's input
            gradient, code = activation_backward(gradient, output, code, self.negative_slope), 0
        after, flow.unfinished = flow.unfinished or (), None
        if self.prologue is None and not after:
            convolution = input, weight, bias, self.window
            flow.tensor, *found = kernels.backward(
                gradient, *convolution, *needs, code, self.negative_slope
            )
            return tuple(found)
        convolution = input if self.prologue is None else before[0], weight, bias, self.window
        norm = as_applied(self.prologue, before)
        flow.tensor, moments, *found = kernels.normed_backward(
            gradient, *convolution, *norm, *needs[1:], *after
        )
        flow.moments = None if self.prologue is None else moments
        return tuple(found)

    def hosts(self) -> frozenset[Part]:
        if self.activation is not None:
            return frozenset()
        if self.border is not None:
            return frozenset({"activation"})
        if self.axes == 1:
            return frozenset({"activation", "border"})
        is_3x3 = self.weight.shape == (self.channels, 1, 3, 3) and self.channels % 2 == 0
        slides = self.stride in (1, (1, 1), [1, 1]) and self.dilation in (1, (1, 1), [1, 1])
        return _GATED if is_3x3 and slides and type(self.padding) is not str else _BETWEEN_NORMS

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.prologue is not None, "applies a norm"),
            Fact(self.has_own_border, "with its padding", "paddings"),
            Fact(self.measures, "measures for a norm"),
            Fact(self.folds, "with a norm folded in"),
            Fact(self.activation is not None, f"with {self.activation}", "activations"),
        )

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        if not layer.groups == layer.in_channels > 1:
            return "it is not depthwise"
        if "_conv_forward" in layer.__dict__:
            return "its _conv_forward was replaced"
        return None

    @classmethod
    def from_layer(cls, layer: Any) -> "Depthwise":
        weight, bias = dispatch.weight_and_bias(layer)
        step = cls(
            len(layer.kernel_size), weight, bias, layer.stride, layer.padding, layer.dilation
        )
        step.channels = layer.groups
        if layer.padding_mode != "zeros":
            step.border = Border(layer._reversed_padding_repeated_twice, layer.padding_mode)
            step.padding = 0
        return step

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        given = {name: value for name, value in arguments.items() if name != "groups"}
        step = cls(axes_of(function), **given)
        step.channels = arguments.get("groups", 0)
        return step

    @classmethod
    def may_lie_within(cls, block: Module) -> bool:
        own = *block.parameters(recurse=False), *block.buffers(recurse=False)
        shapes = (one.shape for one in own if not torch.nn.parameter.is_lazy(one))
        return any(len(shape) in (3, 4, 5) and shape[0] > shape[1] == 1 for shape in shapes)

    def accepts(self, input: Tensor | None) -> bool:
        self.channels = self.channels if input is None else input.size(-1 - self.axes)
        return dispatch.is_known(self.weight.size(1) == 1) and not dispatch.is_known(
            self.channels <= 1
        )

    def takes(self, input: Tensor) -> bool:
        return input.is_floating_point() or not self.is_stand_in  # stock has complex and integers

    def has_usual_strides(self, input: Tensor) -> bool:
        if input.dim() != 4:
            return input.is_contiguous() and self.weight.is_contiguous()
        if input.is_contiguous(memory_format=torch.channels_last):
            return not (input.is_cuda and input.dtype is torch.float64)
        return (
            input.is_contiguous() and self.weight.stride(1) != 1
        )  # or the weight is channels-last

    def probe(self) -> tuple[Step, Hashable]:
        return copy.copy(self), layout.order_of(self.weight)


_GATED: frozenset[Part] = _BETWEEN_NORMS | {"gate"}
Depthwise.functions |= {declare(axes, Depthwise): OWN_DEFAULTS for axes in (1, 2)}
