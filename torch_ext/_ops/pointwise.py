"""Dense convolutions that host the norms beside them: 1x1 ones, and the stem of a network.

They are only ever steps of a fused run on a GPU. Where cuDNN is faster, it keeps the layer.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ext._ops import dispatch, layout, pointwise_plan
from torch_ext._ops import pointwise_kernels as kernels
from torch_ext._ops.batch_norm import Norm, as_running, take_pending
from torch_ext._ops.dense import Dense, is_carried, is_last_image
from torch_ext._ops.op import Fact, Flow, HostedNorm, Kept, Part, Place, Step, Tensors, Unfinished
from torch_ext._ops.pointwise_plan import Neighbours

DEVICE = "cuda"

_AFTER: frozenset[Part] = frozenset({"epilogue", "summing"})
_BOTH_SIDES: frozenset[Part] = _AFTER | {"prologue", "excited"}
_FINISHED = Unfinished()


class Pointwise(Dense):
    name = kernels.OP
    why_left = Step.why_left

    prologue: Norm | None = None
    widens: bool | None = None  # if a thin kernel ran
    is_stock = measures = folds = is_gated = is_replayed = False

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        """Its run's input has the dtype and the format that it will get."""
        if not (is_last_image(input) and self.computes_in(input) is input.dtype):
            return None
        self.is_stock = not self._pays(input, place)
        self.has_entered = not self.is_stock or is_carried(input, place)
        return input if self.has_entered else None

    def _pays(self, input: Tensor, place: Place) -> bool:
        sizes, before, after, _ = place
        first, second = _as_hosted(before), _as_hosted(after)
        trains = (first is not None and first.training) or (second is not None and second.training)
        is_gate = before is not None and not isinstance(before, Norm)
        beside = Neighbours(
            first is not None, is_gate, second is not None, trains, self.is_replayed
        )
        # A compiler's sizes may be symbols, which have no hash.
        find = _remembered_objection if type(input) is Tensor else _objection
        window = self.weight.shape, self.stride, self.padding
        if objection := find(sizes, *window, beside, torch.is_grad_enabled()):
            self.why_left = objection
        return not objection

    def applies_norm(self, input: Tensor, norm: Norm) -> bool:
        return self.applies_gate() and not self._is_thin(widens=True)

    def applies_gate(self) -> bool:
        return self.stride == 1 and not self.is_stock

    def _is_thin(self, widens: bool) -> bool:
        outputs, inputs = self.weight.shape[:2]
        if widens:
            return self.stride == 1 and inputs < outputs and kernels.is_thin(inputs, outputs)
        return kernels.is_thin(outputs, inputs)

    def forward(self, flow: Flow, following: Step | None) -> Kept:
        if self.is_stock:
            return super().forward(flow, following)
        input, weight, gate, flow.gate = flow.tensor, self.weight, flow.gate, None
        self.prologue, norm = take_pending(flow)
        if gate is not None:
            norm, self.is_gated = gate.norm, True
        self.activation_before, self.adds_gradient = norm[3:], self.stride == 1
        next_norm = _as_hosted(following)
        self.measures = next_norm is not None and next_norm.training
        if is_bare := gate is None and self.prologue is None:
            self.widens = (self.measures and self._is_thin(widens=True)) or None
        elif self.prologue is not None and self.prologue.training and self._is_thin(widens=False):
            self.widens = self.measures = False

        gates = gate and gate.values
        if self.widens is not None:
            flow.tensor, moments = kernels.thin_forward(input, weight, self.widens, *norm)
        elif is_bare and self.measures and pointwise_plan.widens_thinly(input, weight, self.stride):
            flow.tensor, moments = kernels.thin_forward(input, weight, True, *norm)
        elif next_norm is None or self.measures or flow.differentiates:
            arguments = input, weight, self.stride, gates, *norm, self.measures
            flow.tensor, moments = kernels.tiled_forward(*arguments)
        else:
            self.folds = next_norm.is_folded = True
            after = *as_running(next_norm), next_norm.residual
            flow.tensor = kernels.tiled_infer(input, weight, self.stride, gates, *norm, *after)
        if next_norm is not None and self.measures:
            flow.moments, next_norm.can_defer = moments, True
        return input, weight, gates, *norm[:3]

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        if self.is_stock:
            return super().backward(flow, kept, needs, before)
        input, weight, gates, *vectors = kept
        norm = HostedNorm._make((*vectors, *self.activation_before))
        after, addend = flow.unfinished or _FINISHED, flow.addend
        flow.unfinished = flow.addend = None
        if self.widens is None:
            convolution = input, weight, self.stride, gates
            flow.tensor, grad_weight, moments = kernels.tiled_backward(
                *convolution, *norm, flow.tensor, *after, addend, *needs
            )
        else:
            flow.is_finished = self.prologue is not None and not self.prologue.can_defer
            norm = HostedNorm(after.statistics, after.weight) if self.widens else norm
            rest = flow.tensor, after.moments, addend, flow.is_finished
            flow.tensor, grad_weight, moments = kernels.thin_backward(
                input, weight, self.widens, *norm, *rest
            )
        flow.moments = moments if self.prologue is not None else None
        return (grad_weight,)

    def hosts(self) -> frozenset[Part]:
        return _BOTH_SIDES

    def describe(self) -> Sequence[Fact]:
        return (
            Fact(self.prologue is not None, "applies a norm"),
            Fact(self.is_gated, "applies a squeeze-excite's gate"),
            Fact(self.measures, "measures for a norm"),
            Fact(self.folds, "with a norm folded in"),
        )


class Stem(Pointwise):
    """Of an image of a few channels that needs no gradient. Its run gets a padded copy of that."""

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        if input.dim() != 4 or input.numel() == 0 or dispatch.needs_gradient(input):
            return None
        dtype = self.computes_in(input)
        if dtype is None or input.dtype not in (dtype, torch.float32):
            return None
        is_plain = layout.is_only_last(input) and not dispatch.in_func_transform()
        if not (is_plain and self._pays(input, place)):
            return None
        window = self.weight.shape[2:], self.stride, self.padding
        self.padding, self.has_entered = 0, True
        padded: Tensor = kernels.stem_input(input.detach(), *window, dtype is torch.bfloat16)
        return padded

    def reference(self, input: Tensor) -> Tensor:
        if self.has_entered:
            input = input[:, : self.weight.size(1)].contiguous(memory_format=torch.channels_last)
        return super().reference(input)

    def _is_thin(self, widens: bool) -> bool:
        return False

    def hosts(self) -> frozenset[Part]:
        return _AFTER


def _as_hosted(step: Step | None) -> Norm | None:
    return step if isinstance(step, Norm) and step.group is None else None


def _objection(
    sizes: Sequence[int],
    weight: Sequence[int],
    stride: int,
    padding: int,
    beside: Neighbours,
    differentiates: bool,
) -> str | None:
    """Why a convolution is left to stock."""
    batch, outputs, height, width = kernels.output_sizes(sizes, weight, stride, padding)
    pixels = batch * height * width
    padded = batch * (sizes[2] + 2 * padding) * (sizes[3] + 2 * padding + 1)
    if sizes[1] != weight[1] or height <= 0 or width <= 0:
        return Step.why_left
    most = kernels.MOST_ELEMENTS
    if padded * max(weight[1], kernels.CHUNK) > most or pixels * outputs > most:
        return "its images have 2^31 elements or more"
    work = dispatch.size_hint(pixels), weight[1], outputs, stride
    is_faster = pointwise_plan.beats_cudnn(*work, beside, differentiates)
    return None if is_faster else "cuDNN is faster at this size"


_remembered_objection = functools.lru_cache(1024)(_objection)
