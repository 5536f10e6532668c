"""How the kernel ops lay out their results, mirrored for fake tensors, and how stock does."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

TO_ROWS, TO_IMAGE = (0, 2, 3, 1), (0, 3, 1, 2)


def as_rows(image: Tensor) -> Tensor:
    """(N, C, H, W) as (N, H, W, C)."""
    return image.permute(*TO_ROWS)


def as_image(rows: Tensor) -> Tensor:
    return rows.permute(*TO_IMAGE)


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


def is_only_last(image: Tensor) -> bool:
    """An image of one pixel or one channel is in both formats, and its result may be in either."""
    return image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous()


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


def is_usual(tensor: Tensor) -> bool:
    """Whether it is in one of the memory formats that PyTorch's own layers keep."""
    last = torch.channels_last_3d if tensor.dim() == 5 else torch.channels_last
    return tensor.is_contiguous(memory_format=last) or tensor.is_contiguous()


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, slowest first."""
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def pattern_of(tensor: Tensor) -> Hashable:
    """Its layout, whatever its sizes."""
    order, ones = order_of(tensor), tuple(size == 1 for size in tensor.shape)
    return order, ones, tensor.permute(order).is_contiguous(), tensor.dtype, tensor.device


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    dense = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor)
