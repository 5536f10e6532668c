"""Depthwise convolution and average pooling of volumes, forward and backward."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext import functional

Triple = tuple[int, int, int]


class Layer(NamedTuple):
    shape: tuple[int, ...]
    kernel: Triple | None  # or it pools globally
    stride: Triple = 1, 1, 1
    dtype: torch.dtype = torch.bfloat16


VIDEO, SCAN, ODD = (32, 56, 16, 56, 56), (2, 32, 128, 128, 128), (4, 54, 13, 45, 45)
TWOS, THREES, FIVES = (2, 2, 2), (3, 3, 3), (5, 5, 5)
CONVOLUTIONS = {
    "3x3x3": [Layer(VIDEO, THREES), Layer(SCAN, THREES)],
    "5x5x5": [Layer((2, 64, 64, 64, 64), FIVES)],
    "strided": [
        Layer(VIDEO, THREES, (1, 2, 2)),
        Layer(SCAN, THREES, TWOS),
        Layer(SCAN, FIVES, TWOS),
    ],
    "neighbours": [
        Layer(ODD, THREES, dtype=torch.float16),
        Layer((32, 432, 16, 7, 7), THREES),
        Layer((2, 128, 32, 32, 32), THREES, dtype=torch.float32),
        Layer(VIDEO, (1, 3, 3)),
        Layer((32, 24, 16, 56, 56), (5, 1, 1)),
        Layer((2, 48, 32, 32, 32), (7, 7, 7)),
    ],
}
POOLS = {
    "pooling": [Layer(SCAN, TWOS, TWOS), Layer(VIDEO, THREES, TWOS), Layer(VIDEO, None)],
    "pooling's neighbours": [Layer(VIDEO, THREES), Layer(ODD, TWOS, TWOS), Layer(ODD, FIVES, TWOS)],
}


def make_row(group: str, layer: Layer, layout: str, device: str) -> harness.Row:
    shape, kernel, stride, dtype = layer
    if device == "cpu":
        volume = math.prod(shape[1:])
        batch, depth = max(2**22 // volume, 1), min(shape[2], shape[2] * 2**22 // volume)
        shape, dtype = (batch, shape[1], depth, *shape[3:]), torch.float32
    window = stride, tuple((size - 1) // 2 for size in kernel or ())
    ours: harness.Operator
    if group in POOLS:
        name, given = ("avg_pool3d", (kernel, *window)) if kernel else ("adaptive_avg_pool3d", (1,))

        def pool(module: Any, x: Tensor) -> Any:
            return getattr(module, name)(x, *given)

        ours, stock, parameters = (
            functools.partial(pool, functional),
            functools.partial(pool, F),
            [],
        )
    else:
        ours = functools.partial(functional.depthwise_conv3d, stride=stride, padding=window[1])
        stock = functools.partial(F.conv3d, stride=stride, padding=window[1], groups=shape[1])
        parameters = [(shape[1], 1, *(kernel or ())), shape[1:2]]

    def make_arguments() -> list[Tensor]:
        others = (torch.randn(one, dtype=dtype, device=device) for one in parameters)
        image = harness.random_image(shape, dtype, layout, device)
        return [image, *(one.requires_grad_() for one in others)]

    outputs = stock(*(torch.empty(one, device="meta") for one in (shape, *parameters))).numel()
    sizes = "k{} s{}".format(*("x".join(map(str, one)) for one in (kernel or (), stride)))
    return harness.Row(
        group,
        f"{harness.describe(shape, dtype, layout)} {sizes if kernel else 'to 1'}",
        make_arguments,
        ours,
        stock,
        ((3 if parameters else 2) * math.prod(shape) + 2 * outputs) * dtype.itemsize,
        compiles="neighbours" not in group,
    )


def rows(device: str) -> Iterator[harness.Row]:
    for group, layers in (CONVOLUTIONS | POOLS).items():
        for layer in layers:
            yield from (make_row(group, layer, layout, device) for layout in ("last", "first"))


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    harness.publish("volumes", arguments, rows(arguments.device))


if __name__ == "__main__":
    main()
