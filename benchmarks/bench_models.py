"""Steps of timm models: `accelerate` against eager, and our backend against torch.compile."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks import report, turns
from torch_ext._bench import CONTENDERS, Step, Workload, measure, timing_on

MODELS = {"mobilenetv2_100": 256, "efficientnet_b0": 256, "resnet50": 256, "convnext_tiny": 128}
Case = tuple[Workload, Sequence[str]]  # with its contenders
Figures = dict[tuple[str, str, int], dict[str, dict[str, float]]]


def workloads(device: str) -> Iterator[tuple[Workload, bool]]:
    """Each with whether it is compiled too."""
    if device == "cpu":
        for name, batch in (("mobilenetv2_100", 16), ("resnet50", 4), ("convnext_tiny", 4)):
            yield from ((Workload(name, batch, device, infers), False) for infers in (False, True))
        return
    yield from ((Workload(name, batch, device), True) for name, batch in MODELS.items())
    yield Workload("convnext_tiny", 64, device, options={"kernel_sizes": 31}), True
    for name in MODELS:
        compiles = name == "mobilenetv2_100"
        yield Workload(name, 2, device), compiles
        yield from ((Workload(name, batch, device, True), compiles) for batch in (1, 256))


def run_job(job: list[Case], turn: turns.Turns) -> Figures:
    """Stock and ours share a process, and so cuDNN's choice of kernels."""
    device, found = job[0][0].device, {}
    with timing_on(device):
        with turn.preparing():
            cases = [(workload, prepare(workload, names, turn)) for workload, names in job]
        with turn.alone():
            for workload, steps in cases:
                figures = {name: measure(step, device) for name, step in steps.items()}
                for name, step in [*steps.items()] * 2:  # in turns, since hosts drift
                    figures[name]["wall ms"] = min(figures[name]["wall ms"], step.wall_time())
                found[label_of(workload)] = figures
                print(*label_of(workload), figures, flush=True)
    return found


def prepare(workload: Workload, names: Sequence[str], turn: turns.Turns) -> dict[str, Step]:
    steps = {name: Step(workload, name) for name in names}
    # The first step times cuDNN's kernels. Large ones would be disturbed by another process's.
    with turn.alone() if workload.batch > 2 else contextlib.nullcontext():
        expected = steps["eager"]().item()
    for name in names[1:]:
        if not math.isclose(loss := steps[name]().item(), expected, rel_tol=0.05):
            raise AssertionError(f"{workload}: loss {loss} with {name}, against {expected}")
        torch.cuda.empty_cache()
    return steps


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
            names = CONTENDERS if compiles and not arguments.no_compile else CONTENDERS[:2]
            jobs.setdefault((label[0], workload.batch), []).append((workload, names))
    found: Figures = {}
    for figures in turns.run(run_job, list(jobs.values()), arguments.jobs):
        found |= figures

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
