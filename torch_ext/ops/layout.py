"""How the kernel ops lay out their results, mirrored for fake tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """The rule of Argument::is_channels_last in csrc/common/tensor.cpp."""
    if tensor.dim() < 3 or tensor.size(1) <= 1 or tensor.numel() == 0:
        return False
    for d in reversed(range(2, tensor.dim())):
        if tensor.size(d) > 1:
            return bool(0 < tensor.stride(1) < tensor.stride(d))
    return False


def empty_in_format_of(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    order = list(range(len(sizes)))
    if is_channels_last(tensor):
        order.append(order.pop(1))
    return torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device)


def empty_with_strides_of(tensor: Tensor) -> Tensor:
    """The rule of Argument::allocate_like: dense strides are kept, and others become contiguous."""
    result = torch.empty_like(tensor)
    return result if result.stride() == tensor.stride() else tensor.new_empty(tensor.shape)
