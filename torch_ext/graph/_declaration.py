"""A graph's tensors, nodes and defaults, as its user declares them."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from torch_ext import dtypes
from torch_ext.dtypes import DataType, library_type
from torch_ext.graph import _inference, _tensor
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._node import Node
from torch_ext.graph._operators import AllNodes

GraphTensor = _tensor.tensor
Declared = TypeVar("Declared", bound="Declaration")


class Declaration(AllNodes):
    def __init__(
        self,
        name: str,
        defaults: _inference.Defaults,
        compute: DataType,
        device: torch.device | None,
    ) -> None:
        self._name, self._defaults, self._compute, self._device = name, defaults, compute, device
        self._tensors: dict[GraphTensor, None] = {}
        self._nodes: list[Node] = []
        self._steps_taken: dict[Node, float] = {}  # before the graph was serialized
        self._is_frozen = False

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: Any = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: None = None,
        reordering_type: None = None,
        name: str = "",
        uid: int | None = None,
    ) -> GraphTensor:
        """An input. Without `stride`, it is row-major. A `uid` of -1 is none."""
        if ragged_offset is not None or reordering_type is not None:
            got = "a ragged or a reordered one"
            raise GraphNotSupportedError(expected("a plain tensor", got, f"tensor {name!r}"))
        new = GraphTensor().set_name(name).set_dim(dim).set_data_type(data_type)
        new.set_is_pass_by_value(is_pass_by_value)._is_virtual_input = bool(is_virtual)
        if stride is not None:
            new.set_stride(stride)
        if uid is not None and uid != -1:
            new.set_uid(uid)
        return new if self._is_frozen else self._adopt(new)  # or another graph may take it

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

    def set_name(self: Declared, name: str) -> Declared:
        self._name = str(name)
        return self

    def set_io_data_type(self: Declared, data_type: Any) -> Declared:
        self._changing()._defaults = self._defaults._replace(io=library_type(data_type))
        return self

    def set_intermediate_data_type(self: Declared, data_type: Any) -> Declared:
        self._changing()._defaults = self._defaults._replace(intermediate=library_type(data_type))
        return self

    def set_compute_data_type(self: Declared, data_type: Any) -> Declared:
        self._changing()._compute = library_type(data_type)
        return self

    def _changing(self: Declared) -> Declared:
        if self._is_frozen:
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
            if one.get_uid() is None or one.get_uid() in taken:
                if one._declared.uid is not None or one._is_frozen:
                    got = f"{one.get_uid()}, as {taken[one.get_uid()]} has"
                    raise ValueError(expected("a uid of its own", got, one))
                one._inferred.uid = next(unused)
            taken[one.get_uid()] = one
