"""Handles, which name the stream that a graph runs on."""

import operator
from typing import Any

import torch

from torch_ext.graph._errors import expected


class Handle:
    """Made by `create_handle`. Until `set_stream`, graphs follow torch's current stream."""

    def __init__(self) -> None:
        self._stream: int | None = None
        self._is_destroyed = False


def create_handle() -> Handle:
    return Handle()


def destroy_handle(handle: Handle) -> None:
    checked(handle)._is_destroyed = True


def set_stream(handle: Handle, stream: Any) -> None:
    """`stream` is a raw CUDA stream, torch's or CuPy's; or None to follow torch's current one."""
    raw = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if raw is not None and not (hasattr(raw, "__index__") and operator.index(raw) >= 0):
        raise TypeError(expected("stream to be a CUDA stream or its address", repr(stream)))
    checked(handle)._stream = None if raw is None else operator.index(raw)


def get_stream(handle: Handle) -> int:
    """The raw stream that a graph would run on now."""
    if (stream := checked(handle)._stream) is not None:
        return stream
    return int(torch.cuda.current_stream().cuda_stream) if torch.cuda.is_available() else 0


def checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError(expected("a handle from create_handle()", type(handle).__name__))
    if handle._is_destroyed:
        raise RuntimeError(expected("a live handle", "one that was destroyed"))
    return handle


def other_stream(handle: Handle, device: torch.device) -> torch.cuda.Stream | None:
    """The handle's stream, unless torch is on it already."""
    raw = handle._stream
    if raw is None or device.type != "cuda":
        return None
    if raw == torch._C._cuda_getCurrentRawStream(device.index):
        return None
    return torch.cuda.ExternalStream(raw, device) if raw else torch.cuda.default_stream(device)
