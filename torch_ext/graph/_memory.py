"""Where a plan's tensors lie, and the way from a raw address to a tensor that an op can take."""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _library, dtypes
from torch_ext.graph._tensor import tensor

_MAP_NORESERVE = 0x4000  # the mmap module has it from Python 3.13 on


@dataclass(eq=False)
class Memory:
    """The caller's buffer for `port`, or the graph's own `held`, or else part of the workspace."""

    size: int  # bytes
    on_host: bool = False  # in a graph that runs on a GPU
    port: tensor | None = None
    held: Tensor | None = None
    offset: int = 0

    @property
    def is_temporary(self) -> bool:
        return self.port is None and self.held is None


class View(NamedTuple):
    memory: Memory
    dtype: torch.dtype
    dim: tuple[int, ...]
    stride: tuple[int, ...]
    start: int = 0  # elements

    def reshaped(self, dim: Sequence[int]) -> "View":
        """Of a view that is dense in the new dimensions' order."""
        return self._replace(dim=tuple(dim), stride=dtypes._dense_strides(dim, range(len(dim))))

    def of(self, data: Tensor) -> Tensor:
        """This view of the memory's bytes."""
        elements = data.view(self.dtype)
        return elements.as_strided(self.dim, self.stride, elements.storage_offset() + self.start)


def span_bytes(dim: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    last = sum((size - 1) * step for size, step in zip(dim, stride, strict=True))
    return 0 if 0 in dim else (last + 1) * dtype.itemsize


def views_in(arguments: Any) -> Iterator[View]:
    if isinstance(arguments, View):
        yield arguments
    elif isinstance(arguments, list):
        for argument in arguments:
            yield from views_in(argument)


def with_tensors(arguments: Any, tensor_of: Callable[[View], Tensor]) -> Any:
    if isinstance(arguments, list):
        return [with_tensors(argument, tensor_of) for argument in arguments]
    return tensor_of(arguments) if isinstance(arguments, View) else arguments


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """Borrows memory. Nothing is allocated, and nothing keeps the memory alive."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def whereabouts(address: int) -> str:
    """Which device can reach an address, as text."""
    if 0 < address < 2**63:
        if _is_readable(address):
            # Managed memory is readable on the host too, but belongs to its GPU.
            index = _library.gpu_holding(address) if torch.cuda.is_initialized() else None
            return "cpu" if index is None else f"cuda:{index}"
        if (index := _library.gpu_holding(address)) is not None:
            return f"cuda:{index}"
    return "no device"


def _is_readable(address: int) -> bool:
    """The system refuses to write to a pipe from a bad address, where reading it would crash."""
    ends = os.pipe()
    try:
        return os.write(ends[1], (ctypes.c_char * 1).from_address(address)) == 1
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)


def stand_in(memory: Memory) -> Tensor:
    """Zeros to plan with. They are never written, so they take only address space."""
    mapping = mmap.mmap(-1, memory.size + 1, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8)[: memory.size]
