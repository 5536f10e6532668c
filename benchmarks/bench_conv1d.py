"""Depthwise convolution of sequences, forward and backward."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext.functional import depthwise_conv1d

# Shape, taps, dilation, padding, activation.
Layer = tuple[tuple[int, int, int], int, int, int | str, str | None]

LAYERS: dict[str, list[Layer]] = {
    "short": [((8, 4096, 2048), 4, 1, "causal", None), ((1, 12288, 16384), 4, 1, "causal", None)],
    "long": [((64, 512, 1000), 31, 1, 15, None)],  # Conformer
    "over 32 taps": [  # QuartzNet
        ((32, 256, 801), 33, 1, 16, None),
        ((32, 512, 801), 75, 1, 37, None),
        ((32, 512, 801), 87, 2, 86, None),
    ],
    "neighbours": [
        ((8, 4096, 2048), 4, 1, 3, "silu"),  # Mamba, as transformers pads it
        ((8, 512, 4000), 3, 32, 32, None),  # Conv-TasNet
        ((256, 256, 100), 15, 1, 7, None),
        ((128, 512, 75), 31, 1, 15, None),
        ((16, 256, 3001), 5, 4, "causal", None),
    ],
}


def make_row(group: str, layer: Layer, layout: str, device: str) -> harness.Row:
    (batch, channels, length), k, dilation, padding, activation = layer
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if device == "cpu":
        channels = min(channels, 8_000_000 // length // 32 * 32)
        batch = min(batch, 16, 8_000_000 // (channels * length))
    shape = (batch, channels, length)

    def make_arguments() -> list[Tensor]:
        weight, bias = (
            torch.randn(s, dtype=dtype, device=device) for s in [(channels, 1, k), (channels,)]
        )
        x = harness.random_image(shape, dtype, layout, device)
        return [x, (weight / k**0.5).requires_grad_(), bias.requires_grad_()]

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return depthwise_conv1d(x, weight, bias, 1, padding, dilation, activation=activation)

    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if padding == "causal":
            return F.conv1d(x, weight, bias, 1, (k - 1) * dilation, dilation, channels)[
                ..., :length
            ]
        y = F.conv1d(x, weight, bias, 1, padding, dilation, channels)
        return getattr(F, activation)(y) if activation else y

    name = (
        f"{harness.describe(shape, dtype, layout)} k{k} d{dilation} p={padding} {activation or ''}"
    )
    floor_bytes = 5 * math.prod(shape) * dtype.itemsize
    return harness.Row(
        f"{group}, channels-{layout}", name.strip(), make_arguments, ours, stock, floor_bytes
    )


def rows(device: str) -> Iterator[harness.Row]:
    for layout in ("first", "last"):
        for group, layers in LAYERS.items():
            yield from (make_row(group, layer, layout, device) for layer in layers)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    records = harness.measure(rows(arguments.device), arguments)
    tables = {
        "Geometric means": report.geometric_means(records, "group"),
        "Forward + backward, microseconds": records,
    }
    report.publish("conv1d", arguments, tables)


if __name__ == "__main__":
    main()
