"""Causal convolution of sequences, which may be packed into rows or go on from earlier tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_ext._ops import depthwise_kernels, dispatch, layout
from torch_ext._ops.activation import ACTIVATIONS
from torch_ext._ops.op import Fact, Flow, Kept, Step, Tensors
from torch_ext._ops.run import run

_OP = "causal_conv1d_fn"
_SILU = ACTIVATIONS.index("silu")
ACTIVATION_NAMES = None, "silu", "swish"


def has_silu(op: str, activation: object) -> bool:
    if activation not in ACTIVATION_NAMES:
        raise ValueError(
            f"torch_ext.{op}: expected activation to be None, 'silu' or 'swish', got {activation!r}"
        )
    return activation is not None


def as_parameter(parameter: Any, x: Tensor) -> Any:
    """In a dtype that the kernels read beside this input."""
    if parameter is None or parameter.dtype is x.dtype or not parameter.is_floating_point():
        return parameter
    return parameter.to(dispatch.accumulator_of(x.dtype))


def _convolve(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return run(input, (Causal(*arguments, **keywords),))


dispatch.define_composite_op(
    "causal_conv1d(Tensor input, Tensor weight, Tensor? bias=None, Tensor? seq_idx=None, "
    "Tensor? initial_states=None, *, str? activation=None) -> Tensor",
    _convolve,
)


@dataclasses.dataclass(eq=False)
class Causal(Step):
    weight: Tensor
    bias: Tensor | None = None
    seq_idx: Tensor | None = None
    initial_states: Tensor | None = None
    activation: str | None = None

    name = _OP
    differentiable = "weight", "bias", "initial_states"

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        arguments = self.weight, self.bias, self.seq_idx, self.initial_states
        return dispatch.call_op(
            "causal_conv1d", None, input, *arguments, activation=self.activation
        )

    def check(self, input: Tensor) -> Tensor:
        self.has_silu = has_silu(_OP, self.activation)
        dispatch.expect_tensors(_OP, weight=self.weight)
        dispatch.expect_tensors_or_none(
            _OP, bias=self.bias, seq_idx=self.seq_idx, initial_states=self.initial_states
        )
        return input

    def reference(self, input: Tensor) -> Tensor:
        wide, (_, width), length = (
            dispatch.accumulator_of(input.dtype),
            self.weight.shape,
            input.size(2),
        )
        states, indices = self.initial_states, self.seq_idx
        tokens = F.pad(input, (width - 1, 0)) if states is None else torch.cat([states, input], 2)
        output = (
            input.new_zeros((), dtype=wide) if self.bias is None else self.bias[:, None].to(wide)
        )
        for k in range(width):
            tap = tokens[..., k : k + length]
            if indices is not None:
                places = torch.arange(length, device=input.device) + (k + 1 - width)
                tap = tap.where((indices[:, places.clamp(min=0)] == indices)[:, None], 0)
            output = output + tap * self.weight[:, k, None].to(wide)
        output = output if indices is None else output.where(indices[:, None] >= 0, 0)
        return (F.silu(output) if self.has_silu else output).to(input.dtype)

    def cast(self, input: Tensor) -> Tensor:
        self.weight, self.bias = as_parameter(self.weight, input), as_parameter(self.bias, input)
        if (states := self.initial_states) is not None and states.is_floating_point():
            self.initial_states = states.to(input.dtype)
        return input

    def tensors(self) -> Tensors:
        return self.weight, self.bias, self.initial_states

    def _is_depthwise(self, input: Tensor) -> bool:
        """That op has these kernels too, and others for a CPU, long filters and odd lengths. It
        would round fp32 parameters, and word its errors for its own arguments."""
        weight, bias = self.weight, self.bias
        return (
            self.seq_idx is self.initial_states is None
            and (input.dim(), weight.dim()) == (3, 2)
            and 0 not in (*input.shape, *weight.shape)
            and weight.size(0) == input.size(1)
            and input.dtype in dispatch.DTYPE_CODES
            and (weight.dtype, weight.device) == (input.dtype, input.device)
            and (
                bias is None
                or (bias.shape, bias.dtype, bias.device)
                == (weight.shape[:1], input.dtype, input.device)
            )
        )

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (weight, bias, states), indices = flow.tensor, self.tensors(), self.seq_idx
        self.is_packed, self.window = indices is not None, None
        if self._is_depthwise(input):
            self.window = 1, self.weight.size(1) - 1, 0, 1
            convolution = input, self.weight[:, None], bias, self.window
            flow.tensor = depthwise_kernels.forward(*convolution, _SILU * self.has_silu, 0.0)
        else:
            flow.tensor = forward(input, weight, bias, indices, states, self.has_silu)
        self.seq_idx = None
        return input, weight, bias, states, indices

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, bias, states, indices), gradient = kept, flow.tensor
        if self.window is not None:
            convolution = input, weight[:, None], bias, self.window
            flow.tensor, grad_weight, grad_bias = depthwise_kernels.backward(
                gradient, *convolution, *needs[:3], _SILU * self.has_silu, 0.0
            )
            return None if grad_weight is None else grad_weight[:, 0], grad_bias, None
        result = layout.empty_in_format_of(input, input.shape) if needs[0] else None
        arguments = input, weight, bias, indices, states, self.has_silu, gradient, result
        flow.tensor = gradient if result is None else result
        return tuple(backward(*arguments, needs[1] or needs[2], needs[3]))

    def replay(self, input: Tensor, tensors: Sequence[Any], kept: Kept) -> Tensor:
        weight, bias, states = tensors
        twin = Causal(weight, bias, kept[4], states, self.activation)
        return twin.reference(twin.check(input))

    def describe(self) -> Sequence[Fact]:
        return Fact(self.has_silu, "with silu", "activations"), Fact(self.is_packed, "packed")


def of_last_sequence(states: Tensor, seq_idx: Tensor | None) -> Tensor:
    """Zeros those of a row's last tokens that the next token would not read."""
    if seq_idx is None or seq_idx.size(1) == 0:
        return states
    places = torch.arange(-states.size(2), 0, device=states.device) + seq_idx.size(1)
    indices = seq_idx[:, places.clamp(min=0)]
    return states.where(((indices == seq_idx[:, -1:]) & (indices >= 0))[:, None], 0)


def final_states(x: Tensor, width: int, seq_idx: Tensor | None, initial: Tensor | None) -> Tensor:
    """A channels-last copy of the tokens that the next call needs."""
    start = x.size(2) - (width - 1)
    if start >= 0:
        tokens = x[..., start:]
    else:
        tokens = (
            F.pad(x, (-start, 0))
            if initial is None
            else torch.cat([initial[..., start:].to(x), x], 2)
        )
    rows = of_last_sequence(tokens, seq_idx).transpose(1, 2)
    return rows.clone(memory_format=torch.contiguous_format).transpose(1, 2)


def backward(*arguments: Any) -> list[Any]:
    """The kernel op, with None for each gradient that it did not make."""
    return [None if one.dtype is torch.uint8 else one for one in _backward(*arguments)]


def _fake_backward(
    x: Tensor, weight: Tensor, bias: Any, _: Any, states: Any, *others: Any
) -> Tensors:
    needs_parameters, needs_states = others[-2:]
    pairs = (weight, needs_parameters), (bias, needs_parameters), (states, needs_states)
    return [
        one.new_empty(one.shape)
        if is_needed and one is not None
        else x.new_empty(0, dtype=torch.uint8)
        for one, is_needed in pairs
    ]


def _register_flops(op: object, products: int) -> None:
    @register_flop_formula(op)
    def count(x: Sequence[int], weight: Sequence[int], *_: object, **__: object) -> int:
        return products * 2 * x[0] * x[1] * x[2] * weight[1]


forward = dispatch.kernel_op(
    _OP, "_causal_forward", lambda x, *_: layout.empty_in_format_of(x, x.shape)
)
_backward = dispatch.kernel_op(_OP, "_causal_backward", _fake_backward)
_register_flops(torch.ops.torch_ext._causal_forward, 1)
_register_flops(torch.ops.torch_ext._causal_backward, 2)
