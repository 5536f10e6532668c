"""Times the candidates of each cost model on this GPU, and refits the model's constants to them.

It prints how much slower the chosen plans are than the fastest that were found. Constants are
fitted on half of the problems. Copy them into csrc/**/plan.cpp only if the other half gains too.
"""

import dataclasses
import functools
import random
import re
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks import bench_batch_norm, bench_depthwise, harness, report, timing
from torch_ext._ops import pointwise_kernels
from torch_ext._ops.op import HostedNorm, Unfinished
from torch_ext.functional import group_norm

SHAPES, RUNNERS_UP, FACTORS, LEAST_GAIN = 12, 6, (0.5, 0.7, 1.4, 2.0), 0.002
BF16, OPS = torch.bfloat16, torch.ops.torch_ext


@dataclasses.dataclass
class Cost:
    index: int
    model: str
    name: str
    value: float

    def set(self, value: float) -> None:
        self.value = value
        OPS._set_cost(beside(), self.index, value)


@dataclasses.dataclass
class Problem:
    """One direction of one layer, on a few sets of tensors."""

    calls: Sequence[timing.Call]
    times: dict[int, float] = dataclasses.field(default_factory=dict)  # by the hash of its plans

    def time(self, runner_up: int = 0) -> float:
        OPS._replan(beside(), runner_up)
        self.calls[0]()
        plans = OPS._replan(beside(), runner_up)
        if plans not in self.times:
            self.times[plans] = timing.device_time(self.calls, "cuda", min)
        return self.times[plans]

    def gap(self) -> float:
        return self.time() / min(self.times.values())


@functools.cache
def beside() -> Tensor:
    """Which picks the CUDA library."""
    return torch.empty(0, device="cuda")


def both_ways(row: harness.Row) -> Iterator[Problem]:
    sets = [row.make_arguments() for _ in range(count_sets(row.floor_bytes))]

    def backward_of(arguments: Sequence[Tensor]) -> timing.Call:
        output, leaves = row.ours(*arguments), [one for one in arguments if one.requires_grad]
        gradient = torch.randn_like(output)
        return functools.partial(torch.autograd.grad, output, leaves, gradient, retain_graph=True)

    yield Problem([functools.partial(row.ours, *arguments) for arguments in sets])
    yield Problem(list(map(backward_of, sets)))


def count_sets(moved_bytes: int) -> int:
    return max(min(timing.sets_to_leave_cache(moved_bytes // 2, "cuda"), 6), 2)


def draw_shape(draw: random.Random) -> tuple[int, int, int, int]:
    side = draw.choice([7, 10, 14, 19, 28, 38, 56, 75])
    channels = 8 * round(draw.uniform(300, 1100) / side + 1)
    return draw.choice([24, 48, 64, 100, 128]), channels, side, side


def depthwise(layout: str | None, filters: Sequence[int], draw: random.Random) -> Iterator[Problem]:
    size = draw.choice(filters)
    layer = draw_shape(draw), size, draw.choice([1, 1, 2]) if size <= 7 else 1
    layout = layout or draw.choice(["last", "first"])
    return both_ways(bench_depthwise.make_row("any", layer, BF16, layout, "cuda"))


def batch_norm(draw: random.Random) -> Iterator[Problem]:
    layout, then = draw.choice(["last", "last", "first"]), draw.choice(["silu", "residual relu"])
    return both_ways(bench_batch_norm.make_row("", (draw_shape(draw), BF16, layout, then), "cuda"))


def grouped_norm(draw: random.Random) -> Iterator[Problem]:
    side, layout = draw.choice([16, 32, 64]), draw.choice(["last", "first"])
    shape = draw.choice([2, 8, 16]), 32 * draw.choice([4, 10, 20]), side, side
    op = functools.partial(group_norm, num_groups=32, activation="silu")
    moved = 16 * torch.Size(shape).numel()
    return both_ways(
        harness.Row(
            "", "", lambda: [harness.random_image(shape, BF16, layout, "cuda")], op, op, moved
        )
    )


def pointwise(draw: random.Random) -> Iterator[Problem]:
    shape, outputs = draw_shape(draw), 8 * draw.randint(3, 24)
    weight = torch.randn(outputs, shape[1], 1, 1, device="cuda")
    norm = HostedNorm(torch.rand(2, shape[1], device="cuda"), activation=1)
    forwards, backwards = [], []
    for _ in range(count_sets(4 * torch.Size(shape).numel())):
        given = harness.random_image(shape, BF16, "last", "cuda").detach(), weight, 1, None, *norm
        forwards.append(functools.partial(pointwise_kernels.tiled_forward, *given, True))
        rest = forwards[-1]()[0], *Unfinished(), None, True, True
        backwards.append(functools.partial(pointwise_kernels.tiled_backward, *given, *rest))
    yield from (Problem(forwards), Problem(backwards))


MODELS: dict[str, Callable[[random.Random], Iterator[Problem]]] = {
    "nhwc": functools.partial(depthwise, "last", [3, 3, 5, 7]),
    "nchw": functools.partial(depthwise, "first", [3, 3, 5, 7]),
    "large_filter": functools.partial(depthwise, None, [9, 13, 21, 31]),
    "batch_norm": batch_norm,
    "group_norm": grouped_norm,
    "pointwise": pointwise,
}


def mean_time(problems: Sequence[Problem]) -> float:
    return statistics.geometric_mean(problem.time() for problem in problems)


def fit(costs: Sequence[Cost], problems: Sequence[Problem]) -> None:
    """Takes each constant in turn. Plans that come up for the first time are timed."""
    for cost in costs:
        start = cost.value
        best, least = start, mean_time(problems) * (1 - LEAST_GAIN)
        for factor in FACTORS:
            cost.set(start * factor)
            if (found := mean_time(problems)) < least:
                best, least = cost.value, found
        cost.set(best)


def refit(model: str, costs: Sequence[Cost], seed: int) -> report.Record:
    draw = random.Random(seed)
    problems = [problem for _ in range(SHAPES) for problem in MODELS[model](draw)]
    for problem in problems:
        for runner_up in range(RUNNERS_UP):
            problem.time(runner_up)
    fitted, held_out = problems[: len(problems) // 2], problems[len(problems) // 2 :]
    built = [cost.value for cost in costs]
    before = mean_time(fitted), mean_time(held_out)
    fit(costs, fitted)
    after = mean_time(fitted), mean_time(held_out)
    changes = [
        f"{c.name} {c.value:g}" for c, old in zip(costs, built, strict=True) if c.value != old
    ]
    for cost, value in zip(costs, built, strict=True):
        cost.set(value)
    gaps = [100 * (problem.gap() - 1) for problem in problems]
    return {
        "model": model,
        "plans timed": sum(len(problem.times) for problem in problems),
        "% behind the best, mean": statistics.mean(gaps),
        "% behind, worst": max(gaps),
        "% that refitting gains, fitted half": 100 * (before[0] / after[0] - 1),
        "% gained, other half": 100 * (before[1] / after[1] - 1),
        "refitted": ", ".join(changes),
    }


def main() -> None:
    arguments = report.parse_arguments(__doc__, seed="of the problems")
    if arguments.device != "cuda":
        print("Only a GPU's plans have cost models.")
        return
    lines = map(str.split, OPS._list_costs(beside()).splitlines())
    costs = [Cost(i, model, name, float(value)) for i, (model, name, value) in enumerate(lines)]
    records = [
        report.show_progress(refit(model, [c for c in costs if c.model == model], arguments.seed))
        for model in MODELS
        if re.search(arguments.only, model)
    ]
    report.publish("plans", arguments, {"Chosen plans against the fastest found": records}, "refit")


if __name__ == "__main__":
    main()
