"""Ways to hold the same values in memory."""

import torch


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def inside(buffer, tensor):
    return buffer.copy_(tensor)


def poison(tensor, shape):
    return tensor.new_full(shape, torch.nan)


def sliced(tensor):
    """Every second element of every axis."""
    buffer = poison(tensor, [2 * size for size in tensor.shape])
    return inside(buffer[(slice(None, None, 2),) * tensor.dim()], tensor)


def misaligned(tensor):
    return inside(poison(tensor, [tensor.numel() + 1])[1:].view(tensor.shape), tensor)


def misaligned_channels_last(tensor):
    return misaligned(tensor.movedim(1, -1)).movedim(-1, 1) if tensor.dim() > 2 else tensor


def channel_slice(tensor, arrange=torch.Tensor.contiguous):
    """As `chunk` leaves it."""
    if tensor.dim() < 2:
        return tensor
    buffer = arrange(poison(tensor, [tensor.size(0), tensor.size(1) + 5, *tensor.shape[2:]]))
    return inside(buffer[:, 2:-3], tensor)


def cropped(tensor):
    """Channels-last, with gaps after each row and each pixel."""
    buffer = channels_last(poison(tensor, [size + 8 for size in tensor.shape]))
    return inside(buffer[tuple(slice(size) for size in tensor.shape)], tensor)


def reversed_axes(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


DENSE = {"contiguous": torch.Tensor.contiguous, "channels_last": channels_last}
LAYOUTS = {
    **DENSE,
    "sliced": sliced,
    "misaligned": misaligned,
    "misaligned_channels_last": misaligned_channels_last,
    "channel_slice": channel_slice,
    "channel_slice_last": lambda tensor: channel_slice(tensor, channels_last),
    "cropped": cropped,
    "reversed_axes": reversed_axes,
}
