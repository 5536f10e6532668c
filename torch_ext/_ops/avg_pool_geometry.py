"""Checks a pooling's sizes, and works out its windows and the shape of its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._ops.arguments import Size, axes_of, integers

# Each axis's kernel, then each stride, then each padding; whether padding counts; and the divisor
# or 0. A kernel of 0 adapts to the sizes.
Window = tuple[int, ...]


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    window: Window
    is_batched: bool


def read_window(
    op: str, axes: int, kernel: Size, stride: Size | None = None, padding: Size = 0
) -> tuple[Window, ...]:
    kernel = integers(op, "kernel_size", kernel, axes)
    is_missing = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    stride = kernel if is_missing else integers(op, "stride", stride, axes)
    return kernel, stride, integers(op, "padding", padding, axes)


def geometry(op: str, shape: Sequence[int], *arguments: Any) -> Geometry:
    """`arguments` are those of the op after its input."""
    axes = axes_of(op)
    if len(shape) - axes not in (1, 2) or not all(0 < size < 2**30 for size in shape[-axes:]):
        names = ("L", "H, W", "D, H, W")[axes - 1]
        expected = (
            f"input of shape [N, C, {names}] or [C, {names}], with {names} from 1 to 2^30 - 1"
        )
        raise _error(op, expected, list(shape))
    work_out: Any = _adaptive if op.startswith("adaptive") else _fixed
    sizes, window = work_out(op, shape[-axes:], *arguments)
    return Geometry((*shape[:-axes], *sizes), window, len(shape) - axes == 2)


def stock_arguments(window: Window, shape: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    """The same call for stock PyTorch, which takes no stride of 0."""
    axes = len(window) // 3
    if window[0] == 0:
        return [shape[-axes:]]
    return [window[:axes], window[axes : 2 * axes], *arguments[2:]]


def _error(op: str, expected: str, got: Any) -> RuntimeError:
    return RuntimeError(f"torch_ext.{op}: expected {expected}, got {got}")


def _adaptive(op: str, inputs: Sequence[int], output_size: Size) -> tuple[Sequence[int], Window]:
    sizes = integers(op, "output_size", output_size, len(inputs))
    if not all(0 <= size < 2**30 for size in sizes):
        raise _error(op, "output_size from 0 to 2^30 - 1", list(sizes))
    return sizes, (0,) * (3 * len(inputs) + 2)


def _fixed(
    op: str,
    inputs: Sequence[int],
    kernel_size: Size,
    stride: Size = (),
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Sequence[int], Window]:
    kernels, strides, pads = read_window(op, len(inputs), kernel_size, stride, padding)
    strides = tuple(step or kernel for step, kernel in zip(strides, kernels, strict=True))
    if divisor_override == 0:
        raise _error(op, "divisor_override other than zero", divisor_override)
    sizes: list[Any] = []
    for size, kernel, step, pad in zip(inputs, kernels, strides, pads, strict=True):
        if kernel <= 0:
            raise _error(op, "a positive kernel_size", list(kernels))
        if step < 0:
            raise _error(op, "a positive stride, or 0 for the kernel size", list(strides))
        if not 0 <= pad <= kernel // 2:
            raise _error(op, f"padding from 0 to half of kernel_size {list(kernels)}", list(pads))
        spare = size + 2 * pad - kernel + (step - 1 if ceil_mode else 0)
        if spare < 0:
            padded = [size + 2 * pad for size, pad in zip(inputs, pads, strict=True)]
            raise _error(op, f"a kernel_size that fits the padded input, {padded}", list(kernels))
        # Rounding up may not add a window that starts after the input.
        sizes.append((torch.sym_min(spare, size + pad - 1) if ceil_mode else spare) // step + 1)
    return sizes, (*kernels, *strides, *pads, int(count_include_pad), divisor_override or 0)
