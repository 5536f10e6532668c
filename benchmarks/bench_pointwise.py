"""Inverted residuals and stems whose dense convolutions host their norms, forward and backward.

"cuDNN between ours" is the same with those convolutions left to cuDNN. Single layers stand beside
cuDNN's fused graph, if nvidia-cudnn-frontend is installed.
"""

import functools
import importlib.util
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from torch_ext._ops.batch_norm import Norm
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.op import Flow
from torch_ext._ops.pointwise import Pointwise, Stem
from torch_ext._ops.run import run
from torch_ext.fusion._fused import run_fused

BATCH, DTYPE = 128, torch.bfloat16

# The side of the input, the narrow and wide channels, and the stride.
BLOCKS = [(112, 16, 96, 2), (56, 24, 144, 1), (56, 24, 72, 1), (28, 32, 192, 1), (28, 40, 240, 1)]
BLOCKS += [(28, 48, 96, 1), (56, 64, 256, 1), (14, 64, 128, 1), (75, 16, 48, 1)]
STEMS = [(32, 3), (64, 7)]  # channels and filter
LAYERS = [(112, 16, 96), (56, 24, 144), (28, 32, 192), (56, 64, 256)]  # side, narrow and wide


def ours(
    stride: int, hosts: bool, x: Tensor, widen: Tensor, taps: Tensor, narrow: Tensor
) -> Tensor:
    first, second = (Norm(None, None, training=True, activation="silu") for _ in range(2))
    middle = first, Depthwise(2, taps, None, stride, 1), second
    if hosts:
        return run_fused(run, x, (Pointwise(widen), *middle, Pointwise(narrow)), None)
    return F.conv2d(run(F.conv2d(x, widen), middle), narrow)


def stock(stride: int, x: Tensor, widen: Tensor, taps: Tensor, narrow: Tensor) -> Tensor:
    def activate(y: Tensor) -> Tensor:
        return F.silu(F.batch_norm(y, None, None, training=True))

    y = F.conv2d(activate(F.conv2d(x, widen)), taps, None, stride, 1, groups=len(taps))
    return F.conv2d(activate(y), narrow)


def make_row(side: int, narrow: int, wide: int, stride: int) -> harness.Row:
    shape = BATCH, narrow, side, side

    def make_arguments() -> list[Tensor]:
        sizes = shape, (wide, narrow, 1, 1), (wide, 1, 3, 3), (narrow, wide, 1, 1)
        return [harness.random_image(size, DTYPE, "last", "cuda") for size in sizes]

    # The wide tensors each side of the depthwise convolution are moved 5 and 6 times.
    before, after = BATCH * side**2, BATCH * (-(-side // stride)) ** 2
    elements = before * (5 * wide + 3 * narrow) + after * (6 * wide + 3 * narrow)
    return harness.Row(
        "blocks",
        f"{harness.describe(shape, DTYPE, 'last')} through {wide}, stride {stride}",
        make_arguments,
        functools.partial(ours, stride, True),
        functools.partial(stock, stride),
        elements * DTYPE.itemsize,
        is_chain=True,
        peers={"cuDNN between ours": functools.partial(ours, stride, False)},
    )


def make_stem(channels: int, filter: int) -> harness.Row:
    shape, padding = (BATCH, 3, 224, 224), filter // 2
    image = harness.random_image(shape, DTYPE, "last", "cuda").detach()

    def ours(hosts: bool, weight: Tensor) -> Tensor:
        norm, x = Norm(None, None, training=True, activation="silu"), image.to(weight.dtype)
        if hosts:
            return run_fused(run, x, (Stem(weight, 2, padding), norm), None)
        return run(F.conv2d(x, weight, None, 2, padding), (norm,))

    def stock(weight: Tensor) -> Tensor:
        y = F.conv2d(image.to(weight.dtype), weight, None, 2, padding)
        return F.silu(F.batch_norm(y, None, None, training=True))

    return harness.Row(
        "stems",
        f"{harness.describe(shape, DTYPE, 'last')} to {channels}, {filter}x{filter} at stride 2",
        lambda: [harness.random_image((channels, 3, filter, filter), DTYPE, "last", "cuda")],
        functools.partial(ours, True),
        stock,
        (2 * image.numel() + 7 * BATCH * channels * 112**2) * DTYPE.itemsize,
        is_chain=True,
        peers={"cuDNN between ours": functools.partial(ours, False)},
    )


def make_layer(side: int, inputs: int, outputs: int, dtype: torch.dtype) -> harness.Row:
    """Forward alone. It applies the norm before it if it narrows, or else sums for the next."""
    shape, widens = (2 * BATCH, inputs, side, side), outputs > inputs
    means, inverse_deviations = statistics = torch.rand(2, inputs, device="cuda").add_(0.5)
    affine = [one.to(dtype) for one in (inverse_deviations, -means * inverse_deviations)]

    def make_arguments() -> list[Tensor]:
        sizes = shape, (outputs, inputs, 1, 1)
        return [harness.random_image(size, dtype, "last", "cuda").detach() for size in sizes]

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        flow = Flow(x, differentiates=True)
        norm = Norm(None, None, training=True, activation="relu")
        norm.check(x)  # which parses its activation
        if not widens:
            flow.pending, norm.statistics = norm, statistics
        Pointwise(weight).forward(flow, norm if widens else None)
        return flow.tensor

    def stock(x: Tensor, weight: Tensor) -> Tensor:
        if widens:
            return F.conv2d(x, weight)
        mean, scale = statistics[:, :, None, None]
        return F.conv2d(((x - mean) * scale).relu().to(x.dtype), weight)

    row = harness.Row(
        "one widening, forward" if widens else "one narrowing, forward",
        f"{harness.describe(shape, dtype, 'last')} to {outputs}",
        make_arguments,
        ours,
        stock,
        math.prod(shape) // inputs * (inputs + outputs) * dtype.itemsize,
        compiles=False,
    )
    # cuDNN may refuse to sum the moments of bf16.
    if importlib.util.find_spec("cudnn") and not (widens and dtype is torch.bfloat16):
        from benchmarks.cudnn_graphs import cudnn_pointwise

        row.peers = {
            "cuDNN's graph": lambda *given: cudnn_pointwise(*given, *affine * (not widens))
        }
    return row


def rows() -> Iterator[harness.Row]:
    yield from (make_row(*block) for block in BLOCKS)
    yield from (make_stem(*stem) for stem in STEMS)
    for (side, *widths), dtype in itertools.product(LAYERS, (DTYPE, torch.float16)):
        yield from (make_layer(side, a, b, dtype) for a, b in itertools.permutations(widths))


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    if arguments.device != "cuda":
        print("On a CPU, 1x1 convolutions are left to PyTorch.")
        return
    harness.publish("pointwise", arguments, rows())


if __name__ == "__main__":
    main()
