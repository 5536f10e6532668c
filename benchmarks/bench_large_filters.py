"""Large, long and dilated depthwise filters, forward and backward."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext._ops.depthwise import plan
from torch_ext.functional import depthwise_conv2d

Layer = tuple[tuple[int, int, int, int], tuple[int, int], int]  # input shape, filter, dilation

LARGE: list[Layer] = [
    ((128, 320, 14, 14), (13, 13), 1),  # UniRepLKNet
    ((64, 128, 56, 56), (31, 31), 1),  # RepLKNet
    ((64, 512, 14, 14), (27, 27), 1),
]
OTHERS: dict[str, list[Layer]] = {
    "strips": [
        ((128, 48, 28, 28), (1, 11), 1),  # InceptionNeXt
        ((16, 64, 128, 128), (21, 1), 1),  # SegNeXt
        ((32, 124, 56, 56), (51, 5), 1),  # SLaK
    ],
    "dilated": [
        ((16, 1024, 33, 33), (3, 3), 6),  # DeepLabV3+
        ((64, 160, 28, 28), (5, 5), 2),
        ((64, 64, 56, 56), (7, 7), 3),  # VAN
    ],
    "wide maps": [((2, 128, 128, 256), (9, 9), 1), ((2, 128, 128, 256), (31, 31), 1)],
}


def make_row(group: str, layer: Layer, dtype: torch.dtype, layout: str, device: str) -> harness.Row:
    (batch, channels, *size), k, dilation = layer
    if device == "cpu":
        planes = 500_000_000 // math.prod([*size, *k])
        batch, channels = max(min(batch, 16, planes // channels), 1), min(channels, planes // 8 * 8)
    shape = (batch, channels, *size)
    padding = (dilation * (k[0] // 2), dilation * (k[1] // 2))

    def make_arguments() -> list[Tensor]:
        weight = torch.randn(channels, 1, *k, dtype=dtype, device=device) / math.prod(k) ** 0.5
        return [harness.random_image(shape, dtype, layout, device), weight.requires_grad_()]

    return harness.Row(
        group,
        f"{harness.describe(shape, dtype, layout)} k{k[0]}x{k[1]} d{dilation}",
        make_arguments,
        lambda x, weight: depthwise_conv2d(x, weight, None, 1, padding, dilation),
        lambda x, weight: F.conv2d(x, weight, None, 1, padding, dilation, channels),
        5 * math.prod(shape) * dtype.itemsize,
        lambda x, weight: {"kernel": plan(x, weight, 1, padding, dilation)["kernel"]},
        compiles=False,
        rotates=device == "cuda",  # a CPU is bound by arithmetic here, and stock takes seconds
    )


def rows(device: str) -> Iterator[harness.Row]:
    groups = [("large, fp32", LARGE, torch.float32)]
    if device == "cuda":
        groups.insert(0, ("large, bf16", LARGE, torch.bfloat16))
    for name, layers in OTHERS.items():
        groups.append((name, layers, torch.bfloat16 if device == "cuda" else torch.float32))
    for group, layers, dtype in groups:
        for layer in layers:
            yield from (
                make_row(group, layer, dtype, layout, device) for layout in ("last", "first")
            )


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    records = harness.measure(rows(arguments.device), arguments)
    fastest: dict[str, float] = {}
    layers = [record["row"].replace("-first", "-last") for record in records]
    for layer, record in zip(layers, records, strict=True):
        fastest[layer] = min(fastest.get(layer, math.inf), record["eager"])
    for layer, record in zip(layers, records, strict=True):
        record["vs eager's faster layout"] = fastest[layer] / record["ours"]
    tables = {
        "Geometric means": report.geometric_means(records, "group"),
        "Forward + backward, microseconds": records,
    }
    report.publish("large_filters", arguments, tables)


if __name__ == "__main__":
    main()
