"""Group norm and instance norm, which can host a residual and an activation."""

import copy
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import dispatch, layout
from torch_ext._ops.activation import (
    activation_code,
    stock_activation,
)
from torch_ext._ops.arguments import expect_number, integers
from torch_ext._ops.ending import Ending, Remains
from torch_ext._ops.op import RECORDS, Fact, Flow, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run

_HOSTS: frozenset[Part] = frozenset({"residual", "activation", "rounds", "reader"})


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.group_norm(...))` of (N, C, ...). The result keeps the input's memory format.

    Args:
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
    """
    return call(input, GroupNorm(num_groups, weight, bias, eps, activation, negative_slope))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.instance_norm(...))`, with the options and the result of `group_norm`."""
    shared = None, weight, bias, eps, activation, negative_slope, None
    return call(input, InstanceNorm(*shared, running_mean, running_var, use_input_stats, momentum))


def _declare(
    name: str, arguments: str, defaults: Mapping[str, object], record: str
) -> dict[object, Any]:
    def composite(input: Tensor, *values: Any, **keywords: Any) -> Tensor:
        given = {**defaults, **dict(zip(defaults, values, strict=False)), **keywords}
        return run(input, (RECORDS[record].from_call(name, given),))

    ending = "float eps=1e-05, *, str? activation=None, float negative_slope=0.01) -> Tensor"
    public = dispatch.define_composite_op(f"{name}(Tensor input, {arguments}, {ending}", composite)
    return {
        getattr(F, name): defaults,
        public: {**defaults, "activation": None, "negative_slope": 0.01},
    }


@dataclasses.dataclass(eq=False)
class GroupNorm(Step):
    num_groups: Any = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    activation: str | None = None
    negative_slope: float = 0.01
    residual: Tensor | None = None

    name = "group_norm"
    differentiable = "weight", "bias", "residual"
    layers: ClassVar[tuple[type[torch.nn.Module], ...]] = (torch.nn.GroupNorm,)
    functions: ClassVar = _declare(
        name,
        "int num_groups, Tensor? weight=None, Tensor? bias=None",
        {"num_groups": None, "weight": None, "bias": None, "eps": 1e-5},
        "GroupNorm",
    )

    rounds = False  # its only reader is a product, which would round it to autocast's dtype at once
    readers_weight: Any = dataclasses.field(default=None, init=False)  # of that product

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        if self.is_stand_in or self.has_absorbed:
            return self.reference(self.check(input))
        options = {"activation": self.activation, "negative_slope": self.negative_slope}
        return dispatch.call_op(self.name, None, input, *self._stock_arguments(), **options)

    def _stock_arguments(self) -> tuple[Any, ...]:
        return self.num_groups, self.weight, self.bias, self.eps

    def check(self, input: Tensor) -> Tensor:
        self.code = activation_code(self.name, self.activation)
        dispatch.expect_tensors_or_none(self.name, weight=self.weight, bias=self.bias)
        expect_number(self.name, "eps", self.eps)
        self._check_own(input)
        return input

    def _check_own(self, input: Tensor) -> None:
        (self.num_groups,) = integers(self.name, "num_groups", self.num_groups, 1)

    def takes(self, input: Tensor) -> bool:
        """Stock refuses a single value, and has dtypes and kinds of tensors of its own."""
        if not self.is_stand_in:
            return True
        is_ordinary = dispatch.are_ordinary(input, self.weight, self.bias)
        return (
            is_ordinary
            and input.is_floating_point()
            and input.dim() > 1
            and input.numel() > input.size(1)
        )

    def reference(self, input: Tensor) -> Tensor:
        output = getattr(F, self.name)(input, *self._stock_arguments())
        output = output if self.residual is None else output + self.residual
        return stock_activation(output, self.code, self.negative_slope)

    def result_dtype(self, input: Tensor) -> torch.dtype:
        lower = dispatch.autocast_dtype(input) if input.is_cuda and input.itemsize == 2 else None
        return (
            input.dtype
            if lower is None or (self.rounds and lower is input.dtype)
            else torch.float32
        )

    def cast(self, input: Tensor) -> Tensor:
        self.readers_weight = None
        if dispatch.autocast_dtype(input) is None or input.dtype is torch.float64:
            return input
        input = input.to(self.result_dtype(input))
        for name in ("weight", "bias"):
            one = getattr(self, name)
            if one is not None and one.itemsize == 2 and one.dtype is not input.dtype:
                setattr(self, name, one.float())
        return input

    def tensors(self) -> Tensors:
        return self.weight, self.bias, self.residual

    def _given_statistics(self) -> Tensors:
        return None, None

    def _track(self, input: Tensor, statistics: Tensor) -> None:
        """Updates the running statistics, if there are any."""

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (weight, bias, residual) = flow.tensor, self.tensors()
        given = self._given_statistics()
        # Backward works the activation's input out again, but cannot see past a residual.
        is_kept = bool(residual is not None and self.code and flow.differentiates)
        ending = self.ending = Ending(self.code, self.negative_slope, residual is not None, is_kept)
        arguments = input, self.num_groups, weight, bias, *given, ending.kernels_code
        output, statistics = _forward(*arguments, self.negative_slope, self.eps, residual)
        self._track(input, statistics)
        flow.tensor = ending.finish(output)
        return input, weight, bias, *ending.keep(residual, output), statistics, *given

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        input, weight, bias, _, value, statistics, *given = kept
        gradient, code = self.ending.backward(flow.tensor, value), self.code if value is None else 0
        arguments = input, self.num_groups, weight, bias, *given, code, self.negative_slope
        flow.tensor, *found = _backward(*arguments, gradient, statistics, needs[0])
        return *found, gradient if self.ending.has_residual else None

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        return *kept[:3], self.ending.restore(kept[3], gradient)

    def replay(self, input: Tensor, tensors: Sequence[Any], kept: Kept) -> Tensor:
        (weight, bias, residual), (*_, own_residual, value, _, mean, variance) = tensors, kept
        rows = input.to(dispatch.accumulator_of(input.dtype))
        rows = rows.reshape(len(input), self.num_groups or input.size(1), -1)
        if mean is None:
            variance, mean = torch.var_mean(rows, 2, correction=0)
        output = ((rows - mean[..., None]) * (variance[..., None] + self.eps).rsqrt()).view(
            input.shape
        )
        shape = -1, *[1] * (input.dim() - 2)
        output = output if weight is None else output * weight.view(shape)
        output = output if bias is None else output + bias.view(shape)
        output = (output if residual is None else output + residual).to(input.dtype)
        return self.ending.replay(output, Remains(own_residual, value))

    def hosts(self) -> frozenset[Part]:
        return _HOSTS if self.activation is None else frozenset()

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.ending.has_residual, "with a residual", "residual sums"),
            Fact(self.activation is not None, f"with {self.activation}", "activations"),
        )

    @classmethod
    def from_layer(cls, layer: Any) -> "GroupNorm":
        return cls(layer.num_groups, *dispatch.weight_and_bias(layer), layer.eps)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    def accepts(self, input: Tensor | None) -> bool:
        return self.num_groups is None or type(self.num_groups) is int

    def has_usual_strides(self, input: Tensor) -> bool:
        """Stock's result may be contiguous. A channels-last filter gives the same for either."""
        if not dispatch.are_ordinary(input) or input.is_contiguous():
            return True
        weight = self.readers_weight
        is_hidden = (
            weight is not None and input.dim() == weight.dim() == 4 and layout.is_only_last(weight)
        )
        return (
            is_hidden and layout.is_only_last(input) and not (input.is_cuda and input.itemsize == 8)
        )


@dataclasses.dataclass(eq=False)
class InstanceNorm(GroupNorm):
    running_mean: Any = None
    running_var: Any = None
    use_input_stats: bool = True
    momentum: float = 0.1

    name = "instance_norm"
    layers = torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d
    functions: ClassVar = _declare(
        name,
        "Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, Tensor? weight=None, "
        "Tensor? bias=None, bool use_input_stats=True, float momentum=0.1",
        dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
        | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
        "InstanceNorm",
    )

    def _stock_arguments(self) -> tuple[Any, ...]:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        return *vectors, self.use_input_stats, self.momentum, self.eps

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        if input.dim() == self.unbatched_rank:
            return super().as_op(input[None])[0]
        return super().as_op(input)

    def _check_own(self, input: Tensor) -> None:
        running = {"running_mean": self.running_mean, "running_var": self.running_var}
        expect_number(self.name, "momentum", self.momentum)
        if self.unbatched_rank is not None and input.dim() != self.unbatched_rank + 1:
            expected = f"input of {self.unbatched_rank} or {self.unbatched_rank + 1} dimensions"
            raise ValueError(f"torch_ext.{self.name}: expected {expected}, got {list(input.shape)}")
        if self.use_input_stats and math.prod(input.shape[2:]) == 1:
            expected = "input of shape [N, C, ...] with more than one value in a plane"
            raise ValueError(f"torch_ext.{self.name}: expected {expected}, got {list(input.shape)}")
        if self.use_input_stats and self.running_mean is self.running_var is None:
            return
        dispatch.expect_tensors(self.name, **running)
        for name, one in running.items():
            if one.device != input.device:
                expected = f"on {input.device} like input, got {one.device}"
            elif one.shape != input.shape[1:2] or not one.is_floating_point():
                got = f"{one.dtype} and {list(one.shape)}"
                expected = f"to be floating and of shape {list(input.shape[1:2])}, got {got}"
            else:
                continue
            raise RuntimeError(f"torch_ext.{self.name}: expected {name} {expected}")

    def result_dtype(self, input: Tensor) -> torch.dtype:
        return input.dtype

    def _given_statistics(self) -> Tensors:
        return (None, None) if self.use_input_stats else (self.running_mean, self.running_var)

    def _track(self, input: Tensor, statistics: Tensor) -> None:
        if self.written() and input.numel():
            count, (mean, _, variance) = math.prod(input.shape[2:]), statistics.mean(1)
            news = mean, variance * (count / (count - 1))
            for running, new in zip(self.written(), news, strict=True):
                running.detach().copy_(running.detach().to(new).lerp(new, self.momentum))

    def written(self) -> Sequence[Tensor]:
        is_tracking = self.use_input_stats and self.running_mean is not None
        return (self.running_mean, self.running_var) if is_tracking else ()

    @classmethod
    def from_layer(cls, layer: Any) -> "InstanceNorm":
        step = cls(None, *dispatch.weight_and_bias(layer), layer.eps)
        step.running_mean, step.running_var = layer.running_mean, layer.running_var
        step.use_input_stats = layer.training or not layer.track_running_stats
        step.momentum, step.unbatched_rank = layer.momentum or 0.0, layer._get_no_batch_dim()
        return step

    def probe(self) -> tuple[Step, Hashable]:
        twin = copy.copy(self)
        if self.use_input_stats:
            twin.running_mean = twin.running_var = None
        return twin, self.use_input_stats


def _fake_forward(input: Tensor, groups: int | None, *_: object) -> tuple[Tensor, Tensor]:
    torch._check(
        input.dim() > 1,
        lambda: (
            f"torch_ext.group_norm: expected input of shape [N, C, ...], got {list(input.shape)}"
        ),
    )
    sizes = 3, input.size(0), max(groups, 0) if groups else input.size(1)
    statistics = input.new_empty(sizes, dtype=dispatch.accumulator_of(input.dtype))
    return layout.empty_in_format_of(input, input.shape), statistics


def _fake_backward(input: Tensor, _: object, *others: Any) -> Tensors:
    grad_input = layout.empty_in_format_of(input, input.shape) if others[-1] else None
    return grad_input, *(None if one is None else one.new_empty(one.shape) for one in others[:2])


_forward = dispatch.kernel_op("group_norm", "_group_norm_forward", _fake_forward)
_backward = dispatch.kernel_op("group_norm", "_group_norm_backward", _fake_backward)
