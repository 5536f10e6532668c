"""Looks on during a normal call, for anything that a graph would freeze."""

import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ext.fusion._replay.call import Nest, has_saved_tensor_hooks, is_plain
from torch_ext.fusion._replay.snapshot import Snapshot

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_COPIES = "copy_", "_to_copy", "to"
_WAITS = "waits for the GPU"
_FROM_HOST = "copies from the host"


class Watch(TorchDispatchMode):
    def __init__(self, snapshot: Snapshot, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.hazard: str | None = None
        self.trace: list[str] = []  # of the ops, with all but the values of their tensors
        self.written: set[int] = set()
        self._device, self._values = device, snapshot.values
        self._inputs = set(map(storage_of, inputs))
        own = (tensor for tensor in snapshot.tensors if tensor.device == device)
        self._given = self._inputs | set(map(storage_of, own))
        self._made: set[int] = set()

    def run(self, work: Callable[[], object]) -> object:
        before = _random_states(self._values)
        with self:
            result = work()
        for name, state in _random_states(self._values).items():
            if state != before.get(name, state):
                self.hazard = f"it draws from {name} generator"
        self.hazard = self.hazard or self._hazard_in(Nest(result))
        return result

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> object:
        keywords = keywords or {}
        result = op(*arguments, **keywords)
        if self.hazard is None and op.namespace != "profiler":
            leaves = pytree.tree_leaves((arguments, keywords))
            results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
            if hazard := self._hazard_of(op, leaves, results) or self._note_writes(op, arguments):
                self.hazard = f"it {hazard} {_place()}"
            else:
                self._made.update(map(storage_of, results))
                self.trace.append(repr((op, *map(self._summary, leaves))))
        return result

    def _hazard_of(self, op: OpOverload, leaves: list[object], results: list[Tensor]) -> str | None:
        name, tensors = op._opname, [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if "c10d" in op.namespace:
            return "communicates with other processes"
        if not all(map(is_plain, (*tensors, *results))):
            return "uses a tensor that is not plain and dense"
        if has_saved_tensor_hooks():
            return "is checkpointed"
        reads_device, writes_device = (
            any(tensor.device == self._device for tensor in some) for some in (tensors, results)
        )
        if any(isinstance(leaf, torch.Generator) for leaf in leaves):
            return "draws from a generator of its own"
        if torch.Tag.nondeterministic_seeded in op.tags and not writes_device:
            return "draws from the CPU's generator"
        if reads_device and ((results and not writes_device) or _reads_values(op, tensors)):
            return _WAITS
        for tensor in tensors:
            storage, is_here = storage_of(tensor), tensor.device == self._device
            if writes_device and not is_here and (tensor.dim() or name in _COPIES):
                return _FROM_HOST
            if storage in self._given:
                continue
            if name == "lift_fresh":  # from `torch.tensor`
                return _FROM_HOST if is_here else None
            if storage not in self._made:
                return "reads a tensor that is neither its own on this GPU nor an argument"
            if tensor._backward_hooks or tensor.retains_grad:
                return "hooks the gradient of a tensor that it uses"
        return None

    def _note_writes(self, op: OpOverload, arguments: Sequence[object]) -> str | None:
        for parameter, value in zip(op._schema.arguments, arguments, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                tensors = (leaf for leaf in pytree.tree_leaves(value) if leaf is not None)
                self.written |= self._given.intersection(map(storage_of, tensors))
        return "changes an argument in place" if self.written & self._inputs else None

    def _summary(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        is_scalar = value.device != self._device and value.dim() == 0  # which a kernel is passed
        return value.item() if is_scalar else (value.shape, value.dtype)

    def _hazard_in(self, result: Nest) -> str | None:
        if oddity := result.oddity(self._device):
            return f"it returns {oddity}"
        for tensor in result.tensors:
            if storage_of(tensor) in self._given or storage_of(tensor) not in self._made:
                return "it returns a tensor that it did not make"
            if tensor._backward_hooks or tensor.retains_grad:
                return "it hooks the gradient of its result"
        self.trace.append(repr(result.description()[1:]))  # type: ignore[index]
        return None


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def nodes_behind(results: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> set[Node]:
    """Of the autograd graph, down to the inputs."""
    ends, found = {tensor.grad_fn for tensor in inputs}, set()
    waiting = [tensor.grad_fn for tensor in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node not in ends:
            found.add(node)
            waiting += (following for following, _ in node.next_functions)
    return found


def recomputes(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Whether a backward has kept code to call, as reentrant checkpoints and reversible nets do."""
    kept = [[*getattr(node, "__dict__", {}).values()] for node in nodes_behind(results, inputs)]
    return any(map(callable, pytree.tree_leaves(kept)))


def _reads_values(op: OpOverload, tensors: Sequence[Tensor]) -> bool:
    if op._opname == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op._opname == "is_nonzero" or not tags.isdisjoint(op.tags)


def _random_states(values: Iterable[object]) -> dict[str, object]:
    states: dict[str, object] = {"Python's": random.getstate()}
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := sys.modules.get("numpy.random"):
        states["NumPy's"] = pickle.dumps(numpy.get_state())
        kinds += numpy.Generator, numpy.RandomState
    return states | {"its own": [pickle.dumps(one) for one in values if isinstance(one, kinds)]}


def _place() -> str:
    for frame, line in traceback.walk_stack(None):
        code = frame.f_code
        if not code.co_filename.startswith((*_LIBRARIES, "<")):
            return f"in {code.co_name} at {Path(code.co_filename).name}:{line}"
    return "in forward"
