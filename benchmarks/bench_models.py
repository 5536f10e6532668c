"""Steps of timm models: `accelerate` against eager, and our backend against torch.compile."""

import math
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks import report
from torch_ext._bench import CONTENDERS, Step, Workload, measure, timing_on

MODELS = {"mobilenetv2_100": 256, "efficientnet_b0": 256, "resnet50": 256, "convnext_tiny": 128}
Job = tuple[Workload, tuple[str, ...]]  # the contenders that one process takes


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


def run_job(job: Job, turn: Any, all_ready: Any) -> dict[str, dict[str, float]]:
    """Processes compile side by side, but take turns at whatever is timed: by us or by cuDNN."""
    workload, contenders = job
    with timing_on(workload.device):
        try:
            steps = {name: Step(workload, name) for name in contenders}
            stock = steps.get("eager") or Step(workload, "eager")
            with turn:
                torch.manual_seed(0)
                expected = stock().item()
                torch.cuda.empty_cache()
            for name in steps.keys() - {"eager"}:
                torch.manual_seed(0)
                if not math.isclose(loss := steps[name]().item(), expected, rel_tol=0.05):
                    raise AssertionError(f"{workload}: loss {loss} with {name}, against {expected}")
            del stock
            torch.cuda.empty_cache()
        finally:
            all_ready.wait()
        with turn:
            figures = {name: measure(step, workload.device) for name, step in steps.items()}
            for name, step in [*steps.items()] * 2 * (len(steps) > 1):  # in turns, as hosts drift
                figures[name]["wall ms"] = min(figures[name]["wall ms"], step.wall_time())
            torch.cuda.empty_cache()
    return figures


def run_jobs(jobs: list[Job], at_once: int) -> Iterator[dict[str, dict[str, float]]]:
    context = multiprocessing.get_context("spawn")
    for wave in (jobs[first : first + at_once] for first in range(0, len(jobs), at_once)):
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            shared = manager.Lock(), manager.Barrier(len(wave))
            for job, result in [(job, pool.submit(run_job, job, *shared)) for job in wave]:
                print(label_of(job[0]), result.result(), flush=True)
                yield result.result()


def label_of(workload: Workload) -> tuple[str, str, int]:
    options = "".join(f", {key}={value}" for key, value in workload.options.items())
    return workload.model + options, "inference" if workload.infers else "training", workload.batch


def main() -> None:
    arguments = report.parse_arguments(
        __doc__, jobs="processes at once, each with a model's memory"
    )
    jobs: list[Job] = []
    for workload, compiles in workloads(arguments.device):
        if re.search(arguments.only, " ".join(map(str, label_of(workload)))):
            jobs.append((workload, CONTENDERS[:2]))
            if compiles and not arguments.no_compile:
                jobs += [(workload, (name,)) for name in CONTENDERS[2:]]
    found: dict[Any, dict[str, dict[str, float]]] = {}
    for (workload, _), figures in zip(jobs, run_jobs(jobs, arguments.jobs), strict=True):
        found.setdefault(label_of(workload), {}).update(figures)

    def table(stock: str, ours: str) -> list[report.Record]:
        records = []
        for label, figures in found.items():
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
