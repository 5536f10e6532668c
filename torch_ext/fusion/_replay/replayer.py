"""The attachment that `cuda_graphs=True` gives a model and its larger blocks.

The outermost of them that is called is replayed. If it cannot be, those that it calls have a turn.
"""

import contextvars
import enum
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence

from torch.nn import Conv2d, Module

from torch_ext.fusion import _adapters
from torch_ext.fusion._attachment import Attachment, attachment_of, can_attach
from torch_ext.fusion._replay import device
from torch_ext.fusion._replay.call import Call, is_in_plain_sight
from torch_ext.fusion._replay.schedule import Refusal, Schedule

_FEWEST_MODULES = 5  # in a block that is worth a replay's own host time


class _Caller(enum.Enum):
    USER = enum.auto()
    WHOLE = enum.auto()  # a module that is, or may yet be, replayed as a whole
    REFUSED = enum.auto()


_CALLER = contextvars.ContextVar("caller", default=_Caller.USER)


class Replayer(Attachment):
    """Pickled models refer to this class by its name. A copy starts without graphs."""

    def __init__(self, fuses: bool, has_parts: bool) -> None:
        super().__init__()
        self._fuses, self._has_parts, self._has_warned = fuses, has_parts, False
        # Shallow copies of a module share their attachment.
        self.schedules: weakref.WeakKeyDictionary[Module, Schedule] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._fuses, self._has_parts)

    def call(
        self, module: Module, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        def forward(arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
            if self._fuses:
                return Attachment.call(self, module, arguments, keywords)
            return Module._call_impl(module, *arguments, **keywords)

        caller = _CALLER.get()
        if caller is _Caller.WHOLE or "_is_replica" in vars(module) or not is_in_plain_sight():
            return forward(arguments, keywords)
        call = Call(arguments, keywords)
        if call.device is None or device.is_capturing():
            return forward(arguments, keywords)
        schedule = self.schedules.get(module) or self.schedules.setdefault(module, Schedule())
        found = schedule.case_for(module, call)
        is_split = isinstance(found, Refusal) and found.tries_parts and self._has_parts
        token = _CALLER.set(_Caller.REFUSED if is_split else _Caller.WHOLE)
        try:
            if not isinstance(found, Refusal):
                return schedule.run(module, forward, call, *found)
            if caller is _Caller.USER and not self._has_warned:
                self._has_warned = True
                warnings.warn(_warning(module, found.reason, is_split), stacklevel=4)
            if is_split:  # a fused `forward` would do its children's work without calling them
                return Module._call_impl(module, *arguments, **keywords)
            return forward(arguments, keywords)
        finally:
            _CALLER.reset(token)


def _warning(module: Module, reason: str, is_split: bool) -> str:
    rest = "Its largest parts that can be are replayed" if is_split else "It runs normally"
    return (
        f"torch_ext: {type(module).__name__} is not replayed as one CUDA graph, because {reason}. "
        f"{rest}; torch_ext.explain shows more."
    )


def attach_replayers(model: Module) -> None:
    def is_large(module: Module) -> bool:
        return can_attach(module) and len(list(module.modules())) >= _FEWEST_MODULES

    for module in model.modules():
        if type(module) is Conv2d:
            vars(module)[_adapters.REPLAYED] = True
    large = set(filter(is_large, model.modules()))
    for module in large | ({model} if can_attach(model) else set()):
        old = attachment_of(module)
        if isinstance(old, Replayer) or (old is None and _adapters.ATTACHMENT in vars(module)):
            continue
        has_parts = any(part in large and part is not module for part in module.modules())
        vars(module)[_adapters.ATTACHMENT] = Replayer(old is not None, has_parts).enter


def describe(model: Module) -> Iterator[str]:
    """Lines for `explain`, on the calls so far."""
    replayed, others, has_option = [], [], False
    for name, module in model.named_modules():
        replayer, name = attachment_of(module), name or "(model)"
        has_option |= isinstance(replayer, Replayer)
        if isinstance(replayer, Replayer) and (schedule := replayer.schedules.get(module)):
            graphs = schedule.graphs()
            replayed += [name] * bool(graphs)
            if schedule.refusal:
                others.append(f"Not replayed: {name}, because {schedule.refusal.reason}")
            for reason in {graph.backward_refusal for graph in graphs} - {None}:
                others.append(f"Not replayed: the backward of {name}, because {reason}")
    if has_option:
        nothing = "nothing" if others else "nothing yet, which takes four like calls on a GPU"
        yield f"Replayed: {', '.join(replayed) or nothing}"
        yield from others
