"""Gives a model's layers our kernels, and lets its blocks fuse them."""

import warnings
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.nn import Module

from torch_ext._ops.op import RECORDS
from torch_ext.fusion import _adapters, _mixers, layers
from torch_ext.fusion._attachment import attach, attachment_of, can_attach
from torch_ext.fusion._replay.replayer import attach_replayers
from torch_ext.nn._converted import CONVERSIONS, Layer

Model = TypeVar("Model", bound=Module)


def accelerate(model: Model, *, cuda_graphs: bool = False, keep_classes: bool = False) -> Model:
    """Gives the model's memory-bound layers our kernels, and returns it.

    They are fused with each other, and with the residuals and activations beside them, wherever a
    module's `forward` shows that to be safe. Every module stays the same object, so parameters,
    hooks, state-dict keys and sharing are kept.

    Args:
        cuda_graphs: after three normal calls of a kind, replays forward and backward as CUDA
            graphs, which spares the host nearly all its work.
        keep_classes: leaves every layer its class, for tools that go by it. Otherwise the layers of
            `torch.nn` become those of `torch_ext.nn`.
    """
    expect_model("accelerate", model)
    for name, flag in {"cuda_graphs": cuda_graphs, "keep_classes": keep_classes}.items():
        if type(flag) is not bool:
            raise TypeError(
                f"torch_ext.accelerate: expected {name} to be True or False, got {flag!r}"
            )
    modules = list(served(model))
    if not (modules or cuda_graphs):
        warnings.warn(
            f"torch_ext.accelerate found no layer to speed up in {type(model).__name__}. "
            "torch_ext.explain(model, *inputs) says why.",
            stacklevel=2,
        )
    for module in modules:
        if not keep_classes and type(module) in CONVERSIONS and _adapters.why_left(module) is None:
            _convert(module)
        elif not isinstance(module, Layer):
            _attach(module, keep_classes)
    if cuda_graphs:
        attach_replayers(model)
    return model


def expect_model(function: str, model: Model) -> Model:
    if not isinstance(model, Module):
        got = type(model).__name__
        raise TypeError(f"torch_ext.{function}: expected model to be a torch.nn.Module, got {got}")
    return model


def served(module: Module) -> Iterator[Module]:
    """The layers that get our kernels, and the blocks that hold any, children first."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    is_needed = isinstance(module, Layer) or _adapters.why_left(module) is None
    is_stock = type(module).__module__.startswith("torch.nn.")
    is_block = not is_stock and any(one.may_lie_within(module) for one in RECORDS.values())
    is_block = is_block or _mixers.is_mixer(module)
    for child in module.children():
        for found in served(child):
            is_block = True
            yield found
    has_forward = type(module).forward is not Module.forward
    if is_needed or (is_block and has_forward and _adapters.step_maker(type(module)) is None):
        yield module


def _convert(layer: Module) -> None:
    stock = type(layer)
    layer.__class__ = CONVERSIONS[stock]
    vars(layer).pop(_adapters.ATTACHMENT, None)
    # FX takes a layer as one node if this names torch.nn, and would otherwise freeze its mode.
    vars(layer).update(_is_converted=True, __module__=stock.__module__)


def _attach(module: Module, keep_classes: bool) -> None:
    if _adapters.ATTACHMENT not in vars(module) and can_attach(module):
        attach(module)
    if attachment_of(module) is None:
        return
    record = _adapters.record_for(type(module))
    is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    if not keep_classes and is_norm and record and len(record.children_after(module)) == 2:
        module.add_module("_fused", layers.NormActSurvivor().train(module.training))
