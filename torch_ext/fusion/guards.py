"""What was true of a module tree when its `forward` was read, to be checked before each reuse."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

MISSING = object()

_GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def can_skip(module: Module) -> bool:
    """Whether nobody would notice if the module's work were done without calling it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


class Place(NamedTuple):
    """A module while it is being read. Guards keep only its index, and so never keep it alive."""

    index: int  # type: ignore[assignment]
    module: Module


class Guards:
    def __init__(self) -> None:
        self._children: dict[tuple[int, str], tuple[int, Any, bool]] = {}
        self._facts: dict[tuple[int, str], tuple[int, Callable[[Any], Any], Any]] = {}
        self._names: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
        self._distinct = 0

    def child(self, parent: Place, name: str) -> Place:
        module: Any = parent.module._modules[name]
        entry = len(self._children) + 1, type(module), can_skip(module)
        return Place(self._children.setdefault((parent.index, name), entry)[0], module)

    def fact(self, place: Place, path: str, read: Callable[[Any], Any] | None = None) -> Any:
        """A constant at a dotted path from a module, or MISSING; or else what `read` gives."""
        read = read or functools.partial(_follow, operator.attrgetter(path))
        value = read(place.module)
        self._facts[place.index, path] = place.index, read, value
        return value

    def name(self, owner: Any, name: str) -> Any:
        """An entry of a function's globals, or an attribute of a class or a Python module."""
        is_table = isinstance(owner, dict)
        read = functools.partial(dict.get if is_table else getattr, owner, name, MISSING)
        self._names[id(owner), name] = read, read()
        return read()

    def seal(self, root: Module) -> None:
        self._distinct = len({*map(id, self._find_modules(root) or ())})

    def modules_of(self, root: Module) -> list[Module] | None:
        """The modules by their indices, if all is as it was."""
        modules = self._find_modules(root)
        if modules is None or len({*map(id, modules)}) != self._distinct:
            return None
        for index, read, value in self._facts.values():
            found = read(modules[index])
            if found is not value and (type(found) is not type(value) or found != value):
                return None
        return modules if all(read() is value for read, value in self._names.values()) else None

    def _find_modules(self, root: Module) -> list[Module] | None:
        modules = [root]
        for (parent, name), (_, kind, is_quiet) in self._children.items():
            module: Any = modules[parent]._modules.get(name)
            if type(module) is not kind or can_skip(module) is not is_quiet:
                return None
            modules.append(module)
        return modules


def _follow(path: Callable[[Any], Any], module: Module) -> Any:
    try:
        return path(module)
    except AttributeError:
        return MISSING
