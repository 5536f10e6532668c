"""A graph's life: declared, validated, planned, built and executed."""

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_ext import _library, dtypes
from torch_ext.dtypes import DataType, library_type
from torch_ext.graph import _handle, _inference, _stored, _tensor, _tuning
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._execution import Executable
from torch_ext.graph._groups import live_nodes
from torch_ext.graph._handle import Handle
from torch_ext.graph._lowering import Lowering, Target
from torch_ext.graph._nodes import Node, Nodes
from torch_ext.graph._plan import Plan

GraphTensor = _tensor.tensor
Device = torch.device | str | None

# Whether a candidate fuses nodes, and the rank of its kernels' tilings in their cost models.
_CANDIDATES = (True, 0), (True, 1), (True, 2), (True, 3), (False, 0)

_NOT_BUILT = expected("a graph that is built", "one that is not; call build()")


class heur_mode(enum.Enum):
    """All three give the same plans."""

    A = enum.auto()
    B = enum.auto()
    FALLBACK = enum.auto()


class build_plan_policy(enum.Enum):
    """Either builds every plan, which compiles nothing."""

    HEURISTICS_CHOICE = enum.auto()
    ALL = enum.auto()


class _NoSuchNodeError(GraphNotSupportedError, AttributeError):
    pass


class pygraph(Nodes):
    """Each stage of building runs those before it, if they have not run.

    Args:
        io_data_type: of the inputs and outputs that declare none.
        intermediate_data_type: of the virtual tensors that declare none.
        compute_data_type: kernels compute in fp32 at least, and in float64 if this is DOUBLE.
        device: where the graph runs, if not where its tensors were described from.
    """

    def __init__(
        self,
        name: str = "",
        io_data_type: Any = DataType.NOT_SET,
        intermediate_data_type: Any = DataType.NOT_SET,
        compute_data_type: Any = DataType.NOT_SET,
        handle: Handle | None = None,
        *,
        device: Device = None,
    ) -> None:
        self._name = str(name)
        self._defaults = _inference.Defaults(
            *map(library_type, (io_data_type, intermediate_data_type))
        )
        self._compute = library_type(compute_data_type)
        self._handle = Handle() if handle is None else _handle.checked(handle)
        self._device = None if device is None else torch.device(device)
        self._tensors: dict[GraphTensor, None] = {}
        self._nodes: list[Node] = []
        self._steps_taken: dict[Node, float] = {}  # before the graph was serialized
        self._counters: dict[Node, Tensor] = {}
        self._plans: list[Plan] = []
        self._executables: list[Executable] = []
        self._chosen = 0

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: Any = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        *,
        name: str = "",
        uid: int | None = None,
    ) -> GraphTensor:
        """An input. Without `stride`, it is row-major."""
        if is_virtual:
            raise ValueError(expected("only the results of nodes to be virtual", "an input"))
        new = GraphTensor().set_name(name).set_dim(dim).set_data_type(data_type)
        new.set_is_pass_by_value(is_pass_by_value)
        if stride is not None:
            new.set_stride(stride)
        return self._adopt(new if uid is None else new.set_uid(uid))

    def tensor_like(self, template: Any, name: str = "") -> GraphTensor:
        """An input described from an array or another graph tensor, which is not kept."""
        if isinstance(template, GraphTensor):
            dim, stride = template.get_dim(), template.get_stride() or None
            new = self.tensor(dim, stride, template.get_data_type(), name=name)
            new._device = template._device
            return new
        found = dtypes.describe(template)
        new = self.tensor(found.shape, found.strides, found.dtype, name=name)
        new._device = found.device
        return new

    def find_tensor(self, name_or_uid: str | int) -> GraphTensor | None:
        found = (one for one in self._tensors if name_or_uid in (one.get_name(), one.get_uid()))
        return next(found, None)

    def get_name(self) -> str:
        return self._name

    def get_io_data_type(self) -> DataType:
        return self._defaults.io

    def get_intermediate_data_type(self) -> DataType:
        return self._defaults.intermediate

    def get_compute_data_type(self) -> DataType:
        return self._compute

    def set_name(self, name: str) -> "pygraph":
        self._name = str(name)
        return self

    def set_io_data_type(self, data_type: Any) -> "pygraph":
        self._changing()._defaults = self._defaults._replace(io=library_type(data_type))
        return self

    def set_intermediate_data_type(self, data_type: Any) -> "pygraph":
        self._changing()._defaults = self._defaults._replace(intermediate=library_type(data_type))
        return self

    def set_compute_data_type(self, data_type: Any) -> "pygraph":
        self._changing()._compute = library_type(data_type)
        return self

    def validate(self) -> None:
        """Checks the nodes, and infers the dims, strides, data types and uids not declared."""
        if self._plans:
            return
        self._assign_uids()
        for node in self._nodes:
            _inference.infer(node, self._defaults)

    def build_operation_graph(self, handle: Handle | None = None) -> None:
        self._handle = _handle.checked(handle or self._handle)
        self.validate()

    def create_execution_plans(self, heuristics: Sequence[heur_mode] = (heur_mode.A,)) -> None:
        """Finds the candidate plans, after which the graph and its tensors cannot change."""
        is_list = isinstance(heuristics, (list, tuple))
        if not (is_list and all(isinstance(mode, heur_mode) for mode in heuristics)):
            raise TypeError(expected("a list of heur_mode", repr(heuristics)))
        if self._plans:
            return
        self.build_operation_graph()
        nodes = live_nodes(self._nodes)
        if not nodes:
            raise ValueError(
                expected("a result with set_output(True), or an adamw node", "neither")
            )
        device = self._find_device()
        limits = _limits_of(device, nodes[0])
        self._counters = {
            node: torch.full(
                (len(node.inputs["params"]),),
                self._steps_taken.get(node, 0),
                dtype=torch.float32,
                device=device,
            )
            for node in nodes
            if node.kind == "adamw" and "step" not in node.inputs | node.options
        }
        self._target = Target(device, limits, self._counters, self._compute)
        plans = [self._make_plan(*candidate) for candidate in _CANDIDATES]
        self._plans = [p for i, p in enumerate(plans) if all(p.steps != q.steps for q in plans[:i])]
        if self._counters and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the graph may run on any stream
        for one in self._tensors:
            one._is_frozen = True

    def check_support(self) -> None:
        """Raises `GraphNotSupportedError` unless our kernels can run the graph."""
        self.create_execution_plans()

    def build_plans(self, policy: build_plan_policy = build_plan_policy.ALL) -> None:
        self.create_execution_plans()
        tensors = list(self._tensors)
        for plan in self._plans[len(self._executables) :]:
            self._executables.append(Executable(plan, self._target.device, tensors))

    def build(
        self, heuristics: Sequence[heur_mode] | Handle | None = None, handle: Handle | None = None
    ) -> None:
        """All the stages. The first argument may be a handle, as in hipDNN."""
        if isinstance(heuristics, Handle):
            heuristics, handle = None, heuristics
        self._handle = _handle.checked(handle or self._handle)
        self.create_execution_plans(() if heuristics is None else heuristics)
        self.build_plans()

    @property
    def plans(self) -> list[Plan]:
        """The candidates. The first is the cost model's choice."""
        if not self._plans:
            raise RuntimeError(_NOT_BUILT)
        return list(self._plans)

    @property
    def plan(self) -> Plan:
        """The candidate that `execute` runs."""
        return self.plans[self._chosen]

    def get_execution_plan_count(self) -> int:
        return len(self._plans)

    def get_plan_name_at_index(self, index: int) -> str:
        return str(self._plans[self._checked(index)])

    def get_workspace_size_plan_at_index(self, index: int) -> int:
        return self._plans[self._checked(index)].workspace_size

    def get_workspace_size(self) -> int:
        """Bytes, for the chosen plan."""
        return self.plan.workspace_size

    def build_plan_at_index(self, index: int) -> None:
        """Builds the graph, and chooses that plan."""
        self.build_plans()
        self._chosen = self._checked(index)

    select_plan = build_plan_at_index

    def autotune(self) -> list[float]:
        """Chooses the fastest plan, and returns each one's microseconds.

        The plans run on buffers of their own. Ask for the workspace's size afterwards.
        """
        self.build_plans()
        copies = {node: counters.clone() for node, counters in self._counters.items()}
        target = dataclasses.replace(self._target, counters=copies)
        plans = [self._make_plan(plan._fuses, plan._choice, target) for plan in self._plans]
        executables = [Executable(plan, target.device, list(self._tensors)) for plan in plans]
        times = _tuning.time_plans(plans, executables, target.device)
        self._chosen = times.index(min(times))
        return times

    def execute(
        self,
        variant_pack: Mapping[Any, Any],
        workspace: Any = None,
        handle: Handle | None = None,
        *,
        index: int | None = None,
    ) -> None:
        """Runs the chosen plan, or that of `index`, in the caller's buffers.

        Args:
            variant_pack: from each input and output, or its uid, to an address or an array.
            workspace: an address or an array of `get_workspace_size()` bytes, aligned to 16.
        """
        if not self._executables:
            raise RuntimeError(_NOT_BUILT)
        if type(variant_pack) is not dict and not isinstance(variant_pack, Mapping):
            raise TypeError(expected("variant_pack to be a dict", type(variant_pack).__name__))
        run = self._executables[self._chosen if index is None else self._checked(index)].run
        handle = _handle.checked(self._handle if handle is None else handle)
        if (stream := _handle.other_stream(handle, self._target.device)) is None:
            return run(variant_pack, workspace)
        with torch.cuda.stream(stream):
            run(variant_pack, workspace)

    exec = execute

    def execute_plan_at_index(
        self,
        variant_pack: Mapping[Any, Any],
        workspace: Any,
        index: int,
        handle: Handle | None = None,
    ) -> None:
        self.execute(variant_pack, workspace, handle, index=index)

    def serialize(self) -> str:
        """The graph, its chosen plan and its AdamW step counts, as versioned JSON."""
        self.validate()
        return _stored.write(self)

    def deserialize(self, *arguments: Any) -> None:
        """Takes `(data)` or `(handle, data)`. The graph is built if the serialized one was."""
        if len(arguments) not in (1, 2):
            raise TypeError(expected("data, or a handle and data", f"{len(arguments)} arguments"))
        if self._tensors:
            raise RuntimeError(expected("an empty graph to deserialize into", "one with tensors"))
        handle = arguments[0] if len(arguments) == 2 and arguments[0] else self._handle
        fresh = pygraph(handle=handle, device=self._device)
        _stored.read(fresh, arguments[-1])
        vars(self).update(vars(fresh))

    def __repr__(self) -> str:
        body = str(self.plan) if self._plans else "\n".join(map(str, self._nodes))
        return f"graph {self._name!r}\n{body}".strip()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise _NoSuchNodeError(expected("a node or a method that torch_ext has", repr(name)))

    def _changing(self) -> "pygraph":
        if self._plans:
            raise RuntimeError(expected("changes before the graph is built", "one after"))
        return self

    def _adopt(self, one: GraphTensor) -> GraphTensor:
        if one not in self._changing()._tensors:
            self._tensors[one] = None
            if one.get_uid() is None:
                one._inferred.uid = len(self._tensors)
        return one

    def _name_for(self, kind: str) -> str:
        return f"{kind}_{len(self._nodes)}"

    def _append(self, node: Node) -> None:
        for operand in node.operands():
            if operand._is_result and operand not in self._tensors:
                raise ValueError(expected("tensors of this graph", f"{operand} of another", node))
        for one in (*node.operands(), *node.outputs):
            self._adopt(one)
        self._nodes.append(node)
        # Results can be asked for their dims at once, unless something is still to be declared.
        with contextlib.suppress(ValueError, TypeError, LookupError, GraphNotSupportedError):
            _inference.infer(node, self._defaults)

    def _assign_uids(self) -> None:
        taken: dict[int | None, GraphTensor] = {}
        used = {one.get_uid() for one in self._tensors}
        unused = (uid for uid in itertools.count(1) if uid not in used)
        for one in sorted(self._tensors, key=lambda one: one._declared.uid is None):
            if one.get_uid() in taken:
                if one._declared.uid is not None or one._is_frozen:
                    got = f"{one.get_uid()}, as {taken[one.get_uid()]} has"
                    raise ValueError(expected("a uid of its own", got, one))
                one._inferred.uid = next(unused)
            taken[one.get_uid()] = one

    def _find_device(self) -> torch.device:
        if self._plans:
            return self._target.device
        operands = [one for node in self._nodes for one in node.operands() if not one._is_result]
        arrays = [one for one in operands if one._value is None and not one._is_host_number]
        found = {one._device for one in arrays if one._device is not None}
        if self._device is None and len(found) > 1:
            raise ValueError(
                expected("tensors of one device", " and ".join(sorted(map(str, found))))
            )
        usual = torch.device("cuda" if arrays and torch.cuda.is_available() else "cpu")
        device = self._device or next(iter(found), usual)
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    def _make_plan(self, fuses: bool, choice: int, target: Target | None = None) -> Plan:
        lowering = Lowering(live_nodes(self._nodes), target or self._target, fuses, choice)
        return Plan(lowering.steps, fuses, choice)

    def _restore_plan(self, fuses: bool, choice: int) -> None:
        self.create_execution_plans()
        plan = self._make_plan(fuses, choice)
        self.build_plans()
        steps = [candidate.steps for candidate in self._plans]
        self._chosen = steps.index(plan.steps) if plan.steps in steps else 0

    def _checked(self, index: int) -> int:
        if not (isinstance(index, int) and 0 <= index < len(self.plans)):
            raise IndexError(expected(f"a plan's index below {len(self.plans)}", repr(index)))
        return index


def _limits_of(device: torch.device, first: Node) -> Sequence[int]:
    if device.type == "cpu":
        return ()
    if device.type != "cuda" or not torch.cuda.is_available():
        got = f"{device}; pygraph(device=) chooses another"
        raise GraphNotSupportedError(expected("a CPU or a CUDA GPU of this machine", got, first))
    if problem := _library.gpu_problem(device.index):
        raise GraphNotSupportedError(expected("a GPU that we cover", f"{device}. {problem}", first))
    return list(torch.ops.torch_ext._cuda_limits(device.index))
