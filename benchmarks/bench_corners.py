"""A seeded sample of every operator, at odd sizes and from models that nothing was tuned on."""

import argparse
import functools
import itertools
import math
import random
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import (
    bench_glu,
    bench_layer_norm,
    bench_squeeze_excite,
    harness,
    report,
    timing,
    turns,
)
from benchmarks.drawn_layers import Layer, distinct_layers
from torch_ext import functional
from torch_ext._bench import timing_on
from torch_ext.causal_conv1d import causal_conv1d_fn

BATCHES, DTYPES = (1, 7, 50, 200), (torch.bfloat16, torch.float16, torch.float32)
MOST_ELEMENTS = 2**26  # so that several processes can hold their float64 references
SAMPLE = {
    "depthwise 2d": 70,
    "depthwise 1d": 24,
    "depthwise 3d": 14,
    "causal conv1d": 10,
    "gated convolution": 6,
    "batch norm": 50,
    "layer norm": 12,
    "layer norm of channels": 8,
    "RMS norm": 8,
    "group norm": 16,
    "instance norm": 10,
    "response norm": 8,
    "average pooling": 32,
    "max pooling": 16,
    "squeeze-excite": 16,
}
OF_ROWS = "layer norm", "RMS norm"  # which have one layout


class Case(NamedTuple):
    layer: Layer
    batch: int
    dtype: torch.dtype
    layout: str


def sample(device: str, seed: int) -> Iterator[Case]:
    layers, draw = distinct_layers(), random.Random(seed)
    batches, dtypes = (BATCHES, DTYPES) if device == "cuda" else (BATCHES[:2], DTYPES[2:])
    for operator, count in SAMPLE.items():
        own = [layer for layer in layers if layer.operator == operator]
        layouts = ["first"] if operator in OF_ROWS else ["last", "first"]
        every = [
            case
            for case in itertools.starmap(Case, itertools.product(own, batches, dtypes, layouts))
            if case.batch * math.prod(case.layer.shape) < MOST_ELEMENTS >> 5 * (device == "cpu")
            if case.batch * math.prod(case.layer.shape[1:]) > 1
        ]
        yield from draw.sample(every, count if device == "cuda" else count // 3)


def parameter_shapes(layer: Layer) -> Sequence[tuple[int, ...]]:
    channels, units = layer.shape[-1 if layer.operator in OF_ROWS else 0], layer.units
    if layer.window and "depthwise" in layer.operator:
        return [(units, 1, *layer.window.kernel)]
    special: dict[str, Sequence[tuple[int, ...]]] = {
        "causal conv1d": [(channels, 4), (channels,)],
        "gated convolution": [(channels, 1, 3, 3), (channels,)],
        "RMS norm": [(channels,)],
        "squeeze-excite": [(units, channels, 1, 1), (units,), (channels, units, 1, 1), (channels,)],
    }
    return special.get(layer.operator, [(channels,)] * 2 * ("norm" in layer.operator))


def call(layer: Layer, is_ours: bool, x: Tensor, *parameters: Tensor) -> Any:
    library: Any = functional if is_ours else F
    rank, window = x.dim() - 2, layer.window
    match layer.operator:
        case "depthwise 1d" | "depthwise 2d" | "depthwise 3d" if window:
            if is_ours:
                return getattr(library, f"depthwise_conv{rank}d")(x, *parameters, None, *window[1:])
            return getattr(F, f"conv{rank}d")(x, *parameters, None, *window[1:], x.size(1))
        case "causal conv1d":
            if is_ours:
                return causal_conv1d_fn(x, parameters[0], parameters[1], activation="silu")
            y = F.conv1d(x, parameters[0][:, None], parameters[1], padding=3, groups=x.size(1))
            return F.silu(y[..., :-3])
        case "gated convolution":
            if is_ours:
                return library.depthwise_conv2d_glu(x, *parameters, input_activation="silu")
            return bench_glu.stock_block(x, *parameters)
        case "batch norm":
            return library.batch_norm(x, None, None, *parameters, True)
        case "layer norm":
            return library.layer_norm(x, x.shape[-1:], *parameters)
        case "layer norm of channels":
            if is_ours:
                return library.layer_norm(x, x.shape[1:2], *parameters, dim=1)
            return bench_layer_norm.stock_layer_norm(x, *parameters)
        case "RMS norm":
            return library.rms_norm(x, x.shape[-1:], *parameters, 1e-6)
        case "group norm":
            return library.group_norm(x, layer.units, *parameters)
        case "instance norm":
            return library.instance_norm(x, None, None, *parameters)
        case "response norm":
            response = library.global_response_norm if is_ours else bench_layer_norm.stock_response
            return response(x, *parameters)
        case "average pooling" if window:
            return getattr(library, f"avg_pool{rank}d")(x, *window[:3])
        case "average pooling":
            return library.adaptive_avg_pool2d(x, 1)
        case "max pooling" if window:
            return library.max_pool2d(x, *window)
        case "squeeze-excite":
            if is_ours:
                return library.squeeze_excite(x, *parameters, activation="silu")
            return bench_squeeze_excite.stock(x, *parameters)


def make_row(case: Case, device: str) -> harness.Row:
    layer, shape = case.layer, (case.batch, *case.layer.shape)
    kept_as = torch.float32 if layer.operator == "batch norm" else case.dtype

    def make_arguments() -> list[Tensor]:
        parameters = (
            torch.randn(size, dtype=kept_as, device=device) / math.prod(size[1:]) ** 0.5
            for size in parameter_shapes(layer)
        )
        image = harness.random_image(shape, case.dtype, case.layout, device)
        return [image, *map(Tensor.requires_grad_, parameters)]

    parts = harness.describe(shape, case.dtype, case.layout), layer.window, layer.units
    return harness.Row(
        layer.operator,
        " ".join(map(str, filter(None, parts))),
        make_arguments,
        functools.partial(call, layer, True),
        functools.partial(call, layer, False),
        4 * math.prod(shape) * case.dtype.itemsize,
        is_chain=layer.operator in ("squeeze-excite", "gated convolution"),
    )


def check(row: harness.Row) -> None:
    """Also has cuDNN prepare its kernels."""
    arguments = row.make_arguments()
    gradient = torch.randn_like(row.ours(*arguments))
    harness.forward_and_backward(row.stock, arguments, gradient)
    harness.verify(row, arguments, gradient)
    del arguments, gradient
    torch.cuda.empty_cache()


def measure(row: harness.Row, device: str) -> report.Record:
    count = min(timing.sets_to_leave_cache(row.floor_bytes, device), 8)
    sets = [row.make_arguments() for _ in range(count)]
    gradients = [torch.randn_like(row.ours(*arguments)) for arguments in sets]
    pairs = list(zip(sets, gradients, strict=True))
    if count == 8:  # a graph of a few short kernels would time its own launch
        pairs *= 3
    contenders = [
        [functools.partial(harness.forward_and_backward, op, *pair) for pair in pairs]
        for op in (row.ours, row.stock)
    ]
    rounds = [
        [timing.device_time(calls, device, min) for calls in contenders]
        for _ in range(1 if device == "cuda" else 4)  # a CPU's speed drifts
    ]
    ours, eager = map(min, zip(*rounds, strict=True))
    return {
        "group": row.group,
        "row": row.name,
        "ours": ours,
        "eager": eager,
        "vs eager": eager / ours,
    }


def distribution(name: str, records: list[report.Record]) -> report.Record:
    ratios = sorted(record["vs eager"] for record in records)
    marks = {"least": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "most": 1}
    spread = {
        f"vs eager, {mark}": ratios[round(at * (len(ratios) - 1))] for mark, at in marks.items()
    }
    slow = {"over 5% slower": sum(ratio < 1 / 1.05 for ratio in ratios)}
    mean = {"vs eager, geometric mean": statistics.geometric_mean(ratios)}
    return {"group": name, "rows": len(ratios)} | slow | spread | mean


def run_share(
    arguments: argparse.Namespace, cases: Sequence[Case], turn: turns.Turns
) -> list[report.Record]:
    device = arguments.device
    with timing_on(device):
        # PyTorch's default. A search that shares the GPU with other processes can choose worse.
        torch.backends.cudnn.benchmark = False
        with turn.preparing():
            rows = [make_row(case, device) for case in cases]
            rows = [row for row in rows if re.search(arguments.only, f"{row.group} {row.name}")]
            for row in rows:
                check(row)
        with turn.alone():
            return [report.show_progress(measure(row, device)) for row in rows]


def main() -> None:
    arguments = report.parse_arguments(__doc__, seed="of the sample", jobs="processes at once")
    cases = list(sample(arguments.device, arguments.seed))
    shares = [cases[first :: arguments.jobs] for first in range(arguments.jobs)]
    found = turns.run(functools.partial(run_share, arguments), shares, len(shares))
    records = list(itertools.chain.from_iterable(found))
    groups = {"all": records} | {
        name: [r for r in records if r["group"] == name] for name in SAMPLE
    }
    tables = {
        "Speed-ups": [distribution(name, group) for name, group in groups.items() if group],
        "Forward + backward, microseconds, worst first": sorted(
            records, key=lambda r: r["vs eager"]
        ),
    }
    report.publish("corners", arguments, tables)


if __name__ == "__main__":
    main()
