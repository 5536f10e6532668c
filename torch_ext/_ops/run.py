"""Runs a list of steps, each on the result of the one before, under one autograd Function."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from torch_ext._library import covers
from torch_ext._ops import dispatch
from torch_ext._ops.op import Flow, Kept, Step

# Told of each step that has run: with its result if our kernels made that, and else with None.
Observer = Callable[[Step, Tensor | None], None]
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


def call(input: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
    """What a function or a layer does. An eager call is spared a trip through the dispatcher."""
    if dispatch.is_traced(input, *step.tensors()):
        return step.as_op(input, out)
    return run(input, (step,), out)


def run(input: Tensor, steps: Sequence[Step], out: Tensor | None = None) -> Tensor:
    """The ladder that every operator goes down. Only a lone step can have an `out`."""
    if len(steps) > 1 and not _can_join(input, steps):
        for step in steps:
            input = run(input, (step,))
        return input

    if not isinstance(input, Tensor):
        dispatch.expect_tensors(steps[0].name, input=input)
    if input.dim() == steps[0].unbatched_rank:
        batch = run(input[None], steps, None if out is None else out[None])
        return batch.squeeze(0) if out is None else out

    is_ours = True
    for step in steps:
        input = step.check(input)
        is_ours = is_ours and step.takes(input)
    if not (is_ours and covers(input)) or dispatch.in_func_transform():
        for step in steps:
            input = step.reference(input)
            if tell := observer.get():
                tell(step, None)
        return input if out is None else dispatch.copy_to_out(steps[0].name, input, out)

    tensors: list[Tensor | None] = []
    for step in steps:
        input = step.cast(input)
        tensors += step.tensors()
    if out is not None:
        dispatch.expect_tensors(steps[0].name, out=out)
        dispatch.expect_no_gradient_with_out(steps[0].name, input, *tensors, out)
        steps[0].forward_into(input, out)
        torch.autograd.graph.increment_version(out)
        return out
    if dispatch.needs_gradient(input, *tensors):
        return _apply(steps, input, *tensors)
    return _forward(input, steps, None)


def _can_join(input: Tensor, steps: Sequence[Step]) -> bool:
    """Whether every step will get a batch of images in this dtype, which is all that it checks."""
    if not isinstance(input, Tensor) or input.numel() == 0:
        return False
    if steps[-1].follows_any_input:
        return input.dim() != steps[0].unbatched_rank
    is_cast = dispatch.autocast_dtype(input) not in (None, input.dtype)
    return input.dim() == 4 and (not is_cast or input.dtype is torch.float64)


def _forward(input: Tensor, steps: Sequence[Step], saved: list[Tensor | None] | None) -> Tensor:
    """Appends what backward needs to `saved`, if there will be one."""
    flow, tell, last = Flow(input, saved is not None), observer.get(), len(steps) - 1
    for index, step in enumerate(steps):
        following = steps[index + 1] if index < last else None
        if saved is None:
            step.forward(flow, following)
        else:
            start = len(saved)
            saved += step.forward(flow, following)
            step.kept = slice(start, len(saved))
        if tell:
            tell(step, None if step.is_stock else flow.tensor)
    return flow.tensor


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[Step], input: Tensor, *tensors: Tensor | None) -> Tensor:
        saved: list[Tensor | None] = []
        output, ctx.steps = _forward(input, steps, saved), steps
        ctx.save_for_backward(*saved)
        if steps[0].adds_gradient:  # of a residual that is the run's own input
            places = (place for place, tensor in enumerate(tensors, 2) if tensor is input)
            ctx.residual = next(places, None)
        for step in steps:  # only what was saved may live on, where autograd can free or move it
            for name in step.differentiable:
                setattr(step, name, None)
        return output.detach() if output._is_view() else output  # so that it can change in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, needs, saved = ctx.steps, ctx.needs_input_grad, ctx.saved_tensors
        is_batched = dispatch.in_func_transform() or is_legacy_batchedtensor(gradient)
        if torch.is_grad_enabled() or is_batched:
            kept = [saved[step.kept] for step in steps]
            return None, *_stock_backward(steps, kept, needs[1:], gradient)

        flow, end, first_needed = Flow(gradient, False), len(needs), needs.index(True)
        found: list[Tensor | None] = [None] * end
        index = len(steps)
        while index and first_needed < end:
            index -= 1
            step = steps[index]
            start = end - len(step.differentiable)
            if not index and step.adds_gradient and ctx.residual and needs[1]:
                flow.addend, found[ctx.residual] = found[ctx.residual], None
                flow.owns_addend = flow.addend is not gradient
            own_needs = first_needed < start, *needs[start:end]
            before = saved[steps[index - 1].kept] if index else ()
            found[start:end] = step.backward(flow, saved[step.kept], own_needs, before)
            end = start
        found[1] = flow.tensor if needs[1] else None
        if steps[-1].is_around and needs[1]:  # one pass, for a sum and the input's cast
            found[1], found[-1] = None, steps[-1].sum_of_gradients(gradient, flow.tensor)
        return tuple(found)


def _stock_backward(
    steps: Sequence[Step], kept: Sequence[Kept], needs: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """Replays the run in stock operators, for a gradient that is differentiable or batched."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
        # Views cut the graph: an input computed from a weight must not add to its gradient here.
        restored = (step.restore(own, gradient) for step, own in zip(steps, kept, strict=True))
        views: list[list[Any]] = [
            [t if t is None else t.view_as(t) for t in tensors] for tensors in restored
        ]
        output = views[0][0]
        for step, own, (_, *tensors) in zip(steps, kept, views, strict=True):
            output = step.replay(output, tensors, own)
    leaves = [views[0][0], *(tensor for tensors in views for tensor in tensors[1:])]
    wanted = list(itertools.compress(leaves, needs))
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=creates_graph))
    return [next(found) if is_needed else None for is_needed in needs]


# Each way, `apply` without its Python preamble, which only serves torch.func.
_Run._backward_cls.apply = _Run.backward  # type: ignore[attr-defined]
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Run).apply  # type: ignore[misc,unused-ignore]
