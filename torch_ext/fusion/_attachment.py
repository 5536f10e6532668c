"""How `accelerate` gets between a module and its `forward`, without touching either's class.

`Module.__call__` looks `_call_impl` up on the instance, so one attribute is all that it takes.
`forward` stays stock's, for tracers, for tools that read or wrap it, and for code that is reloaded.

The attribute does not hold its module, but takes it from `__call__`'s frame. So any copy of a
module, deep or shallow, runs with its own weights, and a deleted model frees its memory at once.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.nn import Module

from torch_ext._ops import dispatch
from torch_ext.fusion import _adapters, _mixers
from torch_ext.fusion._eager import Fuser
from torch_ext.fusion._programs import Function
from torch_ext.fusion._source import effects

_CALL = Module.__call__


class Attachment:
    """Pickled models refer to this class by its name."""

    fuser: type[Fuser] = Fuser

    def __init__(self) -> None:
        self._function: Function | None = None  # whose guards hold for any module
        self._is_mixer: bool | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def enter(self, /, *arguments: object, **keywords: object) -> object:
        module: Any = None
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.comptime.comptime(_take_traced_caller)
            return _stock_call(module, arguments, keywords)
        module = self._caller(sys._getframe(1))
        if eval_frame.get_eval_frame_callback() is None:
            return self.call(module, arguments, keywords)
        if module._compiled_call_impl is not None:  # `module.compile()` has no frame but ours
            return _stock_call(module, arguments, keywords)
        return Module._call_impl(module, *arguments, **keywords)

    def _caller(self, frame: FrameType | None) -> Module:
        while frame is not None and frame.f_code is not _CALL.__code__:
            frame = frame.f_back
        module: Module | None = None if frame is None else frame.f_locals["self"]
        if module is None or attachment_of(module) is not self:
            raise RuntimeError("torch_ext: expected a call of a module, got one of its _call_impl")
        return module

    def call(
        self, module: Module, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        if self._is_mixer is None:
            self._is_mixer = _mixers.is_mixer(module)
        if self._is_mixer:
            return _mixers.serve(module, arguments, keywords)
        forward = self._forward_for(module, arguments, keywords)
        if forward is None:
            return Module._call_impl(module, *arguments, **keywords)
        if not (effects.is_watched(module) or effects.has_global_hooks()):
            return forward(module, *arguments, **keywords)
        # PyTorch runs the hooks around whatever it finds under this name.
        module.__dict__["forward"] = MethodType(forward, module)
        try:
            return Module._call_impl(module, *arguments, **keywords)
        finally:
            module.__dict__.pop("forward", None)

    def _forward_for(
        self, module: Module, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> Callable[..., object] | None:
        is_traced = Module.__call__ is not _CALL or dispatch.is_traced(
            *arguments, *keywords.values()
        )
        if is_traced or "forward" in module.__dict__:
            return None
        forward = type(module).forward
        if _adapters.step_maker(type(module)) is not None:
            if len(arguments) != 1 or keywords:
                return None
            if not module._modules:
                return _adapters.own_forward
            forward = _adapters.layer_forward
        if type(forward) is not FunctionType:
            return None
        known = self._function
        if known is None or known.function is not forward or known.code is not forward.__code__:
            known = self._function = Function(forward, self.fuser)
        return known


def _take_traced_caller(context: Any) -> None:
    """Runs while Dynamo traces `enter`, whose frames are its own."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.symbolic_locals["module"] = tracer.parent.symbolic_locals["self"]


def _stock_call(module: Any, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
    return Module._call_impl(module, *arguments, **keywords)


# torch.compile starts at the model's own `forward`, as it does without us.
_actions = eval_frame._FrameAction
eval_frame.set_code_exec_strategy(
    Attachment.enter.__code__, eval_frame._FrameExecStrategy(_actions.SKIP, _actions.DEFAULT)
)
eval_frame.set_code_exec_strategy(
    Attachment._caller.__code__, eval_frame._FrameExecStrategy(_actions.SKIP, _actions.SKIP)
)


def can_attach(module: Module) -> bool:
    """Not to a module that is called or pickled in a way of its own, as FX's and scripts are."""
    kind = type(module)
    pickles_plainly = (
        kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    )
    is_called_plainly = kind.__call__ is _CALL and kind._call_impl is Module._call_impl
    return pickles_plainly and is_called_plainly and not isinstance(module, torch.jit.ScriptModule)


def attachment_of(module: Module) -> Attachment | None:
    found = getattr(module.__dict__.get(_adapters.ATTACHMENT), "__self__", None)
    return found if isinstance(found, Attachment) else None


def attach(module: Module, kind: type[Attachment] = Attachment) -> Module:
    module.__dict__[_adapters.ATTACHMENT] = kind().enter
    return module


def detach(module: Module) -> None:
    if attachment_of(module) is not None:
        del module.__dict__[_adapters.ATTACHMENT]
