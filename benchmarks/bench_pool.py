"""Average pooling, forward and backward."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import harness, report
from torch_ext import functional, nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Shape, dtype, layout, and the kernel, stride and padding or else an adaptive output size.
Layer = tuple[tuple[int, ...], torch.dtype, str, tuple[int, ...] | int]

LAYERS: dict[str, list[Layer]] = {
    "windows": [
        ((64, 512, 4096), BF16, "first", (2, 2, 0)),
        ((64, 512, 4096), BF16, "first", (3, 1, 1)),
        ((32, 862, 744), FP32, "first", (25, 1, 0)),
        ((32, 64, 16000), FP32, "first", (160, 80, 0)),
        ((256, 128, 56, 56), BF16, "last", (2, 2, 0)),
        ((128, 64, 56, 56), BF16, "first", (3, 1, 1)),
    ],
    "global": [
        (shape, BF16, layout, 1)
        for shape in [(256, 1280, 7, 7), (256, 96, 56, 56)]
        for layout in ("last", "first")
    ],
    "wide": [
        ((32, 64, 16000), FP32, layout, (kernel, 1, 0))
        for layout in ("first", "last")
        for kernel in (25, 160, 1000)
    ],
    "off the grid": [
        ((64, 256, 4001), BF16, "first", (4, 2, 2)),
        ((64, 512, 1001), BF16, "first", (3, 1, 1)),
        ((128, 288, 35, 35), BF16, "first", (3, 1, 1)),
        ((256, 256, 28, 28), FP16, "first", (2, 2, 0)),
        ((64, 96, 75, 75), BF16, "first", (3, 2, 1)),
    ],
    "wide, 16 bits": [
        ((48, 400, 1500), BF16, "first", (51, 1, 25)),
        ((96, 321, 744), FP16, "first", (25, 1, 0)),
        ((32, 128, 6001), BF16, "first", (100, 1, 0)),
    ],
    "neighbours": [
        ((32, 862, 744), FP32, "last", (25, 1, 0)),
        ((128, 288, 35, 35), BF16, "last", (3, 1, 1)),
        ((256, 58, 56, 56), BF16, "last", (3, 2, 1)),
        ((16, 16, 352, 352), FP32, "first", (31, 1, 15)),
        ((8, 2048, 60, 60), BF16, "last", 6),
        ((2, 32, 512, 512), FP16, "first", 1),
    ],
}


def make_row(group: str, layer: Layer, device: str) -> harness.Row:
    shape, dtype, layout, window = layer
    if device == "cpu":
        shape = (min(shape[0], 16, max(8_000_000 // math.prod(shape[1:]), 1)), *shape[1:])
    adapts = isinstance(window, int)
    name = "adaptive_" * adapts + f"avg_pool{len(shape) - 2}d"
    arguments: Any = (window,) if adapts else window

    def call(module: Any, x: torch.Tensor) -> Any:
        return getattr(module, name)(x, *arguments)

    outputs = call(F, torch.empty(shape, device="meta")).numel()
    return harness.Row(
        group,
        harness.describe(shape, dtype, layout)
        + (f" to {window}" if adapts else " k{} s{} p{}".format(*arguments)),
        lambda: [harness.random_image(shape, dtype, layout, device)],
        functools.partial(call, functional),
        functools.partial(call, F),
        2 * (math.prod(shape) + outputs) * dtype.itemsize,
        compiles=group in ("windows", "global"),
    )


def rows(device: str) -> Iterator[harness.Row]:
    for group, layers in LAYERS.items():
        if device == "cuda":
            yield from (make_row(group, layer, device) for layer in layers)
        elif "wide" not in group:  # which takes stock minutes
            for dtype in (FP32,) if group in ("neighbours", "off the grid") else (FP32, BF16):
                yield from (make_row(group, (s, dtype, *rest), device) for s, _, *rest in layers)  # type: ignore[arg-type]


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    records = harness.measure(rows(arguments.device), arguments)
    both = [r | {"group": "windows and global"} for r in records if r["group"] in [*LAYERS][:2]]
    x = harness.random_image((2, 32, 8, 8), FP32, "last", arguments.device)
    host = harness.measure_host("2x2", nn.AvgPool2d(2), torch.nn.AvgPool2d(2), x)
    tables = {
        "Geometric means": report.geometric_means(both + records, "group"),
        "Forward + backward, microseconds": records,
        "Host time, microseconds": host,
    }
    report.publish("pool", arguments, tables)


if __name__ == "__main__":
    main()
