"""Depthwise convolution, forward and backward, against cuDNN and PyTorch's own kernels."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext._ops.depthwise import plan
from torch_ext.functional import depthwise_conv2d
from torch_ext.nn import DepthwiseConv2d

Layer = tuple[tuple[int, int, int, int], int, int]  # input shape, filter size, stride

MODEL_LAYERS: list[Layer] = [
    ((256, 96, 112, 112), 3, 2),  # MobileNetV2
    ((256, 144, 56, 56), 3, 1),
    ((256, 384, 14, 14), 3, 1),
    ((256, 960, 7, 7), 3, 1),
    ((2, 11200, 32, 32), 3, 1),  # SANA 1.6B
    ((2, 11200, 128, 128), 3, 1),
    ((256, 144, 56, 56), 5, 2),  # EfficientNet-B0
    ((256, 240, 28, 28), 5, 1),
    ((256, 672, 14, 14), 5, 1),
    ((128, 96, 56, 56), 7, 1),  # ConvNeXt-T
    ((128, 384, 14, 14), 7, 1),
    ((128, 768, 7, 7), 7, 1),
]
IN_OTHER_DTYPES = [MODEL_LAYERS[i] for i in (0, 1, 3, 7, 9, 11)]
NEIGHBOURS: list[Layer] = [
    ((256, 58, 28, 28), 3, 1),  # ShuffleNetV2
    ((256, 116, 28, 28), 3, 2),
    ((32, 192, 75, 75), 3, 1),
    ((37, 288, 19, 19), 5, 1),
    ((8, 128, 96, 160), 7, 1),
    ((64, 128, 56, 56), 7, 2),
    ((1, 384, 14, 14), 7, 1),
]
ODD_CHANNELS: list[Layer] = [
    ((64, 57, 28, 28), 3, 1),
    ((128, 135, 42, 42), 5, 1),
    ((128, 27, 56, 56), 3, 2),
]
UNTUNED: list[Layer] = [((64, 128, 28, 28), 4, 1), ((64, 128, 28, 28), 9, 2)]
WIDE_STRIDES: list[Layer] = [
    ((64, 96, 56, 56), 7, 4),
    ((64, 128, 57, 57), 3, 3),
    ((32, 64, 56, 56), 9, 8),
]
MULTIPLIED: list[Layer] = [
    ((64, 64, 56, 56), 3, 1),
    ((64, 96, 56, 56), 7, 2),
    ((128, 128, 14, 14), 3, 2),
]


def is_main(group: str) -> bool:
    """The groups named for a filter size, which the headline figures are means of."""
    return group[0].isdigit()


def make_row(group: str, layer: Layer, dtype: torch.dtype, layout: str, device: str) -> harness.Row:
    (batch, channels, *size), k, stride = layer
    if device == "cpu":
        batch = min(batch, 16, max(1, 20_000_000 // (channels * math.prod(size))))
        channels = min(channels, 20_000_000 // math.prod(size) // 32 * 32)
    shape = (batch, channels, *size)
    filters = channels * (2 if "multiplier" in group else 1)
    outputs = batch * filters * math.prod((s + k // 2 * 2 - k) // stride + 1 for s in size)

    def make_arguments() -> list[Tensor]:
        weight = torch.randn(filters, 1, k, k, dtype=dtype, device=device) / k
        return [harness.random_image(shape, dtype, layout, device), weight.requires_grad_()]

    def details(x: Tensor, weight: Tensor) -> report.Record:
        chosen = plan(x, weight, stride, k // 2, backward=True)
        return {"kernel": chosen["kernel"], "workspace MB": chosen["workspace_bytes"] / 1e6}

    return harness.Row(
        f"{group}, channels-{layout}",
        f"{harness.describe(shape, dtype, layout)} k{k} s{stride}",
        make_arguments,
        lambda x, weight: depthwise_conv2d(x, weight, None, stride, k // 2),
        lambda x, weight: F.conv2d(x, weight, None, stride, k // 2, 1, channels),
        (3 * math.prod(shape) + 2 * outputs) * dtype.itemsize,
        details,
        compiles=is_main(group),
    )


def rows(device: str) -> Iterator[harness.Row]:
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    if device == "cuda":
        groups = [(f"{layer[1]}x{layer[1]}", [layer], bf16) for layer in MODEL_LAYERS]
        groups += [("fp16", IN_OTHER_DTYPES, fp16), ("fp32", IN_OTHER_DTYPES, fp32)]
        groups += [("neighbours", NEIGHBOURS, bf16), ("untuned", UNTUNED, bf16)]
        groups += [
            ("odd channels", ODD_CHANNELS, bf16),
            ("strides of 3 or more", WIDE_STRIDES, bf16),
        ]
        groups += [("a multiplier of 2", MULTIPLIED, bf16)]
    else:
        groups = [("fp32", MODEL_LAYERS, fp32), ("bf16", IN_OTHER_DTYPES, bf16)]
    for layout in ("last", "first"):
        for group, layers, dtype in groups:
            yield from (make_row(group, layer, dtype, layout, device) for layer in layers)


def host_records(device: str) -> Iterator[report.Record]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    ours = DepthwiseConv2d(32, 3, padding=1).to(device, dtype)
    stock = torch.nn.Conv2d(32, 32, 3, padding=1, groups=32).to(device, dtype)
    for layout in ("last", "first"):
        x = harness.random_image((2, 32, 8, 8), dtype, layout, device)
        yield from harness.measure_host(harness.describe(x.shape, dtype, layout), ours, stock, x)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    records = harness.measure(rows(arguments.device), arguments)
    if arguments.device == "cuda":
        main_rows = [r for r in records if is_main(r["group"])]
        overall = [r | {"group": "3x3 to 7x7," + r["group"].split(",")[1]} for r in main_rows]
    else:
        overall = [r | {"group": r["group"].split(",")[0] + ", both layouts"} for r in records]
    tables = {
        "Geometric means": report.geometric_means(overall + records, "group"),
        "Forward + backward, microseconds": records,
        "Host time, microseconds": list(host_records(arguments.device)),
    }
    report.publish("depthwise", arguments, tables)


if __name__ == "__main__":
    main()
