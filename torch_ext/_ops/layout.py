"""How the kernel ops lay out their results, mirrored for fake tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """The rule of Argument::is_channels_last in csrc/common/host/tensor.cpp."""
    sizes = tensor.shape
    if len(sizes) < 3 or sizes[1] <= 1 or 0 in sizes:
        return False
    for d in range(len(sizes) - 1, 1, -1):
        if sizes[d] > 1:
            strides = tensor.stride()
            return bool(0 < strides[1] < strides[d])
    return False


def empty_in_format(like: Tensor, sizes: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(sizes)
    order = [0, *range(2, len(sizes)), 1]
    return torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device)


def empty_in_format_of(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    return empty_in_format(tensor, sizes, is_channels_last(tensor))


def empty_with_strides_of(tensor: Tensor) -> Tensor:
    """The rule of Argument::allocate_like: dense strides are kept, and others become contiguous."""
    result = torch.empty_like(tensor)
    return result if result.stride() == tensor.stride() else tensor.new_empty(tensor.shape)
