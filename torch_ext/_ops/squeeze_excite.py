"""Squeeze-excite, which can host the norm before it, and a residual and an activation after it."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.utils.flop_counter import register_flop_formula

from torch_ext._ops import dispatch
from torch_ext._ops.activation import (
    activation_code,
    stock_activation,
)
from torch_ext._ops.batch_norm import Norm, as_applied, take_pending
from torch_ext._ops.batch_norm_kernels import fake_moments
from torch_ext._ops.ending import Ending, Remains
from torch_ext._ops.layout import empty_in_format_of, empty_with_strides_of
from torch_ext._ops.op import Fact, Flow, Gate, Kept, Part, Step, Tensors
from torch_ext._ops.run import call, run

_OP = "squeeze_excite"
GATES = "sigmoid", "hardsigmoid"
PARAMETERS = "reduce_weight", "reduce_bias", "expand_weight", "expand_bias"
_HOSTS: frozenset[Part] = frozenset({"prologue", "residual", "activation", "excites"})


def squeeze_excite(
    input: Tensor,
    reduce_weight: Tensor,
    reduce_bias: Tensor | None,
    expand_weight: Tensor,
    expand_bias: Tensor | None,
    *,
    activation: str | None = "relu",
    gate: str = "sigmoid",
) -> Tensor:
    """`input * gate(expand(activation(reduce(input.mean((-2, -1))))))`.

    Args:
        input: (N, C, H, W) or (C, H, W). The result keeps its memory format.
        reduce_weight, reduce_bias: (R, C) or (R, C, 1, 1), and (R,) or None.
        expand_weight, expand_bias: (C, R) or (C, R, 1, 1), and (C,) or None.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        gate: "sigmoid" or "hardsigmoid".
    """
    parameters = reduce_weight, reduce_bias, expand_weight, expand_bias
    return call(input, Excite(*parameters, activation, gate))


def check_options(activation: str | None, gate: str) -> int:
    """Returns the activation's code."""
    if gate not in GATES:
        raise ValueError(f"torch_ext.{_OP}: expected gate to be one of {GATES}, got {gate!r}")
    return activation_code(_OP, activation)


def _excite(input: Tensor, *parameters: Any, **options: Any) -> Tensor:
    arguments = _DEFAULTS | dict(zip(PARAMETERS, parameters, strict=True)) | options
    return run(input, (Excite.from_call(_OP, arguments),))


_PUBLIC = dispatch.define_composite_op(
    f"{_OP}(Tensor input, Tensor reduce_weight, Tensor? reduce_bias, Tensor expand_weight, "
    'Tensor? expand_bias, *, str? activation="relu", str gate="sigmoid") -> Tensor',
    _excite,
)
_DEFAULTS = dict.fromkeys(PARAMETERS) | {"activation": "relu", "gate": "sigmoid"}


@dataclasses.dataclass(eq=False)
class Excite(Step):
    """`activation` is the one after the residual. A pattern fills in the fields of a blank step."""

    reduce_weight: Any = None
    reduce_bias: Tensor | None = None
    expand_weight: Any = None
    expand_bias: Tensor | None = None
    hidden_activation: str | None = None
    gate: str = "sigmoid"
    hidden_slope: float = 0.01
    residual: Tensor | None = None
    activation: str | None = None
    negative_slope: float = 0.01

    name = _OP
    unbatched_rank = 3
    differentiable = *PARAMETERS, "residual"
    functions: ClassVar = {_PUBLIC: _DEFAULTS}

    prologue: Norm | None = dataclasses.field(default=None, init=False)

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        if self.has_absorbed:
            return self.reference(self.check(input))
        options = {"activation": self.hidden_activation, "gate": self.gate}
        return dispatch.call_op(_OP, None, input, *self.tensors()[:-1], **options)

    def check(self, input: Tensor) -> Tensor:
        self.hidden_code = check_options(self.hidden_activation, self.gate)
        self.code = activation_code(_OP, self.activation)
        pairs = zip(PARAMETERS, self.tensors(), strict=False)
        given = {name: one for name, one in pairs if one is not None or name.endswith("weight")}
        dispatch.expect_tensors(_OP, **given)
        return input

    def takes(self, input: Tensor) -> bool:
        """Stock's calls also broadcast, promote, and let an empty image through."""
        if not self.is_stand_in:
            return True
        reduce = self.reduce_weight
        expand = self.expand_weight
        lower = dispatch.autocast_dtype(input)
        return (
            input.dim() == 4
            and input.numel() > 0
            and input.is_floating_point()
            and (lower is None or input.dtype is lower or input.itemsize > 2)
            and reduce.size(1) == expand.size(0)
            and reduce.size(0) > 0
        )

    def reference(self, input: Tensor) -> Tensor:
        def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return F.conv2d(x, weight if weight.dim() == 4 else weight[..., None, None], bias)

        hidden = product(input.mean((-2, -1), True), self.reduce_weight, self.reduce_bias)
        hidden = stock_activation(hidden, self.hidden_code, self.hidden_slope)
        logits = product(hidden, self.expand_weight, self.expand_bias)
        output = input * (logits.sigmoid() if self.gate == "sigmoid" else F.hardsigmoid(logits))
        output = output if self.residual is None else output + self.residual
        return stock_activation(output, self.code, self.negative_slope)

    def cast(self, input: Tensor) -> Tensor:
        """Under autocast, the kernels take fp32 parameters as they are."""
        if dispatch.autocast_dtype(input) is not None:
            for name, one in zip(PARAMETERS, self.tensors(), strict=False):
                if one is not None and one.itemsize == 2 and one.dtype is not input.dtype:
                    setattr(self, name, one.float())
        return input

    def tensors(self) -> Tensors:
        parameters = self.reduce_weight, self.reduce_bias, self.expand_weight, self.expand_bias
        return *parameters, self.residual

    def applies_norm(self, input: Tensor, norm: Norm) -> bool:
        return True

    def _options(self) -> tuple[int, float, bool]:
        return self.hidden_code, self.hidden_slope, self.gate == "hardsigmoid"

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, (*parameters, residual) = flow.tensor, self.tensors()
        self.prologue, norm = take_pending(flow)
        is_kept = bool(self.code and flow.differentiates)
        ending = self.ending = Ending(self.code, self.negative_slope, residual is not None, is_kept)
        self.is_pending = following is not None and following.applies_gate()
        if self.is_pending:
            gates, saved = _gates(input, *parameters, *self._options(), *norm)
            flow.gate = Gate(gates, norm)
            return input, *parameters, *Remains(), saved

        after = residual, ending.kernels_code, self.negative_slope
        output, saved = _forward(input, *parameters, *self._options(), *norm, *after)
        flow.tensor = ending.finish(output)
        return input, *parameters, *ending.keep(residual, output), saved

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (*arguments, _, value, saved), norm = kept, self.prologue
        gradient = self.ending.backward(flow.tensor, value)
        flow.tensor, *found, moments = _backward(
            *arguments,
            *self._options(),
            *as_applied(norm, before),
            gradient,
            saved,
            norm is not None and norm.training,
            needs[0],
        )
        if norm is not None:
            flow.moments, flow.is_finished = moments, True
        return *found, gradient if self.ending.has_residual else None

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        *others, residual, _, _ = kept
        return *others, self.ending.restore(residual, gradient)

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        bare = copy.copy(self)
        bare.code = 0
        return self.ending.replay(Step.replay(bare, input, tensors, ()), Remains(*kept[-3:-1]))

    def hosts(self) -> frozenset[Part]:
        return _HOSTS

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.is_stand_in, "a whole squeeze-excite", "squeeze-excites"),
            Fact(self.prologue is not None, "applies a norm"),
            Fact(self.is_pending, "its gate applied by the next layer"),
            Fact(self.ending.has_residual, "with a residual", "residual sums"),
            Fact(self.activation is not None, f"with {self.activation}", "activations"),
        )

    def is_left_to_compiler(self, input: Tensor) -> bool:
        """Unless it has a norm to apply, Inductor can fuse both its passes with its neighbours."""
        return self.is_stand_in

    @classmethod
    def may_lie_within(cls, block: Module) -> bool:
        shapes = [
            (layer.in_channels, layer.out_channels)
            for child in block.children()
            for layer in (child if isinstance(child, torch.nn.Sequential) else [child])
            if type(layer) is torch.nn.Conv2d and layer.kernel_size == (1, 1)
        ]
        return any(a == b[::-1] and a[0] > a[1] for a, b in itertools.pairwise(shapes))

    @classmethod
    def from_layer(cls, layer: Any) -> "Excite":
        (reduce, reduce_bias), (expand, expand_bias) = map(
            dispatch.weight_and_bias, (layer.fc1, layer.fc2)
        )
        return cls(reduce, reduce_bias, expand, expand_bias, layer.activation, layer.gate)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        given = dict(arguments)
        return cls(hidden_activation=given.pop("activation"), **given)


def _fake_forward(input: Tensor, reduce_weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    torch._check(
        input.dim() == 4 and reduce_weight.dim() in (2, 4),
        lambda: (
            f"torch_ext.{_OP}: expected input of shape [N, C, H, W] or [C, H, W] and reduce_weight "
            f"of shape [R, C], got {list(input.shape)} and {list(reduce_weight.shape)}"
        ),
    )
    sizes = input.size(0), 2 * (input.size(1) + reduce_weight.size(0))
    saved = input.new_empty(sizes, dtype=dispatch.accumulator_of(input.dtype))
    return empty_in_format_of(input, input.shape), saved


def _fake_gates(input: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape[:2]), _fake_forward(input, *others)[1]


def _fake_backward(input: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    parameters, statistics, needs_input = others[:4], others[7], others[-1]
    return (
        empty_in_format_of(input, input.shape) if needs_input else None,
        *(None if one is None else empty_with_strides_of(one) for one in parameters),
        fake_moments(input, int(statistics is not None)),
    )


def _register_flops(op: object, products: int) -> None:
    @register_flop_formula(op)
    def count(input: Sequence[int], reduce_weight: Sequence[int], *_: object, **__: object) -> int:
        return products * 2 * input[0] * input[1] * reduce_weight[0]


_forward = dispatch.kernel_op(_OP, "_squeeze_excite_forward", _fake_forward)
_gates = dispatch.kernel_op(_OP, "_squeeze_excite_gates", _fake_gates)
_backward = dispatch.kernel_op(_OP, "_squeeze_excite_backward", _fake_backward)
_register_flops(torch.ops.torch_ext._squeeze_excite_forward, 2)
_register_flops(torch.ops.torch_ext._squeeze_excite_gates, 2)
_register_flops(torch.ops.torch_ext._squeeze_excite_backward, 4)
