"""Binds a plan to the caller's buffers, and runs it."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_ext import dtypes
from torch_ext.graph import _memory
from torch_ext.graph._errors import expected
from torch_ext.graph._lowering import copy_into
from torch_ext.graph._memory import Memory, View
from torch_ext.graph._plan import Plan, memories_of
from torch_ext.graph._port import Binding, Form, Port, is_address
from torch_ext.graph._tensor import tensor

Value = TypeVar("Value")
Calls = list[tuple[Callable[..., Any], list[Any]]]

_MOST_REMEMBERED = 1024
_VECTOR_BYTES = 16  # the alignment that plans assume


class _Copy(NamedTuple):
    """A buffer in the declared form, for one that the caller holds in another."""

    own: Tensor
    callers: Tensor
    is_written: bool


class Executable:
    """Remembers the calls for each set of addresses, so that a repeat costs only the ops."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        tensors: Sequence[tensor],
        packs_booleans: bool = False,
    ) -> None:
        self._plan, self._device = plan, device
        self._known = {key: one for one in tensors for key in (one, one.get_uid())}
        written = {view.memory for step in plan._steps for view in step.writes}
        memories = dict.fromkeys(memory for step in plan._steps for memory in memories_of(step))
        self.ports = [
            Port(memory, device, memory in written, packs_booleans)
            for memory in memories
            if memory.port
        ]
        self._bound: dict[tuple[int, ...], Calls] = {}
        self._borrowed: dict[tuple[Any, ...], Tensor] = {}

    def run(self, pack: Mapping[Any, Any], workspace: Any) -> None:
        addresses, written, copied = [len(pack)], [], []
        for port in self.ports:
            value: Any = pack.get(port.tensor)
            if value is None:
                value = pack.get(port.uid)
            if type(value) is int and port.takes_any_address:
                addresses.append(value)
                continue
            is_tensor = isinstance(value, Tensor)
            if (
                is_tensor
                and (value.shape, value.stride(), value.dtype, value.device) == port.declared
            ):
                addresses.append(value.data_ptr())
            elif (binding := port.binding_of(value)).form is Form.DECLARED:
                addresses.append(binding.address)
            else:
                copied.append(copy := self._copy_for(port, binding))
                addresses.append(copy.own.data_ptr())
            if is_tensor and port.is_written:
                written.append(value)
        addresses.append(self._workspace_address(workspace))
        key = tuple(addresses)
        calls = self._bound.get(key)
        if calls is None:
            self._check_keys(pack)
            calls = _remember(self._bound, key, self._bind(key[1:-1], key[-1]))
        for copy in copied:
            if not copy.is_written:
                copy_into(copy.own, copy.callers)
        for op, arguments in calls:
            op(*arguments)
        for copy in copied:
            if copy.is_written:
                copy_into(copy.callers, copy.own)
        if written:
            torch.autograd.graph.increment_version(written)

    def _copy_for(self, port: Port, binding: Binding) -> _Copy:
        dim, stride, dtype, device = port.declared
        size = port.memory.size // 8 if binding.form is Form.PACKED else port.memory.size
        callers = self._borrow(port.tensor, binding.address, size, device, dtype.itemsize)
        if binding.form is Form.PACKED:  # the copy takes an int64 for eight booleans
            return _Copy(
                torch.empty(size, dtype=torch.int64, device=device), callers, port.is_written
            )
        own = torch.empty_strided(dim, stride, dtype=dtype, device=device)
        return _Copy(own, callers.view(dtype).as_strided(dim, port.other_stride), port.is_written)

    def _workspace_address(self, workspace: Any) -> int:
        needed = self._plan.workspace_size
        if type(workspace) is int:
            return workspace if needed else 0
        if workspace is None or is_address(workspace):
            return operator.index(workspace or 0) if needed else 0
        if needed == 0:
            return 0
        if isinstance(workspace, Tensor) and workspace.is_contiguous():
            size, address = workspace.nbytes, workspace.data_ptr()
        else:
            found, address, is_read_only = dtypes._locate(workspace)
            if found.layout is dtypes.Layout.STRIDED or is_read_only:
                raise ValueError(expected("a dense, writable workspace", "another kind"))
            size = _memory.span_bytes(found.shape, found.strides, dtypes.torch_type(found.dtype))
        if size < needed:
            raise ValueError(expected(f"a workspace of {needed} bytes or more", size))
        return address

    def _check_keys(self, pack: Mapping[Any, Any]) -> None:
        for key in pack:
            if not (key is None or isinstance(key, tensor) or is_address(key)):
                raise ValueError(expected("keys that are the graph's tensors or uids", repr(key)))
            if key in self._known and self._known[key].get_is_virtual():
                what = "set_output(True) on a result that is bound"
                raise ValueError(expected(what, "a virtual one", self._known[key]))

    def _bind(self, addresses: Sequence[int], workspace: int) -> Calls:
        plan = self._plan
        data = {
            port.memory: self._borrow(
                port.tensor, at, port.memory.size, port.device, port.dtype.itemsize
            )
            for port, at in zip(self.ports, addresses, strict=True)
        }
        scratch = self._borrow(
            "workspace", workspace, plan.workspace_size, self._device, _VECTOR_BYTES
        )
        for port, address in zip(self.ports, addresses, strict=True):
            if -port.memory.size < address - workspace < plan.workspace_size and port.memory.size:
                raise ValueError(expected("memory of its own", "the workspace's", port.tensor))

        def bytes_of(memory: Memory) -> Tensor:
            if memory.is_temporary:
                return scratch[memory.offset : memory.offset + memory.size]
            return data[memory] if memory.held is None else memory.held

        def tensor_of(view: View) -> Tensor:
            return view.of(bytes_of(view.memory))

        # Each op checks its own arguments before it writes, but a later one would be too late.
        looks_ahead = len(plan._steps) > 1 or any(address % _VECTOR_BYTES for address in addresses)
        calls: Calls = []
        for step in plan._steps:
            arguments = _memory.with_tensors(step.arguments, tensor_of)
            if not isinstance(step.op, str):
                calls.append((step.op, arguments))
                continue
            if looks_ahead:
                found = getattr(torch.ops.torch_ext, f"{step.op}_plan")(
                    *arguments, (), plan._choice
                )
                if json.loads(found)["workspace_bytes"] > step.scratch.size:
                    what = f"addresses aligned to {_VECTOR_BYTES} bytes, as its plan assumes"
                    raise ValueError(expected(what, "others", step.label))
            arguments += bytes_of(step.scratch) if step.scratch.size else None, plan._choice
            calls.append((getattr(torch.ops.torch_ext, step.op).default.op, arguments))
        return calls

    def _borrow(
        self, owner: object, address: int, size: int, device: torch.device, alignment: int
    ) -> Tensor:
        key = address, size, device, alignment
        if (found := self._borrowed.get(key)) is not None:
            return found
        if size and address == 0:
            raise ValueError(expected(f"the address of {size} bytes", "a null one", owner))
        for byte in (address, address + size - 1) if size else ():
            if (where := _memory.whereabouts(byte)) != str(device):
                got = (
                    f"address {address:#x}, which {'is' if byte == address else 'ends'} on {where}"
                )
                raise ValueError(expected(f"{size} bytes on {device}", got, owner))
        if size and address % alignment:
            raise ValueError(
                expected(f"an address aligned to {alignment} bytes", hex(address), owner)
            )
        return _remember(self._borrowed, key, _memory.bytes_at(address, size, device))


def _remember(table: dict[Any, Value], key: Any, value: Value) -> Value:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value
