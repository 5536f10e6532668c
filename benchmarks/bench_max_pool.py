"""Max pooling, forward and backward."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks import harness, report
from torch_ext.functional import max_pool2d

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Shape, dtype, and the kernel, stride and padding.
Layer = tuple[tuple[int, ...], torch.dtype, tuple[int, int, int]]

LAYERS: dict[str, list[Layer]] = {
    "stems": [((256, 64, 112, 112), BF16, window) for window in [(3, 2, 1), (2, 2, 0)]],
    "neighbours": [
        ((64, 64, 147, 147), FP32, (3, 2, 0)),
        ((128, 256, 28, 28), FP16, (3, 1, 1)),
        ((64, 512, 20, 20), FP16, (5, 1, 2)),
        ((64, 512, 20, 20), FP16, (9, 1, 4)),
    ],
}


def make_row(group: str, layer: Layer, layout: str, device: str) -> harness.Row:
    shape, dtype, window = layer
    if device == "cpu":
        shape, dtype = (8, *shape[1:]), FP32
    outputs = F.max_pool2d(torch.empty(shape, device="meta"), *window).numel()
    return harness.Row(
        f"{group}, channels-{layout}",
        harness.describe(shape, dtype, layout) + " k{} s{} p{}".format(*window),
        lambda: [harness.random_image(shape, dtype, layout, device)],
        lambda x: max_pool2d(x, *window),
        lambda x: F.max_pool2d(x, *window),
        2 * (math.prod(shape) + outputs) * dtype.itemsize,
        compiles=group == "stems",
    )


def rows(device: str) -> Iterator[harness.Row]:
    for group, layers in LAYERS.items():
        for layout in ("last", "first"):
            yield from (make_row(group, layer, layout, device) for layer in layers)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    harness.publish("max_pool", arguments, rows(arguments.device))


if __name__ == "__main__":
    main()
