"""Steps of timm models: `accelerate` against eager, and our backend against torch.compile."""

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import report, turns
from torch_ext._bench import CONTENDERS, Step, measure, timing_on
from torch_ext._workload import Workload

MODELS = ["mobilenetv2_100", "efficientnet_b0", "mobilenetv3_large_100"]
MODELS += ["resnet50", "seresnet50", "convnext_tiny"]
BATCH = 128
Case = tuple[Workload, Sequence[str]]  # with its contenders
Figures = dict[tuple[str, str, int], dict[str, dict[str, float]]]


def workloads(device: str) -> Iterator[tuple[Workload, bool]]:
    """Each with whether it is compiled too."""
    if device == "cpu":
        for name, batch in (("mobilenetv2_100", 16), ("resnet50", 4), ("convnext_tiny", 4)):
            yield from ((Workload(name, batch, device, infers), False) for infers in (False, True))
        return
    yield from ((Workload(name, BATCH, device), True) for name in MODELS)
    yield Workload("convnext_tiny", 64, device, options={"kernel_sizes": 31}), True
    for name in MODELS:
        compiles = name == "mobilenetv2_100"
        yield Workload(name, 2, device), False
        yield from ((Workload(name, batch, device, True), compiles) for batch in (1, BATCH))


def run_job(job: list[Case], turn: turns.Turns) -> Figures:
    device, found = job[0][0].device, {}
    with timing_on(device):
        with turn.preparing():
            cases = [(workload, prepare(workload, names)) for workload, names in job]
        if device == "cpu":
            with turn.alone():
                return {label_of(workload): time_alternately(steps) for workload, steps in cases}
        # A host can be slow for many seconds, so each process comes back after all the others.
        for _ in range(3):
            with turn.alone():
                for workload, steps in cases:
                    label = label_of(workload)
                    if label not in found:
                        found[label] = {name: measure(step, device) for name, step in steps.items()}
                    retime_on_host(steps, found[label])
                    print(*label, found[label], flush=True)
            turn.wait_for_all()
    return found


def time_alternately(steps: dict[str, Step]) -> dict[str, dict[str, float]]:
    """Geometric means, whose ratio is that of neighbouring steps however the host drifts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps, *reversed(steps)] * 16:
        times[name].append(steps[name].wall_time(0.1))
    return {name: {"wall ms": statistics.geometric_mean(own)} for name, own in times.items()}


def retime_on_host(steps: dict[str, Step], figures: dict[str, dict[str, float]]) -> None:
    """Keeps the best of a few short turns, for the steps that wait for the host."""
    for name, step in [*steps.items()] * 4:
        own = figures[name]
        if own["wall ms"] > 1.08 * own.get("device ms", 0):
            own["wall ms"] = min(own["wall ms"], step.wall_time(0.03))


def prepare(workload: Workload, names: Sequence[str]) -> dict[str, Step]:
    """Takes each contender's first step, which compiles it and lets cuDNN choose its kernels."""
    steps = {name: Step(workload, name) for name in names}
    with torch.no_grad():
        stock = Step(workload, "eager").logits()
        with torch.backends.cudnn.flags(enabled=True):  # with no search, as this is not timed
            exact = Step(workload, "eager").logits(autocasts=False)
    for name, step in steps.items():
        verify(f"{workload} with {name}", step(), stock, exact)
        torch.cuda.empty_cache()
    print("ready:", *label_of(workload), *names, flush=True)
    return steps


def verify(name: str, found: Tensor, stock: Tensor, exact: Tensor) -> None:
    """The logits may be three times as far from those of fp32 as stock's are, within reason."""
    ours, theirs = (float((one.to(exact) - exact).norm() / exact.norm()) for one in (found, stock))
    if not ours <= min(3 * theirs + 1e-3, 0.9):
        raise AssertionError(f"{name}: the logits are {ours:.2%} off, and stock's {theirs:.2%}")


def label_of(workload: Workload) -> tuple[str, str, int]:
    options = "".join(f", {key}={value}" for key, value in workload.options.items())
    return workload.model + options, "inference" if workload.infers else "training", workload.batch


def order(item: tuple[tuple[str, str, int], object]) -> tuple[bool, bool]:
    _, step, batch = item[0]
    return step == "inference", batch <= 2


def main() -> None:
    arguments = report.parse_arguments(
        __doc__, jobs="processes at once, each with a model's memory"
    )
    jobs: dict[Any, list[Case]] = {}
    for workload, compiles in workloads(arguments.device):
        if re.search(arguments.only, " ".join(map(str, label := label_of(workload)))):
            # Each compiler has a process of its own, so that they can work side by side.
            compilers = [(name,) for name in CONTENDERS[2:]] * (
                compiles and not arguments.no_compile
            )
            for names in (CONTENDERS[:2], *compilers):
                owner = (label[0], max(workload.batch, 2)) if len(names) > 1 else label
                jobs.setdefault((owner, names), []).append((workload, names))
    found: Figures = {}
    for share in turns.run(run_job, list(jobs.values()), arguments.jobs):
        for label, figures in share.items():
            found.setdefault(label, {}).update(figures)

    def table(stock: str, ours: str) -> list[report.Record]:
        records = []
        for label, figures in sorted(found.items(), key=order):
            record: report.Record = dict(zip(("model", "step", "batch"), label, strict=True))
            for column in sorted(figures.get(ours, ())):
                theirs, mine = figures[stock][column], figures[ours][column]
                record |= {f"{column}, stock": theirs, f"{column}, ours": mine}
                if column.endswith("ms"):
                    record[f"vs stock, {column[:-3]}"] = theirs / mine
            records += [record] * (ours in figures)
        return records

    tables = {
        "accelerate against eager": table("eager", "accelerate"),
        "Our backend against torch.compile": table("compile", "backend"),
    }
    report.publish("models", arguments, tables)


if __name__ == "__main__":
    main()
