"""Time and memory at a benchmark's size and at ten times its batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

import torch_ext
from benchmarks import harness, report, timing
from torch_ext import nn
from torch_ext.causal_conv1d import causal_conv1d_fn

IMAGES, VOLUMES, TOKENS = (128, 96, 56, 56), (16, 56, 16, 56, 56), (8, 4096, 2048)


class Causal(torch.nn.Conv1d):
    def forward(self, x: torch.Tensor) -> Any:
        return causal_conv1d_fn(x, self.weight[:, 0], self.bias, activation="silu")


LAYERS: dict[str, tuple[Callable[[], Module], tuple[int, ...]]] = {
    "depthwise 3x3": (lambda: nn.DepthwiseConv2d(144, 3, padding=1), (256, 144, 56, 56)),
    "depthwise 7x7": (lambda: nn.DepthwiseConv2d(96, 7, padding=3), IMAGES),
    "depthwise 31x31": (lambda: nn.DepthwiseConv2d(128, 31, padding=15), (64, 128, 56, 56)),
    "depthwise of odd channels": (lambda: nn.DepthwiseConv2d(57, 3), (256, 57, 55, 55)),
    "depthwise of short lines": (lambda: nn.DepthwiseConv1d(512, 15), (1024, 512, 101)),
    "depthwise 3x3x3": (lambda: nn.DepthwiseConv3d(56, 3, padding=1), VOLUMES),
    "causal conv1d": (lambda: Causal(4096, 4096, 4, groups=4096), TOKENS),
    "gated convolution": (lambda: nn.DepthwiseConv2dGLU(2240), (32, 2240, 32, 32)),
    "batch norm": (lambda: nn.BatchNorm2d(64, activation="relu"), (256, 64, 112, 112)),
    "layer norm": (lambda: nn.LayerNorm(96, dim=1), IMAGES),
    "group norm": (lambda: nn.GroupNorm(32, 96, activation="silu"), IMAGES),
    "response norm": (lambda: nn.GlobalResponseNorm(96), IMAGES),
    "squeeze-excite": (lambda: nn.SqueezeExcite(96, 24), IMAGES),
    "average pooling": (lambda: nn.AvgPool2d(2), (256, 128, 56, 56)),
    "pooling of odd planes": (lambda: nn.AvgPool2d(3, 1, 1), (128, 288, 35, 35)),
    "pooling of volumes": (lambda: nn.AvgPool3d(2), VOLUMES),
    "max pooling": (lambda: nn.MaxPool2d(3, 2, 1), (256, 64, 112, 112)),
}


def figures(call: Callable[[], object], device: str) -> dict[str, float]:
    found = {"ms": timing.wall_time(call, device, 3 if device == "cuda" else 1, 3) / 1e3}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        call()
        found["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return found


def of_layer(name: str, layout: str, times: int, device: str) -> dict[str, float]:
    make, (batch, *others) = LAYERS[name]
    shape = (times * (batch if device == "cuda" else max(batch // 32, 1)), *others)
    layer = make().to(device, torch.bfloat16)
    x = harness.random_image(shape, torch.bfloat16, layout, device)
    gradient = torch.randn_like(layer(x))
    return figures(
        lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient), device
    )


def of_optimizer(times: int, device: str) -> dict[str, float]:
    size = 2**20 if device == "cuda" else 2**16
    params = [torch.randn(size, device=device) for _ in range(120 * times)]
    for param in params:
        param.grad = torch.randn_like(param)
    return figures(torch_ext.optim.AdamW(params, max_grad_norm=1.0).step, device)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    rows = {
        f"{name}, channels-{layout}": functools.partial(of_layer, name, layout)
        for name in LAYERS
        for layout in ("last", "first")
    }
    records = []
    for name, measure in (rows | {"AdamW, clipping": functools.partial(of_optimizer)}).items():
        once, tenfold = (measure(times, arguments.device) for times in (1, 10))
        record: report.Record = {"row": name}
        for column, value in once.items():
            record |= {column: value, f"{column}, growth": tenfold[column] / value}
        records.append(report.show_progress(record))
    report.publish("scaling", arguments, {"Forward + backward, or a step": records})


if __name__ == "__main__":
    main()
