"""Records the calls of our ops that some code makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """`calls` holds each op with its arguments, by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_ext":
            self.calls.append((op, named(op, args, kwargs or {})))
        return op(*args, **kwargs or {})


def named(op, args, kwargs):
    return dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs


def forward_and_backward(case, device, dtype, layout):
    output = case.ours(**case.arguments(device, dtype, layout), **case.keywords())
    output.backward(torch.ones_like(output))
