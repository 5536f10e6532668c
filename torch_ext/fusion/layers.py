"""Mixins that fuse a layer with the activations beside it.

They decide at each call and leave the module tree as it is, so a model can still be sliced, hooked
or edited after `accelerate`. Pickled models refer to the names in this file.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext.nn.batch_norm import SyncSurvivor, normalize
from torch_ext.ops.glu import depthwise_conv2d_glu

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


class FusingGate(_Mixin):
    """For diffusers' `GLUMBConv`, where the gated convolution lies between two 1x1 ones."""

    @staticmethod
    def knows(kind: Any) -> bool:
        """Whether the class's `forward` uses just what the one below stands in for."""
        children = {"conv_inverted", "nonlinearity", "conv_depth", "conv_point", "norm"}
        others = {"residual_connection", "norm_type", "torch", "chunk", "movedim"}
        return set(kind.forward.__code__.co_names) == children | others

    def forward(self: Any, hidden_states: Tensor) -> Any:
        conv, fused = self.conv_depth, fusable_activation(self.nonlinearity)
        if not (fused and _is_plain_3x3(conv)):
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
        and _can_skip(conv)
        and (conv.kernel_size, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        and (conv.padding_mode, conv.activation) == ("zeros", None)
        and conv.in_channels == conv.out_channels
    )
