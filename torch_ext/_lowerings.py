"""Tells Inductor beforehand to call our kernel ops as they are.

It would decide so itself. But on meeting a new op, torch 2.11 first prints all that the op's
arguments were computed from, which takes minutes deep in a network.
"""

import functools

import torch


@functools.cache
def declare() -> None:
    from torch._inductor import lowering
    from torch._library.utils import get_layout_constraint_tag

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("torch_ext::_") and "." not in name:
            op = getattr(torch.ops.torch_ext, name.partition("::")[2]).default
            tag = get_layout_constraint_tag(op, with_default=True)
            lowering.make_fallback(op, lowering.tag_to_layout_constraint(tag), warn=False)
