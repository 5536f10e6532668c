"""Squeeze-excite, forward and backward."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext.functional import squeeze_excite

# Channels, the side of a map, and hidden units: from EfficientNet-B0, SE-ResNet-50 and RegNetY.
LAYERS = [(32, 112, 8), (144, 56, 6), (480, 14, 20), (1152, 7, 48), (512, 28, 32), (2048, 7, 128)]
LAYERS += [(336, 14, 84)]


def stock(x: Tensor, reduce: Tensor, shift: Tensor, expand: Tensor, bias: Tensor) -> Tensor:
    hidden = F.silu(F.conv2d(x.mean((2, 3), keepdim=True), reduce, shift))
    return x * F.conv2d(hidden, expand, bias).sigmoid()


def make_row(channels: int, side: int, hidden: int, layout: str, device: str) -> harness.Row:
    batch, dtype = (128, torch.bfloat16) if device == "cuda" else (8, torch.float32)
    shape = batch, channels, side, side

    def make_arguments() -> list[Tensor]:
        sizes = (hidden, channels, 1, 1), (hidden,), (channels, hidden, 1, 1), (channels,)
        parameters = (torch.randn(size, dtype=dtype, device=device) / 8 for size in sizes)
        image = harness.random_image(shape, dtype, layout, device)
        return [image, *(one.requires_grad_() for one in parameters)]

    return harness.Row(
        f"channels-{layout}",
        f"{harness.describe(shape, dtype, layout)} through {hidden}",
        make_arguments,
        lambda *arguments: squeeze_excite(*arguments, activation="silu"),
        stock,
        (3 + 5) * math.prod(shape) * dtype.itemsize,
    )


def rows(device: str) -> Iterator[harness.Row]:
    for layout in ("last", "first"):
        yield from (make_row(*layer, layout, device) for layer in LAYERS)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    harness.publish("squeeze_excite", arguments, rows(arguments.device))


if __name__ == "__main__":
    main()
