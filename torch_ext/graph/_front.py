"""`Graph`: a graph that is declared from arrays in a `with` block, and then called."""

import collections
import functools
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.dtypes import torch_type
from torch_ext.graph._errors import expected
from torch_ext.graph._graph import heur_mode, pygraph
from torch_ext.graph._handle import Handle
from torch_ext.graph._operators import KINDS
from torch_ext.graph._tensor import tensor

_ARRAY_PROTOCOLS = "__dlpack__", "__array_interface__", "__cuda_array_interface__"


class Graph:
    """Has the methods of `pygraph`, whose nodes also take arrays. It is built when its block ends.

    A tensor is named by itself, its name, its uid, the array that described it, or as
    "node::argument", "node::position" or "node::RESULT". An unnamed node is "kind.0", and so on.

    Args:
        inputs, outputs: as for `set_io_tuples`.
        workspace_alloc: whether the graph keeps a workspace, or each call brings one.
        keywords: for `pygraph`.
    """

    def __init__(
        self,
        *,
        handle: Handle | str | None = None,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        heuristics: Sequence[heur_mode] | None = None,
        workspace_alloc: bool = True,
        **keywords: Any,
    ) -> None:
        self._graph = pygraph(handle=None if handle == "auto" else handle, **keywords)  # type: ignore[arg-type]
        self._heuristics, self._keeps_workspace = heuristics, workspace_alloc
        self._workspace: Tensor | None = None
        self._places: dict[str, tensor] = {}
        self._described: dict[int, tuple[weakref.ref[Any], tensor]] = {}  # by the array's id
        self._counts: collections.Counter[str] = collections.Counter()
        self._inputs: list[Any] | None = None
        self._outputs: list[Any] = []
        if inputs or outputs:
            self.set_io_tuples(inputs or (), outputs or ())

    def __enter__(self) -> "Graph":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            return
        self._graph.build(self._heuristics)
        if self._keeps_workspace:
            size = self._graph.get_workspace_size()
            self._workspace = torch.empty(
                size, dtype=torch.uint8, device=self._graph._find_device()
            )
        if self._inputs is not None:
            self.set_io_tuples(self._inputs, self._outputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._add, name) if name in KINDS else getattr(self._graph, name)

    def set_io_tuples(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Sets the order of a call's arguments and results."""
        for what, given in (("inputs", inputs), ("outputs", outputs)):
            if not isinstance(given, (list, tuple)):
                raise ValueError(expected(f"{what} to be a list", type(given).__name__))
        self._inputs, self._outputs = list(inputs), list(outputs)
        if not self._graph.get_execution_plan_count():
            return
        self._inputs, self._outputs = [*map(self._find, inputs)], [*map(self._find, outputs)]
        listed = collections.Counter(self._inputs + self._outputs)
        for one in (*listed, *self._ports()):
            if listed[one] != 1:
                raise ValueError(expected("one place among inputs and outputs", listed[one], one))

    def __call__(self, *arguments: Any, handle: Handle | None = None, workspace: Any = None) -> Any:
        """Takes the inputs in order, and returns the output or a list of them. Or takes a dict,
        adds the outputs that it lacks, and returns it."""
        self._graph.get_workspace_size()  # which says so if it is not built
        workspace = self._workspace if workspace is None else workspace
        if len(arguments) == 1 and isinstance(arguments[0], dict):
            return self._call_with_dict(arguments[0], workspace, handle)
        if self._inputs is None:
            raise ValueError(expected("a dict, or set_io_tuples before this call", "neither"))
        if len(arguments) != len(self._inputs):
            raise ValueError(expected(f"{len(self._inputs)} inputs", len(arguments)))
        results = [self._allocate(one) for one in self._outputs]
        pack = dict(zip(self._inputs + self._outputs, (*arguments, *results), strict=True))
        self._graph.execute(pack, workspace, handle)
        return results[0] if len(results) == 1 else results

    def _call_with_dict(self, given: dict[Any, Any], workspace: Any, handle: Handle | None) -> Any:
        pack = {self._find(key): value for key, value in given.items() if key is not None}
        names = {one: name for name, one in reversed(self._places.items())}
        missing = [one for one in self._ports() if one._is_result and one not in pack]
        pack |= {one: self._allocate(one) for one in missing}
        self._graph.execute(pack, workspace, handle)
        given.update((names[one], pack[one]) for one in missing)
        return given

    def _add(self, kind: str, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(self._graph, kind)
        call = inspect.signature(method).bind(*arguments, **keywords)
        node = call.arguments["name"] = call.arguments.get("name") or f"{kind}.{self._counts[kind]}"
        if any(node == other.name for other in self._graph._nodes):
            raise ValueError(expected("a name of its own for each node", f"{node!r} again"))
        self._counts[kind] += 1
        for position, (key, value) in enumerate(call.arguments.items()):
            call.arguments[key] = value = self._as_tensor(value)
            if isinstance(value, tensor):
                self._places[f"{node}::{key}"] = value.set_name(
                    value.get_name() or f"{node}::{key}"
                )
                if position < len(arguments):
                    self._places[f"{node}::{position}"] = value
        results = method(*call.args, **call.kwargs)
        self._places |= {one.get_name(): one for one in self._graph._nodes[-1].outputs}
        return results

    def _as_tensor(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._as_tensor, value))
        is_array = isinstance(value, Tensor) or any(
            hasattr(value, name) for name in _ARRAY_PROTOCOLS
        )
        if not is_array or not hasattr(value, "__len__"):  # NumPy's numbers stay numbers
            return value
        if self._described_from(value) is None:
            self._described[id(value)] = weakref.ref(value), self._graph.tensor_like(value)
        return self._described_from(value)

    def _described_from(self, array: object) -> tensor | None:
        reference, found = self._described.get(id(array), (None, None))
        return found if reference is not None and reference() is array else None

    def _find(self, key: Any) -> tensor:
        if isinstance(key, (str, int)):
            found = self._places.get(str(key)) or self._graph.find_tensor(key)
        else:
            found = key if isinstance(key, tensor) else self._described_from(key)
        if found is None:
            got = repr(key) if isinstance(key, (str, int)) else f"another {type(key).__name__}"
            raise ValueError(
                expected(f"one of the graph's tensors, such as {[*self._places]}", got)
            )
        return found

    def _ports(self) -> list[tensor]:
        return [port.tensor for port in self._graph._executables[0].ports]

    def _allocate(self, one: tensor) -> Tensor:
        dtype, device = torch_type(one.get_data_type()), self._graph._find_device()
        return torch.empty_strided(one.get_dim(), one.get_stride(), dtype=dtype, device=device)
