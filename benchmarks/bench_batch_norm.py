"""Batch norm in training with its residual and activation, forward and backward."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext import nn
from torch_ext.functional import batch_norm

Layer = tuple[tuple[int, ...], torch.dtype, str, str]  # shape, dtype, layout, what follows
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

MODEL_LAYERS: dict[str, list[Layer]] = {
    "streamed": [
        ((256, 64, 112, 112), BF16, "last", "relu"),
        ((256, 64, 112, 112), FP16, "last", "relu"),
        ((256, 256, 56, 56), BF16, "last", "residual relu"),
        ((256, 240, 28, 28), BF16, "last", "silu"),
    ],
    "on chip": [
        ((256, 256, 14, 14), BF16, "last", "relu"),
        ((256, 512, 7, 7), BF16, "last", "relu"),
        ((256, 128, 28, 28), BF16, "first", "relu"),
        ((128, 64, 56, 56), FP32, "first", "relu"),
    ],
    "tiny": [((4, 16, 56, 56), FP32, "first", "")],
}
OTHER_LAYERS: dict[str, list[Layer]] = {
    "hardswish or channels-first": [
        ((256, 240, 28, 28), BF16, "last", "hardswish"),
        ((128, 96, 56, 56), FP16, "first", "hardswish"),
        ((256, 512, 28, 28), BF16, "first", "residual relu"),
    ],
    "off the grid": [
        ((256, 58, 28, 28), BF16, "last", "relu"),
        ((128, 135, 42, 42), BF16, "last", "silu"),
        ((256, 2048, 7, 7), BF16, "first", "residual relu"),
        ((256, 672, 14, 14), BF16, "first", "hardswish"),
        ((32, 192, 75, 75), FP16, "first", "hardswish"),
    ],
    "neighbours": [
        ((32, 96, 56, 56), FP32, "last", "relu6"),
        ((8, 384, 14, 14), BF16, "last", "relu6"),
    ],
}


def make_row(group: str, layer: Layer, device: str) -> harness.Row:
    shape, dtype, layout, then = layer
    if device == "cpu":
        shape = (min(shape[0], 16), *shape[1:])
    adds = "residual" in then
    activation = then.removeprefix("residual").strip() or None

    def make_arguments() -> list[Tensor]:
        mean, var, weight, bias = (torch.rand(4, shape[1], device=device) + 0.5).unbind()
        vectors = [
            mean.clone(),
            var.clone(),
            weight.clone().requires_grad_(),
            bias.clone().requires_grad_(),
        ]
        x, *residual = (harness.random_image(shape, dtype, layout, device) for _ in range(1 + adds))
        return [x, *vectors, *residual]

    def ours(
        x: Tensor, mean: Tensor, var: Tensor, w: Tensor, b: Tensor, r: Tensor | None = None
    ) -> Tensor:
        return batch_norm(x, mean, var, w, b, True, activation=activation, residual=r)

    def stock(
        x: Tensor, mean: Tensor, var: Tensor, w: Tensor, b: Tensor, r: Tensor | None = None
    ) -> Tensor:
        y = F.batch_norm(x, mean, var, w, b, True)
        y = y if r is None else y.add_(r)
        return getattr(F, activation)(y, inplace=True) if activation else y

    name = f"{harness.describe(shape, dtype, layout)} {then}".strip()
    floor_bytes = (10 if adds else 8) * math.prod(shape) * dtype.itemsize
    has_kink = activation in ("relu", "relu6", "leaky_relu", "hardswish")
    return harness.Row(group, name, make_arguments, ours, stock, floor_bytes, has_kink=has_kink)


def rows(device: str) -> Iterator[harness.Row]:
    if device == "cuda":
        for group, layers in (MODEL_LAYERS | OTHER_LAYERS).items():
            yield from (make_row(group, layer, device) for layer in layers)
        return
    distinct = {(s, layout, then): None for g in MODEL_LAYERS.values() for s, _, layout, then in g}
    for group, dtype in {"fp32": FP32, "bf16": BF16}.items():
        yield from (
            make_row(group, (s, dtype, layout, then), device) for s, layout, then in distinct
        )


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    device = arguments.device
    records = harness.measure(rows(device), arguments)
    overall = [
        r | {"group": "streamed, on chip and tiny"} for r in records if r["group"] in MODEL_LAYERS
    ]
    ours = nn.BatchNorm2d(32, activation="relu").to(device)
    stock = torch.nn.Sequential(torch.nn.BatchNorm2d(32), torch.nn.ReLU(inplace=True)).to(device)
    x = harness.random_image((2, 32, 8, 8), BF16, "last", device)
    tables = {
        "Geometric means": report.geometric_means(overall + records, "group"),
        "Forward + backward, microseconds": records,
        "Host time, microseconds": harness.measure_host("norm + ReLU", ours, stock, x),
    }
    report.publish("batch_norm", arguments, tables)


if __name__ == "__main__":
    main()
