"""Checks and times a differentiable operator, forward and backward, beside stock PyTorch."""

import argparse
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.report import Record, show_progress
from benchmarks.timing import copy_time, device_time, host_times, sets_to_leave_cache

Operator = Callable[..., Tensor]


@dataclass
class Row:
    group: str
    name: str
    make_arguments: Callable[[], Sequence[Tensor]]
    ours: Operator
    stock: Operator
    floor_bytes: int
    details: Callable[..., Record] = field(default=lambda *arguments: {})  # further columns
    compiles: bool = True  # whether torch.compile is timed too
    rotates: bool = True  # over inputs that leave the cache
    has_kink: bool = False  # where the activation's slope jumps
    is_chain: bool = False  # of layers, whose roundings add up as stock's do
    peers: Mapping[str, Operator] = field(default_factory=dict)  # to time besides stock


def random_image(shape: Sequence[int], dtype: torch.dtype, layout: str, device: str) -> Tensor:
    """`layout` is "first" or "last": where the channels are in memory."""
    image = torch.randn(shape, dtype=dtype, device=device)
    if layout == "last":
        image = image.movedim(1, -1).contiguous().movedim(-1, 1)
    return image.requires_grad_()


def describe(shape: Sequence[int], dtype: torch.dtype, layout: str) -> str:
    short = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype]
    return f"{'x'.join(map(str, shape))} {short} channels-{layout}"


def forward_and_backward(
    op: Operator, arguments: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    output = op(*arguments)
    leaves = [tensor for tensor in arguments if tensor.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, leaves, gradient) if leaves else ())]


def verify(row: Row, arguments: Sequence[Tensor], gradient: Tensor) -> None:
    """Compares each element with stock in a wider dtype and the plain layout."""
    wide = torch.float64 if gradient.dtype == torch.float32 else torch.float32
    widened = [t.detach().to(wide).contiguous().requires_grad_(t.requires_grad) for t in arguments]
    with torch.backends.cudnn.flags(enabled=False):  # which would first time its algorithms
        expected = forward_and_backward(row.stock, widened, gradient.to(wide).contiguous())
    limits = torch.finfo(gradient.dtype)
    tolerance, subnormal_step = max(2 * limits.eps, 1e-3), limits.tiny * limits.eps
    results = forward_and_backward(row.ours, arguments, gradient)
    stocks = forward_and_backward(row.stock, arguments, gradient) if row.is_chain else expected
    for index, (found, stock, exact) in enumerate(zip(results, stocks, expected, strict=True)):
        miss, name = found - exact, f"{row.name}, result {index} of shape {list(exact.shape)}"
        allowed = torch.maximum(tolerance * exact.abs().max(), 2 * (stock - exact).abs().max())
        wrong = int((~(miss.abs() <= allowed + subnormal_step)).sum())
        # The gradient of a value within rounding of a kink may take either slope.
        if wrong > (exact.numel() // 1_000_000 if row.has_kink and index else 0):
            raise AssertionError(f"{name}: {wrong} wrong elements")
        if (
            miss * exact
        ).sum().abs() > 0.01 * exact.square().sum() + subnormal_step * exact.abs().sum():
            raise AssertionError(f"{name}: too large or too small throughout")


def _measure(row: Row, device: str, compiles: bool) -> Record:
    count = sets_to_leave_cache(row.floor_bytes, device) if row.rotates else 1
    sets = [row.make_arguments() for _ in range(count)]
    gradients = [torch.randn_like(row.ours(*arguments)) for arguments in sets]
    verify(row, sets[0], gradients[0])

    operators = {"ours": row.ours, "eager": row.stock, **row.peers}
    if compiles and row.compiles:
        torch.compiler.reset()
        operators["compiled"] = torch.compile(row.stock, dynamic=False)

    def time_all() -> dict[str, float]:
        times = {"floor": copy_time(row.floor_bytes, device)}
        for name, op in operators.items():
            pairs = zip(sets, gradients, strict=True)
            calls = [functools.partial(forward_and_backward, op, *pair) for pair in pairs]
            times[name] = device_time(calls, device)
        return times

    # The better of two rounds, so that a passing disturbance can neither help nor hurt anyone.
    first, second = time_all(), time_all()
    stock = {name: min(first[name], second[name]) for name in first}
    floor, ours = stock.pop("floor"), stock.pop("ours")
    return {
        **{"group": row.group, "row": row.name, "floor": floor, "ours": ours, **stock},
        "efficiency": floor / ours,
        **{f"vs {name}": value / ours for name, value in stock.items()},
        **row.details(*sets[0]),
    }


def measure(rows: Iterable[Row], arguments: argparse.Namespace) -> list[Record]:
    compiles = arguments.device == "cuda" and not arguments.no_compile
    return [
        show_progress(_measure(row, arguments.device, compiles))
        for row in rows
        if re.search(arguments.only, f"{row.group} {row.name}")
    ]


def publish(name: str, arguments: argparse.Namespace, rows: Iterable[Row]) -> None:
    records = measure(rows, arguments)
    means = report.geometric_means(records, "group")
    report.publish(
        name, arguments, {"Geometric means": means, "Forward + backward, microseconds": records}
    )


def measure_host(
    name: str, ours: torch.nn.Module, stock: torch.nn.Module, x: Tensor
) -> list[Record]:
    """Wall time of eager calls on an input so small that only the host's work counts."""
    gradient = torch.randn_like(stock(x))

    def train(layer: torch.nn.Module) -> object:
        return torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)

    records = []
    for label, call in {"forward": lambda layer: layer(x), "forward + backward": train}.items():
        calls = [functools.partial(call, layer) for layer in (ours, stock)]
        mine, theirs = host_times(calls, x.device.type)
        records.append(
            {"layer": name, "call": label, "ours": mine, "eager": theirs, "vs eager": theirs / mine}
        )
    return records
