"""Batch normalisation, fused with a residual and an activation."""

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import batch_norm_kernels as kernels
from torch_ext._ops import collectives, dispatch
from torch_ext._ops.activation import PIECEWISE_LINEAR, activation_code, stock_activation
from torch_ext._ops.batch_norm_kernels import BIAS, INPUT, MOMENTS, RESIDUAL, WEIGHT
from torch_ext._ops.op import Fact, Flow, HostedNorm, Kept, Part, Step, Tensors, Unfinished
from torch_ext._ops.run import call, run

_OP = "batch_norm"
_BUFFERS = "running_mean", "running_var", "num_batches_tracked"
# Norms that go on to call their children `drop` and `act`.
_WITH_CHILDREN = (
    "timm.layers.norm_act.BatchNormAct2d",
    "timm.layers.norm_act.SyncBatchNormAct",
    "torch_ext.fusion.layers.SyncNormAct",
)
_ACTIVATED: frozenset[Part] = frozenset({"pending"})
_BARE: frozenset[Part] = _ACTIVATED | {"residual", "activation"}
# No pattern asks for "statistics". Guards compare parts, so it has a run matched again when its
# norm starts to write its buffers.
_MEASURING: dict[frozenset[Part], frozenset[Part]] = {
    parts: parts | {"statistics"} for parts in (_ACTIVATED, _BARE)
}
_NO_NORM = HostedNorm()

# Below this many elements, Inductor's own kernels for a training norm are as fast on a GPU.
_SMALLEST_COMPILED = 1 << 20


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(input, running_mean, ..., eps) + residual)`.

    Args:
        input: (N, C, ...), with any strides. The result keeps its memory format.
        running_mean, running_var: (C,). Updated in place if `training`, and used if not.
        weight, bias: (C,). These four have the input's dtype, or fp32 for a 16-bit input.
        training: whether to normalise by the batch's own statistics.
        momentum: the batch's share in the updated running statistics.
        eps: added to the variance.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu".
        negative_slope: for "leaky_relu".
        residual: of the input's shape and dtype, added before the activation.
    """
    stock = running_mean, running_var, weight, bias, training, momentum, eps
    return call(input, Norm(*stock, activation, negative_slope, residual))


def plan(
    input: Tensor, *, residual: bool = False, backward: bool = False, limits: Sequence[int] = ()
) -> dict[str, Any]:
    """The kernel, split and workspace of a training call; `limits` as for depthwise's `plan`."""
    return dict(json.loads(torch.ops.torch_ext._batch_norm_plan(input, residual, backward, limits)))


def _declare(schema: str) -> object:
    def normalize(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return run(input, (Norm(*arguments, **keywords),))

    return dispatch.define_composite_op(schema, normalize)


_PUBLIC = _declare(
    f"{_OP}(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
    "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05, *, "
    "str? activation=None, float negative_slope=0.01, Tensor? residual=None) -> Tensor"
)
_OF_LAYERS = _declare(
    "_batch_norm_layer(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor? weight, Tensor? bias, bool training, float? momentum, float eps, str? activation, "
    "float negative_slope, Tensor? residual, Tensor(c!)? num_batches_tracked, str? group) -> Tensor"
)
_STOCK_DEFAULTS = dict.fromkeys(("running_mean", "running_var", "weight", "bias")) | {
    "training": False,
    "momentum": 0.1,
    "eps": 1e-5,
}
_DEFAULTS = _STOCK_DEFAULTS | {"activation": None, "negative_slope": 0.01, "residual": None}


@dataclasses.dataclass(eq=False)
class Norm(Step):
    """Only layers use `momentum=None`, the counter and the name of a process group."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float | None = 0.1
    eps: float = 1e-5
    activation: str | None = None
    negative_slope: float = 0.01
    residual: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    group: str | None = None
    check_rank: Callable[[Tensor], None] | None = None  # a layer's

    name = _OP
    differentiable = "residual", "weight", "bias"
    layers = (
        torch.nn.BatchNorm1d,
        torch.nn.BatchNorm2d,
        torch.nn.BatchNorm3d,
        torch.nn.SyncBatchNorm,
    )
    functions: ClassVar = {
        F.batch_norm: _STOCK_DEFAULTS,
        _PUBLIC: _DEFAULTS,
        _OF_LAYERS: _DEFAULTS | {"num_batches_tracked": None, "group": None},
    }

    is_pending = False  # the next step applies it
    is_folded = False  # into the weights of the step before
    was_measured = False  # by the step before
    can_defer = False  # the step before can finish its gradient
    statistics: Tensor | None = dataclasses.field(default=None, init=False)  # while it is pending

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        stock = self.running_mean, self.running_var, self.weight, self.bias, self.training
        if self.check_rank is None:
            fused = {"activation": self.activation, "negative_slope": self.negative_slope}
            return dispatch.call_op(
                _OP, None, input, *stock, self.momentum, self.eps, **fused, residual=self.residual
            )
        if isinstance(input, Tensor):
            self.check_rank(input)
        others = (
            self.activation,
            self.negative_slope,
            self.residual,
            self.num_batches_tracked,
            self.group,
        )
        return dispatch.call_op(
            "_batch_norm_layer", None, input, *stock, self.momentum, self.eps, *others
        )

    def check(self, input: Tensor) -> Tensor:
        if self.check_rank is not None:
            self.check_rank(input)
            self.check_rank = None  # which would keep the layer alive
        self.code = activation_code(_OP, self.activation)
        if self.eps < 0 or (self.training and self.eps == 0):
            raise ValueError(f"torch_ext.{_OP}: expected a positive eps, got {self.eps}")
        if (self.running_mean is None) != (self.running_var is None):
            got = "only the variance" if self.running_mean is None else "only the mean"
            raise ValueError(
                f"torch_ext.{_OP}: expected both running_mean and running_var or neither, got {got}"
            )
        if self.momentum is None and self.num_batches_tracked is None:
            raise TypeError(f"torch_ext.{_OP}: expected momentum to be a number, got None")
        return input

    def takes(self, input: Tensor) -> bool:
        return input.dim() != 1 or input.numel() > 0  # stock lets an empty vector through

    def reference(self, input: Tensor) -> Tensor:
        counter, momentum = self.num_batches_tracked, self.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (int(counter) + 1)
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        if self.group is None:
            output = F.batch_norm(input, *vectors, self.training, momentum, self.eps)
        else:
            output = collectives.stock_norm(input, *vectors, momentum, self.eps, self.group)
        if self.training and counter is not None:
            with torch._C._DisableFuncTorch():  # a transform may not change what it was not given
                counter.add_(1)
        output = output if self.residual is None else output + self.residual
        return stock_activation(output, self.code, self.negative_slope)

    def cast(self, input: Tensor) -> Tensor:
        residual = self.residual
        if residual is None or residual.dtype == input.dtype or not dispatch.autocast_dtype(input):
            return input
        promoted = torch.promote_types(input.dtype, residual.dtype)  # as `+` would
        self.residual = residual.to(promoted)
        return input.to(promoted)

    def tensors(self) -> Tensors:
        return self.residual, self.weight, self.bias

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        input, moments, flow.moments = flow.tensor, flow.moments, None
        if self.is_folded:
            return ()
        is_alone = self.training and self.group is None
        if is_alone and input.dim() > 1 and input.numel() == input.shape[1] > 0:
            raise ValueError(
                f"torch_ext.{_OP}: Expected more than 1 value per channel when training, "
                f"got input size {input.shape}"
            )
        self.was_measured = moments is not None
        if following is not None and self.group is None and following.applies_norm(input, self):
            self.is_pending, flow.pending = True, self
            if self.training or flow.differentiates:
                self.statistics = self.measure(input, moments)
            return input, None, self.weight, self.bias, self.statistics, None

        residual = self.residual
        masks = flow.differentiates and residual is not None and self.code in PIECEWISE_LINEAR
        tensors = input, residual, self.weight, self.bias, self.running_mean, self.running_var
        settings = self.eps, self.code, self.negative_slope, masks
        if self.training:
            if self.group is not None:
                moments = collectives.all_gather(kernels.moments(input), self.group)
            flow.tensor, statistics, mask = kernels.train(
                *tensors, self.num_batches_tracked, moments, *self._averaging(), *settings
            )
            torch._C._increment_version(self.written())
        else:
            flow.tensor, statistics, mask = kernels.infer(*tensors, *settings)
        residual = residual if self.code and not masks else None
        return input, residual, self.weight, self.bias, statistics, mask if masks else None

    def measure(self, input: Tensor, moments: Tensor | None = None) -> Tensor:
        """The mean and the inverse deviation, as two rows. Updates the running ones."""
        buffers = self.running_mean, self.running_var, self.num_batches_tracked
        settings = self.training, *self._averaging(), self.eps
        statistics: Tensor = kernels.measure(
            input, self.weight, self.bias, *buffers, *settings, moments
        )
        torch._C._increment_version(self.written())
        return statistics

    def _averaging(self) -> tuple[bool, float]:
        return self.momentum is None, self.momentum or 0.0

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        gradient, moments, flow.moments = flow.tensor, flow.moments, None
        needs_input, needs_residual, needs_weight, needs_bias = needs
        code = self.code if moments is None else 0  # or the next step has applied the slope
        parameters = WEIGHT * needs_weight + BIAS * needs_bias
        if flow.is_finished or (self.can_defer and moments is not None and needs_input):
            if not flow.is_finished:
                flow.unfinished = Unfinished(kept[0], kept[4], kept[2], moments)
            flow.is_finished = False
            if not parameters:
                return None, None, None
            _, _, grad_weight, grad_bias, _ = kernels.backward(
                kept[0], *kept, moments, self.training, 0, 0.0, parameters
            )
            return None, grad_weight, grad_bias

        # With no activation, the residual's gradient is the incoming one.
        passes_through = needs_residual and not code
        images = INPUT * needs_input + RESIDUAL * (needs_residual and not passes_through)
        settings = self.training, code, self.negative_slope
        wanted = parameters + (images if self.group is None else MOMENTS)
        flow.tensor, grad_residual, grad_weight, grad_bias, local = kernels.backward(
            gradient, *kept, moments, *settings, wanted
        )
        if self.group is not None:
            total = collectives.all_sum(local, self.group)
            if images:
                flow.tensor, grad_residual, *_ = kernels.backward(
                    gradient, *kept, total, *settings, images
                )
        return gradient if passes_through else grad_residual, grad_weight, grad_bias

    def as_hosted(self, kept: Kept) -> HostedNorm:
        _, _, weight, bias, statistics, _ = kept
        return HostedNorm(statistics, weight, bias, self.code, self.negative_slope)

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        input, residual, weight, bias, *_ = kept
        return input, dispatch.zeros_for(input) if residual is None else residual, weight, bias

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        if self.group is not None:
            raise RuntimeError(
                f"torch_ext.{_OP}: expected a plain first derivative of a synchronised norm, got "
                "create_graph or a batch of gradients"
            )
        (residual, weight, bias), (*_, statistics, mask) = tensors, kept
        shape = [-1] + [1] * (input.dim() - 2)
        x, (mean, invstd) = input.to(statistics.dtype), statistics.view(2, *shape)
        if self.training:
            variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
            invstd = (variance + self.eps).rsqrt()
        z = (x - mean) * (invstd if weight is None else invstd * weight.view(shape)) + residual
        z = z if bias is None else z + bias.view(shape)
        if mask is None:
            return stock_activation(z, self.code, self.negative_slope).to(input.dtype)
        with torch.no_grad(), torch._C._DisableFuncTorch():
            settings = None, False, self.code, self.negative_slope, RESIDUAL
            _, slopes, *_ = kernels.backward(torch.ones_like(kept[0]), *kept, *settings)
        return torch.mul(z, slopes).to(input.dtype)

    def hosts(self) -> frozenset[Part]:
        if self.residual is not None:
            return frozenset() if self.activation else frozenset({"activation"})
        parts = _ACTIVATED if self.activation else _BARE
        return _MEASURING[parts] if self.training and self.group is None else parts

    def written(self) -> Sequence[Tensor]:
        buffers = self.running_mean, self.running_var, self.num_batches_tracked
        return [buffer for buffer in buffers if buffer is not None] if self.training else ()

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.is_pending, "applied by the next layer", "hosted norms"),
            Fact(self.is_folded, "folded into the layer before", "hosted norms"),
            Fact(self.was_measured, "measured by the layer before", "measured norms"),
            Fact(self.residual is not None, "with a residual", "residual sums"),
            Fact(self.activation is not None, f"with {self.activation}", "activations"),
        )

    @classmethod
    def stands_for(cls, kind: type[Module]) -> bool:
        return kind in cls.layers or f"{kind.__module__}.{kind.__name__}" in _WITH_CHILDREN

    @classmethod
    def children_after(cls, layer: Module) -> Sequence[str]:
        kind: type = type(layer)
        return [name for name in ("drop", "act") if _calls_children(kind) and hasattr(layer, name)]

    @classmethod
    def from_layer(cls, layer: Any) -> "Norm":
        buffers = layer._buffers
        momentum = layer.momentum
        weight, bias = dispatch.weight_and_bias(layer)
        if tuple(buffers) == _BUFFERS:
            mean, var = buffers["running_mean"], buffers["running_var"]
            counter = buffers["num_batches_tracked"]
        else:
            mean, var = layer.running_mean, layer.running_var
            counter = getattr(layer, "num_batches_tracked", None)
        uses_batch = layer.training or (mean is None and var is None)
        if not layer.training:
            counter = None
        elif not layer.track_running_stats:
            mean = var = counter = None
        if counter is None and momentum is None:
            momentum = 0.0
        group = None
        if layer.training and isinstance(layer, torch.nn.SyncBatchNorm):
            group = collectives.name_if_shared(layer.process_group)
        stock = mean, var, weight, bias, uses_batch, momentum, layer.eps
        return cls(*stock, None, 0.0, None, counter, group, layer._check_input_dim)

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> Step:
        return cls(**arguments)

    @classmethod
    def may_lie_within(cls, block: Module) -> bool:
        return block._buffers.get("running_mean") is not None

    def accepts(self, input: Tensor | None) -> bool:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        dtypes = {vector.dtype for vector in vectors if vector is not None}
        if input is None:  # with no vector, it likely standardises a weight, which is small
            return len(dtypes) == 1 and type(self.training) is bool
        allowed = {input.dtype, torch.promote_types(input.dtype, torch.float32)}
        return dtypes <= allowed and type(self.training) is bool

    def is_left_to_compiler(self, input: Tensor) -> bool:
        # In evaluation a norm is pointwise, and Inductor fuses it with more than we do.
        is_small = input.is_cuda and dispatch.is_known(input.numel() < _SMALLEST_COMPILED)
        return self.is_stand_in and (is_small or not self.training)

    def probe(self) -> tuple[Step, Hashable]:
        twin = dataclasses.replace(self, momentum=0.0, num_batches_tracked=None, group=None)
        if self.running_mean is not None and self.running_var is not None:
            twin.running_mean = self.running_mean.clone()
            twin.running_var = self.running_var.clone()
        twin.training &= (
            self.group is None or self.running_mean is None
        )  # a rank may have one value
        return twin, self.training


@functools.lru_cache(256)
def _calls_children(kind: type) -> bool:
    return any(f"{base.__module__}.{base.__name__}" in _WITH_CHILDREN for base in kind.__mro__)


def take_pending(flow: Flow) -> tuple[Norm | None, HostedNorm]:
    """The norm that a step is to apply as it loads, with its statistics."""
    norm, flow.pending = flow.pending, None
    if not isinstance(norm, Norm):
        return None, _NO_NORM
    statistics, norm.statistics = norm.statistics, None
    statistics = norm.measure(flow.tensor) if statistics is None else statistics
    return norm, HostedNorm(statistics, norm.weight, norm.bias, norm.code, norm.negative_slope)


def as_applied(norm: Norm | None, before: Kept) -> HostedNorm:
    """The same again in backward, from what that norm kept."""
    return _NO_NORM if norm is None else norm.as_hosted(before)


def as_running(norm: Norm | None) -> tuple[object, ...]:
    """A norm in evaluation, as the inference ops take it."""
    if norm is None:
        return None, None, None, None, 0.0, 0, 0.0
    vectors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    return *vectors, norm.eps, norm.code, norm.negative_slope
