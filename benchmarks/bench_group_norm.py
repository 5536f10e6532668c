"""Group norm and instance norm with an activation, forward and backward."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext.functional import group_norm, instance_norm


class Layer(NamedTuple):
    shape: tuple[int, ...]
    groups: int | None  # or it is an instance norm


LAYERS = {
    "group norm": [Layer((16, 256, 128, 128), 32), Layer((8, 320, 64, 64), 32)],
    "instance norm": [Layer((2, 32, 128, 128, 128), None)],
    "neighbours": [
        Layer((1, 128, 512, 512), 32),
        Layer((64, 1280, 8, 8), 32),
        Layer((32, 64, 57, 57), None),
    ],
}


def make_row(group: str, layer: Layer, layout: str, device: str) -> harness.Row:
    (shape, groups), dtype = layer, torch.bfloat16 if device == "cuda" else torch.float32
    if device == "cpu":
        shape = (
            max(shape[0] // 8, 1),
            shape[1],
            min(shape[2], 2**24 // math.prod(shape[1:2] + shape[3:])),
            *shape[3:],
        )

    def make_arguments() -> list[Tensor]:
        vectors = (torch.randn(shape[1], dtype=dtype, device=device).requires_grad_() for _ in "wb")
        return [harness.random_image(shape, dtype, layout, device), *vectors]

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if groups is None:
            return instance_norm(x, weight=weight, bias=bias, activation="silu")
        return group_norm(x, groups, weight, bias, activation="silu")

    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if groups is None:
            return F.silu(F.instance_norm(x, weight=weight, bias=bias))
        return F.silu(F.group_norm(x, groups, weight, bias))

    return harness.Row(
        f"{group}, channels-{layout}",
        f"{harness.describe(shape, dtype, layout)} g{groups or shape[1]} silu",
        make_arguments,
        ours,
        stock,
        8 * math.prod(shape) * dtype.itemsize,
        compiles=group != "neighbours",
    )


def rows(device: str) -> Iterator[harness.Row]:
    for group, layers in LAYERS.items():
        for layout in ("last", "first"):
            yield from (make_row(group, layer, layout, device) for layer in layers)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    harness.publish("group_norm", arguments, rows(arguments.device))


if __name__ == "__main__":
    main()
