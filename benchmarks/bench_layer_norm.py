"""Layer norm, RMS norm and the global response norm, forward and backward."""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext.functional import global_response_norm, layer_norm, rms_norm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Layer(NamedTuple):
    shape: tuple[int, ...]  # of rows, or of an image
    dtype: torch.dtype = BF16
    layout: str = "first"


IMAGE = 128, 96, 56, 56
LAYER_NORMS = {
    "layer norm": [
        *map(Layer, [(401408, 96), (25088, 384), (6272, 768), (8192, 4096)]),
        *(Layer(IMAGE, BF16, layout) for layout in ("last", "first")),
    ],
    "neighbours": [
        Layer((401408, 40), FP16),
        Layer((100352, 160), FP32),
        Layer((25216, 1280), FP16),
        Layer((32768, 1001)),
        Layer((64, 192, 28, 28), FP32),
    ],
}
RMS_NORMS = [Layer((8192, 4096)), Layer((65536, 512))]
RESPONSES = [
    Layer(shape, BF16, layout)
    for shape in [(128, 320, 56, 56), (128, 1280, 14, 14)]
    for layout in ("last", "first")
]


def stock_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


def stock_response(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    lengths = x.norm(p=2, dim=(2, 3), keepdim=True)
    shares = lengths / (lengths.mean(1, keepdim=True) + 1e-6)
    return x + torch.addcmul(bias.view(-1, 1, 1), weight.view(-1, 1, 1), x * shares)


def make_row(
    group: str, layer: Layer, device: str, vectors: int, passes: int, *ops: harness.Operator
) -> harness.Row:
    """`passes` is how often a tensor of the input's size must be read or written."""
    shape, dtype, layout = layer
    if device == "cpu":
        shape, dtype = (shape[0] // 16, *shape[1:]), FP32

    def make_arguments() -> Sequence[Tensor]:
        others = (torch.randn(shape[1], dtype=dtype, device=device) for _ in range(vectors))
        return [
            harness.random_image(shape, dtype, layout, device),
            *map(Tensor.requires_grad_, others),
        ]

    name = harness.describe(shape, dtype, layout)
    name = name.partition(" channels")[0] if len(shape) == 2 else name
    floor = passes * math.prod(shape) * dtype.itemsize
    return harness.Row(
        group, name, make_arguments, ops[0], ops[1], floor, compiles=group != "neighbours"
    )


def rows(device: str) -> Iterator[harness.Row]:
    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return layer_norm(x, weight.shape, weight, bias, dim=1)

    has_cudnn = device == "cuda" and importlib.util.find_spec("cudnn") is not None
    for group, layers in LAYER_NORMS.items():
        for layer in layers:
            row = make_row(group, layer, device, 2, 5, ours, stock_layer_norm)
            if has_cudnn and group == "layer norm" and len(layer.shape) == 2:
                from benchmarks.cudnn_graphs import cudnn_layer_norm

                row.peers = {"cuDNN": cudnn_layer_norm}
            yield row
    for layer in RMS_NORMS:
        ops = (lambda x, w, op=op: op(x, w.shape, w, 1e-6) for op in (rms_norm, F.rms_norm))
        yield make_row("RMS norm", layer, device, 1, 5, *ops)
    for layer in RESPONSES:
        yield make_row("response norm", layer, device, 2, 8, global_response_norm, stock_response)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    harness.publish("layer_norm", arguments, rows(arguments.device))


if __name__ == "__main__":
    main()
