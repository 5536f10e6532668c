"""Mixins that fuse a norm with the activation beside it.

They decide at each call and leave the module tree as it is, so a model can still be sliced, hooked
or edited after `accelerate`. Pickled models refer to the names in this file.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext.nn.batch_norm import SyncSurvivor, normalize

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_ACTIVATIONS: dict[type, str] = {
    torch.nn.ReLU: "relu",
    torch.nn.ReLU6: "relu6",
    torch.nn.LeakyReLU: "leaky_relu",
    torch.nn.SiLU: "silu",
    torch.nn.Hardswish: "hardswish",
    torch.nn.GELU: "gelu",
}


def _can_skip(module: torch.nn.Module) -> bool:
    """Whether nobody would notice if the module's work were done without calling it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def fusable_activation(module: torch.nn.Module) -> tuple[str, float] | None:
    """The activation and negative slope that can stand in for calling `module`."""
    name = _ACTIVATIONS.get(type(module))
    if name is None or not _can_skip(module):
        return None
    if isinstance(module, torch.nn.GELU) and module.approximate != "none":
        return None
    return name, module.negative_slope if isinstance(module, torch.nn.LeakyReLU) else 0.0


class _Mixin:
    """The first base of a class that `mixed` made, which pickle could not find by its name."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_mixed, type(self).__bases__, self.__getstate__()


@functools.cache
def mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": __name__})


def _new_mixed(mixin: type, base: type) -> Any:
    return object.__new__(mixed(mixin, base))


class FusingSequential(_Mixin):
    """For a `Sequential` in which a norm is followed by an activation."""

    _modules: dict[str, Any]

    def forward(self, input: Any) -> Any:
        modules = list(self._modules.values())
        fused = None
        for module, following in zip(modules, [*modules[1:], None], strict=False):
            if fused:
                fused = None
                continue
            if type(module) in NORMS and following is not None and not module._modules:
                fused = fusable_activation(following) if _can_skip(module) else None
            input = normalize(module, input, None, *fused) if fused else module(input)
        return input


class FusingNormAct(_Mixin):
    """For timm's norm layers, which apply their children `drop` and `act`."""

    def forward(self: Any, x: Tensor) -> Any:
        drop, act = self._modules["drop"], self._modules["act"]
        fused = (
            fusable_activation(act) if type(drop) is torch.nn.Identity and _can_skip(drop) else None
        )
        if fused:
            return normalize(self, x, None, *fused)
        return act(drop(normalize(self, x, None, None, 0.0)))


class NormActSurvivor(SyncSurvivor):
    def sync_class(self) -> type[torch.nn.SyncBatchNorm]:
        return mixed(FusingNormAct, torch.nn.SyncBatchNorm)
