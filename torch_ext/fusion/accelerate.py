"""Converts a model's stock layers to ours."""

from typing import TypeVar

import torch

from torch_ext import nn

Model = TypeVar("Model", bound=torch.nn.Module)


def accelerate(model: Model) -> Model:
    """Makes the model's depthwise `Conv2d` layers run our kernels, in place, and returns it.

    Each layer stays the same object with a new class, so parameters, hooks, state-dict keys and
    sharing are kept. Subclasses and layers with a replaced `forward` are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        got = type(model).__name__
        raise TypeError(f"torch_ext.accelerate: expected model to be a torch.nn.Module, got {got}")
    for module in model.modules():
        if _is_depthwise(module):
            module.__class__ = nn.DepthwiseConv2d
    return model


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether nothing set on the instance would shadow what our class defines."""
    names = ("forward", "_conv_forward", "activation", "negative_slope")
    own = {**vars(module), **module._modules, **module._parameters, **module._buffers}
    return not any(name in own for name in names)


def _is_depthwise(module: torch.nn.Module) -> bool:
    return (
        type(module) is torch.nn.Conv2d
        and module.groups == module.in_channels > 1
        and not module.weight.is_complex()
        and _is_plain(module)
    )
