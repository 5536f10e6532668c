"""One call of a module as two graphs, and the autograd node that replays them.

The autograd graph of the captured call is kept. After a replay of the forward, what it has saved
holds that call's values. So a backward that cannot be replayed just runs on it, normally.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from torch_ext._ops import dispatch
from torch_ext.fusion._replay import device
from torch_ext.fusion._replay.call import Call, Nest, is_plain
from torch_ext.fusion._replay.engine import OnCallingThread
from torch_ext.fusion._replay.snapshot import Snapshot
from torch_ext.fusion._replay.watch import nodes_behind, storage_of

Gradients = Sequence[Tensor | None]
_version_of = attrgetter("_version")


class _Saved:
    """What the captured call saved. Capturing the backward frees each, as a backward would.

    An alias that owns no memory takes its place.
    """

    def __init__(self) -> None:
        self.storages: set[int] = set()
        self.frees_on: torch.device | None = None
        self._node: object = None
        self._in_use: list[Tensor] = []

    def pack(self, tensor: Tensor) -> list[Tensor]:
        self.storages.add(storage_of(tensor))
        return [tensor.detach()]

    def unpack(self, box: list[Tensor]) -> Tensor:
        tensor = box[0]
        if tensor.device == self.frees_on and tensor.numel():
            if (node := torch._C._current_autograd_node()) is not self._node:
                self._node, self._in_use = node, []
            self._in_use.append(tensor)  # a node may unpack it again
            storage = tensor.untyped_storage()
            alias = torch._C._construct_storage_from_data_pointer(
                storage.data_ptr(), tensor.device, storage.nbytes()
            )
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            box[0] = tensor.new_empty(0).set_(alias, *layout)
        return tensor

    @contextlib.contextmanager
    def freeing(self, place: torch.device | None) -> Iterator[None]:
        self.frees_on = place
        try:
            yield
        finally:
            self.frees_on, self._node, self._in_use = None, None, []


class _Backward(NamedTuple):
    is_given: list[bool]  # for each result, whether it has a gradient
    seeds: list[Tensor]
    recording: device.Recording[list[Tensor | None]]
    batches: list[list[int]]  # of the gradients, by dtype


class Captured:
    def __init__(
        self,
        forward: Callable[..., object],
        call: Call,
        snapshot: Snapshot,
        written: set[int],
        pool: device.Pool,
    ) -> None:
        self._pool, self._device, self._saved = pool, call.device, _Saved()
        self._held = [tensor.detach() for tensor in snapshot.tensors]  # no address is used anew
        # In the pool, where they can share memory with the work of other graphs.
        self._copies = pool.capture(lambda: [one.detach().clone() for one in call.nest.tensors])
        pairs = zip(self._copies.result, call.nest.tensors, strict=True)
        self.inputs = [copy.requires_grad_(tensor.requires_grad) for copy, tensor in pairs]
        self._targets = [tensor.data for tensor in self.inputs]
        hooks = torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack)
        with _stand_ins(snapshot) as originals, no_weight_cache(), hooks:
            arguments, keywords = call.nest.holding(self.inputs)
            self._forward = pool.capture(lambda: Nest(forward(arguments, keywords)))
        self.results = self._forward.result.tensors

        nodes = nodes_behind(self.results)
        used = {node.variable for node in nodes if hasattr(node, "variable")}
        if used - {*self.inputs, *originals}:
            raise RuntimeError("a tensor from elsewhere needs a gradient")
        self._is_used = [tensor in used for tensor in self.inputs]
        stand_ins = [leaf for leaf in originals if leaf in used]
        self._parameters = [originals[leaf] for leaf in stand_ins]
        self.leaves = [*itertools.compress(self.inputs, self._is_used), *stand_ins]
        versioned = [tensor for tensor in snapshot.tensors if not tensor.is_inference()]
        self._written = [tensor for tensor in versioned if storage_of(tensor) in written]
        self._read_later = [t for t in versioned if storage_of(t) in self._saved.storages]

        self._backward: _Backward | None = None
        self.backward_refusal: str | None = None
        self._lease: Callable[[], _Lease | None] = lambda: None

    @property
    def is_busy(self) -> bool:
        """Whether a backward may still need what the last replay left in the pool."""
        return self._lease() is not None

    @property
    def replays_backward(self) -> bool:
        return self._backward is not None

    def replay(self, call: Call) -> object:
        self._pool.take_turn()
        for target, tensor in zip(self._targets, call.nest.tensors, strict=True):
            target.copy_(tensor.detach())
        self._forward.replay()
        torch.autograd.graph.increment_version(self._written)
        if not self.leaves:
            return self._forward.result.holding([t.detach().clone() for t in self.results])
        lease = _Lease(self, list(map(_version_of, self._read_later)))
        self._lease = weakref.ref(lease)
        sources = [*itertools.compress(call.nest.tensors, self._is_used), *self._parameters]
        results = _bridge(_Span(lease, self.results, self.leaves, sources), *sources)
        return self._forward.result.holding(results)

    def expect_unchanged(self, versions: list[int]) -> None:
        if list(map(_version_of, self._read_later)) != versions:
            raise RuntimeError(
                "torch_ext: a parameter or buffer needed for gradient computation has been "
                "modified by an inplace operation since the forward pass"
            )

    def replay_backward(self, gradients: Gradients) -> Gradients | None:
        """None if it has to run normally."""
        is_given = [gradient is not None for gradient in gradients]
        given = [gradient for gradient in gradients if gradient is not None]
        if not all(map(is_plain, given)) or any(map(is_legacy_batchedtensor, given)):
            return None
        if self._backward is None and self.backward_refusal is None:
            try:
                self._backward = self._capture_backward(is_given, given)
            except Exception as error:
                self.backward_refusal = first_line(error)
        if self._backward is None or self._backward.is_given != is_given:
            return None
        _, seeds, recording, batches = self._backward
        self._pool.take_turn()
        torch._foreach_copy_(seeds, given)
        recording.replay()
        found: list[Any] = list(recording.result)
        for batch in batches:  # a product is the one way to copy many tensors in a launch
            copies = torch._foreach_mul([found[index] for index in batch], 1)
            for index, copy in zip(batch, copies, strict=True):
                found[index] = copy
        return found

    def has_results_apart(self, gradients: Gradients) -> bool:
        """Whether a result without a gradient could still have a backward of its own."""
        pairs = list(zip(self.results, gradients, strict=True))
        freed = nodes_behind(result for result, gradient in pairs if gradient is not None)
        freed = {node for node in freed if not hasattr(node, "variable")}
        others = (result for result, gradient in pairs if gradient is None and result.requires_grad)
        return any(freed.isdisjoint(nodes_behind([other])) for other in others)

    def _capture_backward(self, is_given: list[bool], given: list[Tensor]) -> _Backward:
        seeds = list(map(torch.empty_like, given))
        results = list(itertools.compress(self.results, is_given))
        if self.has_results_apart([self.results[0] if one else None for one in is_given]):
            raise RuntimeError("its results are differentiated apart")

        def differentiate() -> list[Tensor | None]:
            found = torch.autograd.grad(results, self.leaves, seeds, True, allow_unused=True)
            return list(map(_laid_out_like, found, self.leaves))

        with self._saved.freeing(self._device), no_weight_cache():
            recording = self._pool.capture(differentiate)
        batches: dict[torch.dtype, list[int]] = {}
        for index, gradient in enumerate(recording.result):
            if gradient is not None:
                batches.setdefault(gradient.dtype, []).append(index)
        return _Backward(is_given, seeds, recording, list(batches.values()))


class _Lease:
    """While it lives, no graph of the module is replayed."""

    def __init__(self, captured: Captured, versions: list[int]) -> None:
        self.captured, self.versions = captured, versions
        self.has_higher_derivatives = False
        # The backward is captured on the thread that ran it before, which has cuDNN's choices.
        self.thread = OnCallingThread() if captured.replays_backward else None


class _Span(NamedTuple):
    """A part of the captured autograd graph, and the caller's tensors that its leaves stand for."""

    lease: _Lease
    results: Sequence[Tensor]
    leaves: Sequence[Tensor]
    sources: Sequence[Tensor]


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, span: _Span, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.span = span
        ctx.set_materialize_grads(False)
        copies = tuple(result.clone() for result in span.results)
        pairs = zip(copies, span.results, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, result in pairs if not result.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        span: _Span | None = ctx.span
        if span is None:
            raise RuntimeError(
                "torch_ext: Trying to backward through the graph a second time, after its saved "
                "tensors were freed. Pass retain_graph=True the first time."
            )
        lease, captured = span.lease, span.lease.captured
        if lease.thread is not None:
            lease.thread.outlive_backward()
            lease.thread = None
        if all(gradient is None for gradient in gradients):
            return (None,) * (1 + len(span.leaves))
        captured.expect_unchanged(lease.versions)
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(span, gradients)
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        is_alone = not (dispatch.in_func_transform() or device.is_capturing())
        found = None
        if is_last and is_alone and not lease.has_higher_derivatives:
            found = captured.replay_backward(gradients)
        if found is None:
            found = _gradients(span, gradients)
            is_last &= span.results is not captured.results or not captured.has_results_apart(
                gradients
            )
        if is_last:
            ctx.span = None
        return None, *found


# `apply` without its Python preamble, which would look at every parameter.
_bridge: Callable[..., Any] = super(torch.autograd.Function, _Bridge).apply  # type: ignore[misc,unused-ignore]


def _gradients(span: _Span, gradients: Gradients) -> Gradients:
    results = itertools.compress(span.results, (gradient is not None for gradient in gradients))
    seeds = [gradient for gradient in gradients if gradient is not None]
    creates_graph = torch.is_grad_enabled()
    return torch.autograd.grad(
        list(results), span.leaves, seeds, True, creates_graph, allow_unused=True
    )


def _differentiable_gradients(span: _Span, gradients: Gradients) -> Gradients:
    """They are results of a longer span, whose leaves include the gradients that came in."""
    span.lease.has_higher_derivatives = True
    seeds = [None if one is None else one.detach().requires_grad_() for one in gradients]
    found = _gradients(span, seeds)
    results, own_leaves, own_sources = (
        [one for one in some if one is not None] for some in (found, seeds, gradients)
    )
    longer = _Span(span.lease, results, [*span.leaves, *own_leaves], [*span.sources, *own_sources])
    copies = iter(_bridge(longer, *longer.sources) if results else ())
    return [None if one is None else next(copies) for one in found]


def _laid_out_like(gradient: Tensor | None, leaf: Tensor) -> Tensor | None:
    """Or else autograd would copy it at every step."""
    if gradient is None or (is_plain(gradient) and gradient.stride() == leaf.stride()):
        return gradient
    if not is_plain(gradient):
        raise RuntimeError("a gradient is sparse")
    return torch.empty_like(leaf).copy_(gradient)


@contextlib.contextmanager
def _stand_ins(snapshot: Snapshot) -> Iterator[dict[Tensor, Tensor]]:
    """New leaves on the parameters' memory, so that a capture meets none of their hooks."""
    originals = [table[name] for table, name in snapshot.slots]
    with torch.inference_mode(False):
        leaves = {original: torch.nn.Parameter(original.data) for original in originals}
    try:
        for (table, name), original in zip(snapshot.slots, originals, strict=True):
            table[name] = leaves[original]
        yield {leaf: original for original, leaf in leaves.items()}
    finally:
        for (table, name), original in zip(snapshot.slots, originals, strict=True):
            table[name] = original


@contextlib.contextmanager
def no_weight_cache() -> Iterator[None]:
    """Autocast's, which would leave a weight's cast out of the graph."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
