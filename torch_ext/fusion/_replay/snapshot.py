"""Everything in a module that its `forward` could read, in a form that is quick to compare."""

import collections
import itertools
from collections.abc import Collection, Mapping
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._library import identities
from torch_ext.fusion._adapters import ATTACHMENT
from torch_ext.fusion._replay.call import CONSTANTS, is_plain
from torch_ext.fusion._source import effects

_TABLES = "_parameters", "_buffers", "_modules", *effects.HOOKS
_BOOKKEEPING = vars(Module()).keys() - set(_TABLES)
_SEQUENCES = list, tuple, set, collections.deque
_OPAQUE = *CONSTANTS, type, FunctionType, MethodType, ModuleType
_DEPTH = 3  # of containers and other objects within a module
_WRAPPERS = "torch.nn.parallel.", "torch.distributed.", "torch._dynamo.", "torch.jit."
_requires_grad = attrgetter("requires_grad")


class _Holder(NamedTuple):
    path: str
    keys: list[object]
    values: Collection[object]  # a live view


class Slot(NamedTuple):
    table: dict[str, Tensor]
    name: str


class Snapshot:
    """It does not keep the module alive, and so is given it again."""

    def __init__(self, module: Module) -> None:
        self.tensors: list[Tensor] = []
        self.slots: list[Slot] = []  # of the parameters that need gradients
        self.refusal: str | None = None
        self._holders: list[_Holder] = []
        self._dicts: list[object] = []  # of the holders, those that `identities` can read
        self._others: list[Collection[object]] = []
        self._seen = {id(module)}
        self._visit_module(module, "")
        self._root = _Holder("", [*_attributes(module)], [*_attributes(module).values()])
        self.values, self._identities = self._values_now(module), self._identities_now(module)
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self._needs = list(map(_requires_grad, self.tensors))

    def holds(self, module: Module) -> bool:
        if (found := self._identities_now(module)) != self._identities:
            values = self._values_now(module)
            if len(values) != len(self.values) or not all(map(_is_same, values, self.values)):
                return False
            self.values, self._identities = values, found  # the values keep their addresses in use
        return (
            list(map(Tensor.data_ptr, self.tensors)) == self.addresses
            and list(map(_requires_grad, self.tensors)) == self._needs
        )

    def change(self, module: Module) -> str:
        """Names something that no longer holds."""
        root, before = _attributes(module), iter(self.values)
        for path, keys, values in (self._root._replace(values=root.values()), *self._holders):
            if len(values) != len(keys):
                return path.rstrip(".") or "the set of its attributes"
            for key, value in zip(keys, values, strict=True):
                if not _is_same(value, next(before)):
                    return f"{path}{key}"
        return "the memory or the requires_grad of a tensor"

    def _values_now(self, module: Module) -> tuple[object, ...]:
        views = [holder.values for holder in self._holders]
        return *_attributes(module).values(), *itertools.chain(*views), *map(len, views)

    def _identities_now(self, module: Module) -> list[object]:
        others = dict(enumerate(itertools.chain(*self._others)))
        return [
            identities([vars(module), others]),
            identities(self._dicts),
            *map(len, self._others),
        ]

    def _visit_module(self, module: Module, path: str) -> None:
        own, name = vars(module), path.rstrip(".") or "it"
        if path:
            self._hold(path, own)
        for kind in type(module).__mro__:
            if kind not in Module.__mro__ and self._is_new(kind):
                self._hold(f"{kind.__name__}.", vars(kind))
        if any(map(own.get, effects.HOOKS)):
            self.refusal = f"{name} has a hook"
        elif type(module).__module__.startswith(_WRAPPERS) or own.get("_compiled_call_impl"):
            self.refusal = f"{name} is compiled or wrapped for distributed training"
        for key, value in own.items():
            if key in _TABLES:
                self._hold(path, value)
            elif key not in _BOOKKEEPING:
                self._visit(value, f"{path}{key}.", _DEPTH)
        for key, parameter in own["_parameters"].items():
            if parameter is not None and self._add(parameter, path + key).requires_grad:
                self.slots.append(Slot(own["_parameters"], key))
        for key, value in (*own["_buffers"].items(), *own["_modules"].items()):
            self._visit(value, f"{path}{key}.", _DEPTH)

    def _visit(self, value: object, path: str, depth: int) -> None:
        if isinstance(value, Tensor):
            if self._add(value, path[:-1]).requires_grad:
                self.refusal = f"{path[:-1]} needs a gradient, and is not held as a parameter"
        elif isinstance(value, _OPAQUE) or not self._is_new(value):
            return
        elif isinstance(value, Module):
            self._visit_module(value, path)
        elif depth and isinstance(value, (dict, *_SEQUENCES)):
            if type(value) is not tuple:
                self._hold(path, value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit(item, f"{path}{key}.", depth - 1)
        elif depth > 1 and hasattr(value, "__dict__"):  # such as a configuration
            self._visit(vars(value), path, 1)

    def _add(self, tensor: Tensor, name: str) -> Tensor:
        if not is_plain(tensor):
            self.refusal = f"{name} is not a plain, dense tensor"
        elif self._is_new(tensor):
            self.tensors.append(tensor)
        return tensor

    def _hold(self, path: str, container: Collection[object]) -> None:
        values = container.values() if isinstance(container, Mapping) else container
        keys = range(len(container)) if values is container else container
        self._holders.append(_Holder(path, list(keys), values))
        # An ordered dict keeps its order elsewhere.
        if type(container) is dict or (isinstance(container, dict) and not container):
            self._dicts.append(container)
        else:
            self._others.append(values)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _attributes(module: Module) -> dict[str, object]:
    own = vars(module).copy()
    own.pop(ATTACHMENT, None)
    return own


def _is_same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, (*CONSTANTS, torch.Size)) and a == b
