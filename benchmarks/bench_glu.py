"""The convolution in SANA's feed-forward block, alone and with its activations and gate."""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext.functional import depthwise_conv2d, depthwise_conv2d_glu


def stock_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, 1, 1, 1, x.size(1))


def stock_block(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    values, gates = stock_convolution(F.silu(x), weight, bias).chunk(2, 1)
    return values * F.silu(gates)


def make_row(gated: bool, trains: bool, layout: str, device: str) -> harness.Row:
    shape, dtype = (2, 11200, 32, 32), torch.bfloat16 if device == "cuda" else torch.float32

    def make_arguments() -> list[Tensor]:
        weight, bias = (
            torch.randn(s, dtype=dtype, device=device) / 3
            for s in [(shape[1], 1, 3, 3), (shape[1],)]
        )
        x = harness.random_image(shape, dtype, layout, device)
        return [tensor.requires_grad_(trains) for tensor in (x, weight, bias)]

    tensors = 4 if trains else 1.5 if gated else 2
    return harness.Row(
        ("gated block" if gated else "convolution + bias") + (", with backward" if trains else ""),
        harness.describe(shape, dtype, layout),
        make_arguments,
        functools.partial(depthwise_conv2d_glu, input_activation="silu")
        if gated
        else functools.partial(depthwise_conv2d, padding=1),
        stock_block if gated else stock_convolution,
        int(tensors * math.prod(shape)) * dtype.itemsize,
    )


def rows(device: str) -> Iterator[harness.Row]:
    for gated, trains in [(False, False), (True, False), (True, True)]:
        yield from (make_row(gated, trains, layout, device) for layout in ("last", "first"))


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    records = harness.measure(rows(arguments.device), arguments)
    report.publish("glu", arguments, {"Forward unless it says otherwise, microseconds": records})


if __name__ == "__main__":
    main()
