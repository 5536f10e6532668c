"""Makes a checkpoint's recomputation fuse just as its forward did.

Fused and unfused layers save different tensors, and a checkpoint insists on the same ones. Without
this, removing a hook between forward and backward would be an error.
"""

import collections
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Decision = TypeVar("Decision")

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_DECISIONS: "weakref.WeakKeyDictionary[object, dict[Hashable, list[Any]]]" = (
    weakref.WeakKeyDictionary()
)
_TAKEN: "weakref.WeakKeyDictionary[object, collections.Counter[Hashable]]" = (
    weakref.WeakKeyDictionary()
)


def repeatable(key: Hashable, decide: Callable[[], Decision]) -> Decision:
    """What `decide` says; or in a recomputation, what it said at this point of the forward."""
    pack = (_top_hooks(True) or [None])[0]
    function: Any = None if pack is None else inspect.unwrap(pack)
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return decide()
    # Only its hooks lead to a checkpoint's frame.
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "frame" in cells:
        decision = decide()
        _DECISIONS.setdefault(cells["frame"].cell_contents, {}).setdefault(key, []).append(decision)
        return decision
    frame = cells["target_frame_ref"].cell_contents() if "target_frame_ref" in cells else None
    made = _DECISIONS.get(frame, {}).get(key, ())
    taken = _TAKEN.setdefault(pack, collections.Counter())
    taken[key] += 1
    return made[taken[key] - 1] if taken[key] <= len(made) else decide()
