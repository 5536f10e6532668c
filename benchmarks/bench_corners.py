"""A seeded sample of every depthwise, norm and pooling layer of a dozen models, against stock."""

import argparse
import contextlib
import copy
import functools
import itertools
import math
import random
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks import harness, report, timing, turns
from torch_ext._bench import timing_on

TIMM = "mobilenetv2_100 mobilenetv3_large_100 mobilenetv4_conv_medium efficientnet_b0 convnext_tiny"
TIMM += " resnet50d regnety_008 rexnet_100 mixnet_m"
TORCHVISION = "shufflenet_v2_x1_0 densenet121 inception_v3"
BATCHES, SIZES = (1, 32, 256), (224, 299)
DTYPES = torch.bfloat16, torch.float16, torch.float32
SAMPLE = {"depthwise": 140, "norm": 100, "pooling": 60}
MOST_ELEMENTS = 2**27  # so that several processes can hold their float64 references
KINDS = {
    "depthwise": torch.nn.Conv2d,
    "norm": torch.nn.BatchNorm2d,
    "pooling": (torch.nn.AvgPool2d, torch.nn.AdaptiveAvgPool2d),
}


class Layer(NamedTuple):
    group: str
    text: str
    module: Module
    shape: tuple[int, ...]  # of one image


def describe(module: Any) -> tuple[str, Module] | None:
    if isinstance(module, torch.nn.BatchNorm2d):
        return "", torch.nn.BatchNorm2d(module.num_features, device="meta")
    if type(module) is torch.nn.Conv2d and module.groups == module.in_channels > 1:
        return f"k{module.kernel_size[0]} s{module.stride[0]}", module
    if type(module) is torch.nn.AvgPool2d:
        return f"k{module.kernel_size} s{module.stride} p{module.padding}", module
    return ("global", module) if type(module) is torch.nn.AdaptiveAvgPool2d else None


def without_weights(make: Callable[[], Module]) -> Module:
    with contextlib.suppress(RuntimeError), torch.device("meta"):  # some work out sizes in tensors
        return make()
    return make().to("meta")


def distinct_layers() -> list[Layer]:
    found: dict[tuple[Any, ...], Layer] = {}

    def note(module: Module, inputs: tuple[Tensor, ...]) -> None:
        if described := describe(module):
            group = next(name for name, kind in KINDS.items() if isinstance(module, kind))  # type: ignore[arg-type]
            shape = tuple(inputs[0].shape[1:])
            found[group, described[0], shape] = Layer(group, *described, shape)

    makers = [functools.partial(timm.create_model, name) for name in TIMM.split()]
    for name in TORCHVISION.split():
        options = {"init_weights": False} if name == "inception_v3" else {}
        makers.append(functools.partial(torchvision.models.get_model, name, **options))
    models = list(map(without_weights, makers))
    with torch.no_grad(), torch.nn.modules.module.register_module_forward_pre_hook(note):
        for model, size in itertools.product(models, SIZES):
            model.eval()(torch.empty(2, 3, size, size, device="meta"))
    return [found[key] for key in sorted(found)]


def sample(device: str, seed: int) -> Iterator[tuple[Layer, int, torch.dtype, str]]:
    layers = distinct_layers()
    batches, dtypes = (BATCHES, DTYPES) if device == "cuda" else ((1, 8), (torch.float32,))
    for group, count in SAMPLE.items():
        own = [layer for layer in layers if layer.group == group]
        every = list(itertools.product(own, batches, dtypes, ("last", "first")))
        every = [case for case in every if case[1] * math.prod(case[0].shape) < MOST_ELEMENTS]
        every = [case for case in every if case[1] * math.prod(case[0].shape[1:]) > 1]
        yield from random.Random(seed).sample(every, count if device == "cuda" else count // 4)


def make_row(layer: Layer, batch: int, dtype: torch.dtype, layout: str, device: str) -> harness.Row:
    stock = copy.deepcopy(layer.module).to_empty(device=device)
    getattr(stock, "reset_parameters", lambda: None)()
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    shape, names = (batch, *layer.shape), [name for name, _ in stock.named_parameters()]
    kept_as = dtype if layer.group == "depthwise" else torch.float32

    def make_arguments() -> list[Tensor]:
        parameters = [
            p.detach().to(kept_as, copy=True).requires_grad_() for p in stock.parameters()
        ]
        return [harness.random_image(shape, dtype, layout, device), *parameters]

    def call(module: Module, x: Tensor, *parameters: Tensor) -> Any:
        buffers = {
            n: b.double() for n, b in module.named_buffers() if x.dtype == torch.float64 and b.dim()
        }
        return torch.func.functional_call(
            module, dict(zip(names, parameters, strict=True)) | buffers, x
        )

    name = f"{harness.describe(shape, dtype, layout)} {layer.text}".strip()
    mine, theirs = (functools.partial(call, module) for module in (ours, stock))
    floor_bytes = 4 * math.prod(shape) * dtype.itemsize
    return harness.Row(layer.group, name, make_arguments, mine, theirs, floor_bytes)


def check(row: harness.Row) -> None:
    """Also lets cuDNN choose its kernels."""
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


def run_share(job: tuple[argparse.Namespace, int], turn: turns.Turns) -> list[report.Record]:
    arguments, share = job
    device = arguments.device
    with timing_on(device):
        with turn.preparing():
            cases = list(sample(device, arguments.seed))[share :: arguments.jobs]
            rows = [make_row(*case, device) for case in cases]
            rows = [row for row in rows if re.search(arguments.only, f"{row.group} {row.name}")]
            for row in rows:
                check(row)
        with turn.alone():
            return [report.show_progress(measure(row, device)) for row in rows]


def main() -> None:
    arguments = report.parse_arguments(__doc__, seed="of the sample", jobs="processes at once")
    jobs = [(arguments, share) for share in range(arguments.jobs)]
    records = [record for share in turns.run(run_share, jobs, len(jobs)) for record in share]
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
