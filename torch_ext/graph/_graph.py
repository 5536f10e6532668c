"""A graph's life: declared, validated, planned, built and executed."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_ext import _library
from torch_ext.dtypes import DataType, library_type
from torch_ext.graph import _handle, _inference, _stored, _tuning
from torch_ext.graph._declaration import Declaration
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._execution import Executable
from torch_ext.graph._groups import live_nodes
from torch_ext.graph._handle import Handle
from torch_ext.graph._lowering import Lowering, Target
from torch_ext.graph._node import Node
from torch_ext.graph._plan import Plan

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


class pygraph(Declaration):
    """Each stage of building runs those before it, if they have not run.

    Args:
        io_data_type: of the inputs and outputs that declare none.
        intermediate_data_type: of the virtual tensors that declare none.
        compute_data_type: kernels compute in fp32 at least, and in float64 if this is DOUBLE.
        sm_count, kernel_cache: have no effect. Kernels use the whole GPU, and none is compiled.
        device: where the graph runs, if not where its tensors were described from.
    """

    def __init__(
        self,
        name: str = "",
        io_data_type: Any = DataType.NOT_SET,
        intermediate_data_type: Any = DataType.NOT_SET,
        compute_data_type: Any = DataType.NOT_SET,
        handle: Handle | None = None,
        sm_count: int | None = None,
        *,
        kernel_cache: object = None,
        device: Device = None,
    ) -> None:
        defaults = _inference.Defaults(*map(library_type, (io_data_type, intermediate_data_type)))
        place = None if device is None else torch.device(device)
        super().__init__(str(name), defaults, library_type(compute_data_type), place)
        self._handle = Handle() if handle is None else _handle.checked(handle)
        self._counters: dict[Node, Tensor] = {}
        self._plans: list[Plan] = []
        self._executables: list[Executable] = []
        self._chosen = 0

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
        self._is_frozen = True
        for one in self._tensors:
            one._is_frozen = True

    def check_support(self) -> None:
        """Raises `GraphNotSupportedError` unless our kernels can run the graph."""
        self.create_execution_plans()

    def build_plans(self, policy: build_plan_policy = build_plan_policy.ALL) -> None:
        self.create_execution_plans()
        tensors = list(self._tensors)
        for plan in self._plans[len(self._executables) :]:
            self._executables.append(
                Executable(plan, self._target.device, tensors, self._packs_booleans)
            )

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
        variant_pack: Mapping[Any, Any] | None = None,
        workspace: Any = None,
        handle: Handle | None = None,
        *,
        index: int | None = None,
        tensor_to_device_buffer: Mapping[Any, Any] | None = None,
    ) -> None:
        """Runs the chosen plan, or that of `index`, in the caller's buffers.

        Args:
            variant_pack: from each input and output, or its uid, to an address or an array.
            workspace: an address or an array of `get_workspace_size()` bytes, aligned to 16.
            tensor_to_device_buffer: cuDNN's name for `variant_pack`.
        """
        variant_pack = tensor_to_device_buffer if variant_pack is None else variant_pack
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
        variant_pack: Mapping[Any, Any] | None = None,
        workspace: Any = None,
        index: int = 0,
        handle: Handle | None = None,
        *,
        tensor_to_device_buffer: Mapping[Any, Any] | None = None,
    ) -> None:
        pack = tensor_to_device_buffer if variant_pack is None else variant_pack
        self.execute(pack, workspace, handle, index=index)

    def serialize(self) -> str:
        """The graph, its chosen plan and its AdamW step counts, as versioned JSON."""
        self.validate()
        choice = _stored.Choice(self.plan._fuses, self.plan._choice) if self._plans else None
        return _stored.write(self, self._find_device(), self._counters, choice)

    def deserialize(self, *arguments: Any) -> None:
        """Takes `(data)` or `(handle, data)`. The graph is built if the serialized one was."""
        if len(arguments) not in (1, 2):
            raise TypeError(expected("data, or a handle and data", f"{len(arguments)} arguments"))
        if self._tensors:
            raise RuntimeError(expected("an empty graph to deserialize into", "one with tensors"))
        handle = arguments[0] if len(arguments) == 2 and arguments[0] else self._handle
        fresh = pygraph(handle=handle, device=self._device)
        _stored.read(fresh, arguments[-1], fresh._restore_plan)
        vars(self).update(vars(fresh))

    def __repr__(self) -> str:
        body = str(self.plan) if self._plans else "\n".join(map(str, self._nodes))
        return f"graph {self._name!r}\n{body}".strip()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise _NoSuchNodeError(expected("a node or a method that torch_ext has", repr(name)))

    @property
    def _packs_booleans(self) -> bool:
        return any(node.operator.packs_booleans for node in self._nodes)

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
