"""Says what `accelerate` makes of each layer."""

import collections
import contextlib
import inspect
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ext import nn
from torch_ext._ops import avg_pool as pool
from torch_ext._ops import batch_norm
from torch_ext._ops.activation import ACTIVATIONS
from torch_ext.fusion import _program as program
from torch_ext.fusion import layers
from torch_ext.fusion._accelerate import convert, expect_model, why_left
from torch_ext.fusion._revert import revert_layer

_OURS = layers.FusingNormAct, *(getattr(nn, name) for name in nn.__all__)


def explain(model: Module, *inputs: Any, **keywords: Any) -> None:
    """Prints each layer: what it becomes and which kernel runs it, or why it is left.

    The model, accelerated or not, is called once on the inputs, and is then as it was before.
    """
    converted: list[Module] = []
    try:
        convert(expect_model("explain", model), converted)
        with _undone(model), _Recorder(model) as recorder:
            model(*inputs, **keywords)
        absorbed = set(_absorbed(model))
        rows = [
            (
                name or "(model)",
                type(layer).__name__,
                _verdict(layer, recorder.notes[layer], absorbed),
            )
            for name, layer in _layers(model)
        ]
    finally:
        for module in converted:
            revert_layer(module)
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    for name, kind, verdict in rows:
        print(f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {verdict}")


def _layers(module: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    if isinstance(module, _OURS) or not module._modules or module._parameters:
        yield name, module
    if not isinstance(module, (*_OURS, torch.nn.modules.conv._ConvNd)):
        for own, child in module.named_children():
            yield from _layers(child, f"{name}.{own}".lstrip("."))


def _verdict(layer: Module, notes: dict[str, None], absorbed: set[Module]) -> str:
    hooked = "" if layers.can_skip(layer) else "; a hook keeps it from being fused"
    if isinstance(layer, _OURS):
        return ("; ".join(notes) or "ours, but no kernel of ours ran") + hooked
    if type(layer) is torch.nn.Identity:
        return "does nothing"
    if layer in absorbed:
        return "fused into the norm before it"
    if type(layer) in layers.ACTIVATIONS:
        return "left: " + (hooked[2:] or "it is not the only reader of a norm's result")
    return f"left: {why_left(layer)}"


def _absorbed(model: Module) -> Iterator[Module]:
    for module in model.modules():
        if isinstance(module, layers.FusingGate):
            yield module.get_submodule("nonlinearity")
        if module in program.ABSORBED:
            yield module


@contextlib.contextmanager
def _undone(model: Module) -> Iterator[None]:
    """Puts the running statistics and the random state back."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    gpus = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def _running_layer() -> object:
    """The innermost of ours on the call stack. A pool has no tensor to be known by."""
    owners = (entry.frame.f_locals.get("self") for entry in inspect.stack(0))
    return next((owner for owner in owners if isinstance(owner, _OURS)), None)


class _Recorder(TorchDispatchMode):
    """Notes each kernel op under the layers whose tensors it takes. A hook would stop fusion."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.notes: dict[Any, dict[str, None]] = collections.defaultdict(dict)
        ours = [layer for layer in model.modules() if isinstance(layer, _OURS)]
        self._owners = {
            tensor.data_ptr(): layer
            for layer in ours
            for tensor in (*layer.parameters(), *layer.buffers())
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "torch_ext":
            names = (argument.name for argument in op._schema.arguments)
            self._note(op._schema.name.partition("::_")[2], dict(zip(names, args, strict=False)))
        return result

    def _note(self, op: str, given: dict[str, Any]) -> None:
        def note(text: str, *names: str) -> None:
            tensors = (given[name] for name in names if isinstance(given.get(name), Tensor))
            for tensor in tensors:
                self.notes[self._owners.get(tensor.data_ptr())][text] = None

        def with_activation(name: str = "activation") -> str:
            return f", with {ACTIVATIONS[given[name]]}" if given.get(name) else ""

        if op == "pool":
            self.notes[_running_layer()][
                f"kernel {pool.plan(*list(given.values())[:4])['kernel']}"
            ] = None
        elif op == "glu":
            note("kernel of the gated convolution", "weight")
        elif op.startswith("batch_norm") and "weight" in given:
            text = f"kernel {batch_norm.plan(given['input'])['kernel']}"
            text += ", for the statistics" * (op == "batch_norm_measure")
            text += ", with a residual" * (given.get("residual") is not None) + with_activation()
            text += ", statistics given" * (given.get("moments") is not None)
            note(text, "weight", "running_mean")
        elif op.startswith("depthwise"):
            arguments: Any = given["input"], given["weight"], given["window"], False, []
            kernel = json.loads(torch.ops.torch_ext._depthwise_plan(*arguments))["kernel"]
            own = "" if "normed" in op else with_activation()
            note(
                f"kernel {kernel}{own}" + ", sums its output" * given.get("measures", False),
                "weight",
            )
            note(f"applied by the next convolution{with_activation()}", "norm_weight", "mean")
            text = f"folded into the convolution before it{with_activation('next_activation')}"
            note(text, "next_mean")
