"""Mixins that fuse a module's layers.

They decide at each call and leave the module tree as it is, so a model can still be sliced, hooked
or edited after `accelerate`. Pickled models refer to the names in this file.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext._ops import dispatch
from torch_ext._ops.depthwise_glu import depthwise_conv2d_glu
from torch_ext.fusion import _checkpoints
from torch_ext.fusion._program import APPLY_CHILDREN, NORMS, STANDS_FOR, fused_forward
from torch_ext.fusion._source.effects import has_global_hooks, is_watched
from torch_ext.nn.batch_norm import SyncSurvivor, normalize

ACTIVATIONS: dict[type, str] = {
    torch.nn.ReLU: "relu",
    torch.nn.ReLU6: "relu6",
    torch.nn.LeakyReLU: "leaky_relu",
    torch.nn.SiLU: "silu",
    torch.nn.Hardswish: "hardswish",
    torch.nn.GELU: "gelu",
}


def can_skip(module: torch.nn.Module) -> bool:
    if torch.compiler.is_compiling():
        return not (
            module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
        )
    return _checkpoints.repeatable(
        id(module), lambda: not (is_watched(module) or has_global_hooks())
    )


def fusable_activation(module: torch.nn.Module) -> tuple[str, float] | None:
    """The activation and negative slope that can stand in for calling `module`."""
    name = ACTIVATIONS.get(type(module))
    if name is None or not can_skip(module):
        return None
    if isinstance(module, torch.nn.GELU) and module.approximate != "none":
        return None
    return name, module.negative_slope if isinstance(module, torch.nn.LeakyReLU) else 0.0


_SEQUENCE = torch.nn.Sequential.forward


class Mixin:
    """The first base of a class that `mixed` made, which pickle could not find by its name."""

    @classmethod
    def stands_in(cls: Any) -> bool:
        """Whether the stock class still has the `forward` that ours stands in for."""
        return (
            torch.compiler.is_compiling()
            or getattr(cls.__bases__[1].forward, "__code__", None) is cls._stock_code
        )

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_mixed, type(self).__bases__, self.__getstate__()


@functools.cache
def mixed(mixin: type, base: Any) -> type:
    members: dict[str, Any] = {
        "__module__": __name__,
        "_stock_code": getattr(base.forward, "__code__", None),
    }
    if issubclass(mixin, FusingBlock):
        members["forward"] = _fusing_forward(base)
    return type(base.__name__, (mixin, base), members)


def _fusing_forward(base: Any) -> Any:
    """It has the stock signature, which tracers and trainers read."""

    @functools.wraps(base.forward)
    def forward(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # DataParallel's replicas live for one call, which would not repay reading them.
        if not dispatch.is_traced(*arguments) and "_is_replica" not in self.__dict__:
            return fused_forward(self, base.forward)(self, *arguments, **keywords)
        if (
            isinstance(self, FusingSequential)
            and base.forward is _SEQUENCE
            and not has_global_hooks()
        ):
            return self._forward_in_pairs(*arguments, **keywords)
        return base.forward(self, *arguments, **keywords)

    STANDS_FOR[forward] = base
    return forward


def _new_mixed(mixin: type, base: type) -> Any:
    return object.__new__(mixed(mixin, base))


class FusingBlock(Mixin):
    """For a module whose `forward` joins layers that can be fused. See program.py."""


class FusingSequential(FusingBlock):
    """Where a tracer keeps the program from running, this still fuses norms with activations."""

    _modules: dict[str, Any]

    def _forward_in_pairs(self, input: Any) -> Any:
        modules = list(self._modules.values())
        fused = None
        for module, following in zip(modules, [*modules[1:], None], strict=False):
            if fused:
                fused = None
                continue
            if type(module) in NORMS and following is not None and not module._modules:
                fused = fusable_activation(following) if can_skip(module) else None
            input = normalize(module, input, None, *fused) if fused else module(input)
        return input


class FusingNormAct(Mixin):
    """For timm's norm layers, which apply their children `drop` and `act`."""

    def forward(self: Any, x: Tensor) -> Any:
        if not self.stands_in():
            return super().forward(x)  # type: ignore[misc]
        drop, act = self._modules["drop"], self._modules["act"]
        fused = (
            fusable_activation(act) if type(drop) is torch.nn.Identity and can_skip(drop) else None
        )
        if fused:
            return normalize(self, x, None, *fused)
        return act(drop(normalize(self, x, None, None, 0.0)))


APPLY_CHILDREN.add(FusingNormAct.forward)


class NormActSurvivor(SyncSurvivor):
    def sync_class(self) -> type[torch.nn.SyncBatchNorm]:
        return mixed(FusingNormAct, torch.nn.SyncBatchNorm)


class FusingGate(Mixin):
    """For diffusers' `GLUMBConv`, where the gated convolution lies between two 1x1 ones."""

    @staticmethod
    def knows(kind: Any) -> bool:
        """Whether the class's `forward` uses just what the one below stands in for."""
        children = {"conv_inverted", "nonlinearity", "conv_depth", "conv_point", "norm"}
        others = {"residual_connection", "norm_type", "torch", "chunk", "movedim"}
        return set(kind.forward.__code__.co_names) == children | others

    def forward(self: Any, hidden_states: Tensor) -> Any:
        conv, fused = self.conv_depth, fusable_activation(self.nonlinearity)
        if not (fused and self.stands_in() and _is_plain_3x3(conv)):
            return super().forward(hidden_states)  # type: ignore[misc]
        name, slope = fused
        gated = depthwise_conv2d_glu(
            self.conv_inverted(hidden_states),
            conv.weight,
            conv.bias,
            conv.padding,
            input_activation=name,
            gate=name,
            negative_slope=slope,
        )
        output = self.conv_point(gated)
        if self.norm_type == "rms_norm":
            output = self.norm(output.movedim(1, -1)).movedim(-1, 1)
        return output + hidden_states if self.residual_connection else output


def _is_plain_3x3(conv: torch.nn.Module) -> bool:
    return (
        type(conv) is nn.DepthwiseConv2d
        and can_skip(conv)
        and (conv.kernel_size, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        and conv._is_plain()
        and conv.in_channels == conv.out_channels
    )
