"""Which code is known to change nothing but tensors.

That is PyTorch's own layers and functions and ours, given plain values: tensors, numbers, sizes
and the like. Any other code may rebind any attribute of any module.
"""

import functools
import math
from collections.abc import Sequence
from fnmatch import fnmatch
from itertools import chain, repeat
from operator import contains, itemgetter
from pathlib import Path
from types import BuiltinFunctionType, FunctionType

import torch
from torch import Tensor
from torch.nn import Module

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_hooks_of = itemgetter(*HOOKS)
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]

_TORCH = Path(torch.__file__).parent
_KNOWN_FILES = tuple(
    map(str, (_TORCH / "nn/modules", _TORCH / "nn/functional.py", _TORCH / "functional.py"))
)
_OUR_FILES = str(Path(__file__).parents[2] / "nn")
_CONSTANTS = type(None), bool, int, float, str, type(...)
PLAIN_TYPES = *_CONSTANTS, Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def is_list_of_tensors(value: object) -> bool:
    """It counts as plain, since known code can put nothing but plain values into it."""
    return type(value) is list and set(map(type, value)) == {Tensor}


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def is_watched(module: Module) -> bool:
    """Whether anyone would notice if the module's work were done without calling it."""
    own = vars(module)
    return any(map(own.get, (*HOOKS, "_compiled_call_impl"))) or "forward" in own


def is_any_watched(tables: Sequence[dict[str, object]]) -> bool:
    """The same of many modules' attributes, with no loop in Python."""
    return (
        any(chain.from_iterable(map(_hooks_of, tables)))
        or any(map(dict.get, tables, repeat("_compiled_call_impl")))
        or any(map(contains, tables, repeat("forward")))
    )


def is_known_function(function: object) -> bool:
    if type(function) is FunctionType:
        return function.__code__.co_filename.startswith((*_KNOWN_FILES, _OUR_FILES))
    is_builtin = type(function) is BuiltinFunctionType or type(function) is type
    return is_builtin and function in _known_builtins()


def is_configuration(kind: type) -> bool:
    """One of transformers', whose lookup is Python, but only gives settings second names."""
    lookups = (vars(base).get("__getattribute__") for base in kind.__mro__[:-1])
    modules = (getattr(one, "__module__", "") for one in lookups if one is not None)
    is_theirs = all(fnmatch(module, "transformers.*configuration_utils") for module in modules)
    return is_theirs and hasattr(kind, "attribute_map")


def is_known_method(name: str) -> bool:
    """Of a plain value. `backward` runs hooks."""
    return hasattr(Tensor, name) and name != "backward" and not name.startswith("_")


@functools.cache
def _known_builtins() -> set[object]:
    owners = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg  # type: ignore[attr-defined]
    members = (getattr(owner, name) for owner in owners for name in dir(owner))
    return {abs, bool, float, int, len, max, min, math.ceil, math.floor, *filter(callable, members)}
