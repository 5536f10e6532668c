"""The batch norm with fixed vectors that detection models have, on batch norm's kernels."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import batch_norm_kernels as kernels
from torch_ext._ops import dispatch
from torch_ext._ops.activation import activation_backward, stock_activation
from torch_ext._ops.batch_norm import Norm
from torch_ext._ops.layout import is_channels_last
from torch_ext._ops.op import Flow, Kept, Part, Step, Tensors

_VECTORS = "running_mean", "running_var", "weight", "bias"
_USUAL_EPS = 1e-5
_HOSTS: frozenset[Part] = frozenset({"residual", "activation"})


class _Form(NamedTuple):
    reads_eps: bool  # from the layer, or else it has the usual one written in
    children: tuple[str, ...]


def _form_of(kind: Any) -> _Form | None:
    code = getattr(kind.forward, "__code__", None)
    return None if code is None else _try_out(kind.forward, code)


@functools.lru_cache(maxsize=64)
def _try_out(forward: Callable[[object, Tensor], Tensor], code: CodeType) -> _Form | None:
    """Many packages have a class of this name, so its `forward` must show what it computes."""
    children = ("drop", "act") if "act" in code.co_names else ()
    form = _Form("eps" in code.co_names, children)
    eps = 3e-5 if form.reads_eps else _USUAL_EPS
    values = torch.linspace(-2, 3, 20, dtype=torch.float64, device="cpu").sin()
    x, (mean, var, weight, bias) = values[8:].view(2, 2, 1, 3), values[:8].view(4, 2)
    step = FrozenNorm(mean, var.abs() * eps, weight, bias, eps=eps)
    layer = SimpleNamespace(**{name: getattr(step, name) for name in _VECTORS}, eps=eps)
    layer.drop, layer.act = torch.cos, torch.exp
    try:
        found = forward(layer, x.clone())
    except Exception:  # it reads something that a frozen norm does not
        return None
    expected = step.reference(step.check(x))
    expected = expected.cos().exp() if children else expected
    return form if torch.is_tensor(found) and torch.allclose(found, expected, rtol=1e-9) else None


class FrozenNorm(Norm):
    """Nothing but its input and residual has a gradient, so backward seldom needs the input."""

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return self.reference(self.check(input))

    def result_dtype(self, input: Tensor) -> torch.dtype:
        """Under autocast too, stock's result is as wide as the vectors."""
        return torch.promote_types(input.dtype, self._vectors()[0].dtype)

    def takes(self, input: Tensor) -> bool:
        if input.dim() != 4 or input.numel() == 0 or not input.is_floating_point():
            return False
        dtype = self.result_dtype(input)
        is_widened = dtype.itemsize == 2 and dispatch.autocast_dtype(input) is not None
        like = dtype, input.device, input.shape[1:2], False
        return not is_widened and all(
            (one.dtype, one.device, one.shape, one.requires_grad) == like for one in self._vectors()
        )

    def reference(self, input: Tensor) -> Tensor:
        mean, var, weight, bias = (vector.reshape(1, -1, 1, 1) for vector in self._vectors())
        scale = weight * torch.rsqrt(var + self.eps)
        output = input * scale + (bias - mean * scale)
        output = output if self.residual is None else output + self.residual
        return stock_activation(output, self.code, self.negative_slope)

    def _vectors(self) -> list[Tensor]:
        return [getattr(self, name) for name in _VECTORS]

    def cast(self, input: Tensor) -> Tensor:
        return input.to(self.result_dtype(input))

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, *others, mask = super().forward(flow, following)
        self.format = torch.channels_last if is_channels_last(input) else torch.contiguous_format
        if self.activation is None or mask is not None:
            return None, *others, mask, None
        # As stock does, a ReLU keeps its result, which the next layer keeps anyway.
        is_relu = self.activation == "relu"
        return None if is_relu else input, *others, None, flow.tensor if is_relu else None

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        input, *others, output = kept
        if output is not None:
            gradient = activation_backward(flow.tensor, output, self.code, 0.0)
            settings = None, False, 0, 0.0, kernels.INPUT
            flow.tensor, *_ = kernels.backward(gradient, gradient, *others, *settings)
            return None, None, None
        if input is None:  # of which the kernel then takes only the layout
            input = flow.tensor = flow.tensor.contiguous(memory_format=self.format)
        return super().backward(flow, (input, *others), needs, before)

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        input, *others = kept
        return super().restore(
            (dispatch.zeros_for(gradient) if input is None else input, *others), gradient
        )

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        if kept[0] is not None:
            return super().replay(input, tensors, kept[:-1])
        with torch.no_grad(), torch._C._DisableFuncTorch():  # it is linear, with these slopes
            flow = Flow(torch.ones_like(input), False)
            slopes, *_ = self.backward(flow, kept, (True, True, False, False), ())
        output = input * flow.tensor
        return output if slopes is None or tensors[0] is None else output + tensors[0] * slopes

    def hosts(self) -> frozenset[Part]:
        return _HOSTS

    @classmethod
    def stands_for(cls, kind: type[Module]) -> bool:
        return "FrozenBatchNorm" in kind.__name__ and _form_of(kind) is not None

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        if _form_of(type(layer)) is None or not all(name in layer._buffers for name in _VECTORS):
            return "it is not a plain frozen norm"
        return None

    @classmethod
    def children_after(cls, layer: Module) -> Sequence[str]:
        form = _form_of(type(layer))
        return form.children if form else ()

    @classmethod
    def from_layer(cls, layer: Any) -> "FrozenNorm":
        form = _form_of(type(layer))
        eps = layer.eps if form and form.reads_eps else _USUAL_EPS
        mean, var, weight, bias = map(layer._buffers.get, _VECTORS)
        return cls(mean, var, weight, bias, eps=eps)
