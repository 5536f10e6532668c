"""A 3x3 depthwise convolution whose channels gate one another."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_ext._ops import depthwise_kernels, dispatch
from torch_ext._ops.activation import (
    activation_backward,
    activation_code,
    activation_forward,
    stock_activation,
)
from torch_ext._ops.arguments import Size, integers
from torch_ext._ops.depthwise import cast_arguments
from torch_ext._ops.depthwise_kernels import Shape
from torch_ext._ops.layout import empty_in_format_of
from torch_ext._ops.op import Fact, Flow, HostedNorm, Kept, Step, Tensors
from torch_ext._ops.run import call, run

_OP = "depthwise_conv2d_glu"


def depthwise_conv2d_glu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Size | str = 1,
    *,
    input_activation: str | None = None,
    gate: str | None = "silu",
    interleaved: bool = False,
    negative_slope: float = 0.01,
) -> Tensor:
    """`a * gate(b)`, where `a, b = depthwise_conv2d(input_activation(input), ...).chunk(2, 1)`.

    Args:
        input: (N, C, H, W) or (C, H, W), with an even C and any strides.
        weight: (C, 1, 3, 3).
        bias: (C,).
        padding: one number, one each for height and width, "same" or "valid".
        input_activation: any activation that `depthwise_conv2d` takes.
        gate: likewise.
        interleaved: whether `a` is the even channels and `b` the odd ones, rather than halves.
        negative_slope: for "leaky_relu".
    """
    if isinstance(padding, str):
        padding = {"same": 1, "valid": 0}.get(padding, padding)
    options = input_activation, gate, interleaved, negative_slope
    return call(input, Glu(weight, bias, padding, *options))


@dataclasses.dataclass(eq=False)
class Glu(Step):
    """Keeps only its arguments. Backward computes both activations and the convolution again."""

    weight: Tensor
    bias: Tensor | None = None
    padding: Size | str = 1
    input_activation: str | None = None
    gate: str | None = "silu"
    interleaved: bool = False
    negative_slope: float = 0.01

    name = _OP
    unbatched_rank = 3
    differentiable = "weight", "bias"
    dim = -3  # that is cut in two. A stock call may name another, if its input is no batch.

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        names = "input_activation", "gate", "interleaved", "negative_slope"
        arguments = input, self.weight, self.bias, integers(_OP, "padding", self.padding, 2)
        return dispatch.call_op(
            _OP, out, *arguments, **{name: getattr(self, name) for name in names}
        )

    def check(self, input: Tensor) -> Tensor:
        dispatch.expect_tensors(_OP, weight=self.weight)
        self.pads = integers(_OP, "padding", self.padding, 2)
        self.input_code = activation_code(_OP, self.input_activation, "input_activation")
        self.gate_code = activation_code(_OP, self.gate, "gate")
        return input

    def takes(self, input: Tensor) -> bool:
        return not self.has_absorbed or (input.dim() == 4 and input.is_floating_point())

    def reference(self, input: Tensor) -> Tensor:
        activated = stock_activation(input, self.input_code, self.negative_slope)
        both = F.conv2d(activated, self.weight, self.bias, 1, self.pads, 1, input.size(-3))
        values, gates = (
            both.unflatten(-3, (-1, 2)).unbind(-3) if self.interleaved else both.chunk(2, self.dim)
        )
        return values * stock_activation(gates, self.gate_code, self.negative_slope)

    def cast(self, input: Tensor) -> Tensor:
        input, self.weight, self.bias = cast_arguments(_OP, input, self.weight, self.bias)
        return input

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        kept = flow.tensor, self.weight, self.bias
        flow.tensor = _kernel(*kept, self.pads, self.input_code, *self._gating(), None)
        return kept

    def _gating(self) -> tuple[int, float, bool]:
        return self.gate_code, self.negative_slope, bool(self.interleaved)

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        (input, weight, bias), (pad_h, pad_w) = kept, self.pads
        activation = self.input_code, self.negative_slope
        window = 1, 1, pad_h, pad_h, pad_w, pad_w, 1, 1
        is_activated = self.input_code and needs[0] and input.is_cuda and input.numel()
        if is_activated and depthwise_kernels.hosting(input, weight, window).running:
            # The activation is hosted as a norm's would be, with a mean of 0 and a deviation of 1.
            identity = torch.arange(2, dtype=torch.float32, device=input.device)
            norm = HostedNorm(identity[:, None].expand(2, input.size(1)), None, None, *activation)
            gradient = _kernel(*kept, self.pads, self.input_code, *self._gating(), flow.tensor)
            flow.tensor, _, *found = depthwise_kernels.normed_backward(
                gradient, *kept, window, *norm, *needs[1:]
            )
            return tuple(found)
        activated = activation_forward(input, *activation) if self.input_code else input
        gradient = _kernel(activated, weight, bias, self.pads, 0, *self._gating(), flow.tensor)
        flow.tensor, *found = depthwise_kernels.backward(
            gradient, activated, weight, bias, window, *needs
        )
        del gradient, activated  # so that the last kernel can have their memory
        if self.input_code and needs[0]:
            flow.tensor = activation_backward(flow.tensor, input, *activation)
        return tuple(found)

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(
                self.input_activation is not None, f"after {self.input_activation}", "activations"
            ),
            Fact(True, f"gated by {self.gate or 'half of its channels'}", "gates"),
        )

    @classmethod
    def from_layer(cls, layer: Any) -> "Glu":
        return cls(*dispatch.weight_and_bias(layer), layer.padding)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        """Of the convolution in it."""
        return cls(arguments["weight"], arguments["bias"], arguments["padding"])


def _fake(
    input: Tensor, weight: Tensor, bias: object, padding: Sequence[int], *others: object
) -> Tensor:
    sizes = [size + 2 * pad - 2 for size, pad in zip(input.shape[2:], padding, strict=False)]
    torch._check(
        input.dim() == 4 and input.size(1) % 2 == 0 and all(size > 0 for size in sizes),
        lambda: (
            f"torch_ext.{_OP}: expected input of shape [N, C, H, W] or [C, H, W], with an even C, "
            f"that is 3x3 or larger once padded, got {list(input.shape)}"
        ),
    )
    channels = input.size(1) // 2 if others[-1] is None else input.size(1)
    return empty_in_format_of(input, [input.size(0), channels, *sizes])


@register_flop_formula(torch.ops.torch_ext._glu)
def _count(input: Shape, weight: Shape, *others: object, out_shape: Shape) -> int:
    *_, gradient = others  # with which it only recomputes
    convolved = out_shape[0], input[1], *out_shape[2:]
    return depthwise_kernels.forward_flops(input, weight, convolved) if gradient is None else 0


def _gate(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return run(input, (Glu(*arguments, **keywords),))


_kernel = dispatch.kernel_op(_OP, "_glu", _fake)
dispatch.define_composite_op(
    f"{_OP}(Tensor input, Tensor weight, Tensor? bias=None, int[2] padding=1, *, "
    'str? input_activation=None, str? gate="silu", bool interleaved=False, '
    "float negative_slope=0.01) -> Tensor",
    _gate,
)
