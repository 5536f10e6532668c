"""Wall time of training steps: stock, torch.compile's CUDA graphs, and ours with `cuda_graphs`."""

import dataclasses
import gc
import re
import statistics
from typing import NamedTuple

import torch

from benchmarks import report, turns
from benchmarks.bench_models import verify
from torch_ext._bench import Step, timing_on
from torch_ext._workload import Workload

COMPILED = ["mobilenetv2_100", "efficientnet_b0", "mobilenetv3_large_100", "resnet50"]
COMPILED += "convnext_tiny", "convnextv2_nano"
OTHERS = ["mobilenetv4_conv_medium", "tf_efficientnetv2_s", "densenet121", "regnety_016"]
OTHERS += "mobilevit_s", "torchvision.models:efficientnet_b0"
BATCHES = 32, 128


class Job(NamedTuple):
    workload: Workload
    compiles: bool
    is_backend: bool = False  # ours alone, in a process of its own so that it compiles meanwhile


class Workspaces(NamedTuple):
    """Bytes that cuBLAS has before anything is measured, and that count for a contender."""

    usual: int  # in any training process
    of_graphs: int


def run_backend(workload: Workload, turn: turns.Turns) -> report.Record:
    with timing_on("cuda"):
        with turn.preparing():
            step = Step(workload, "backend", replays=True)
            start = step.start()
            print("our backend compiled:", workload.model, workload.batch, flush=True)
        with turn.alone():
            step()
            wall = statistics.median(step.wall_time(0.08, most=16) for _ in range(3))
            del step
            torch.compiler.reset()  # which frees its graphs
    return report.show_progress(
        {"model": workload.model, "start s, backend": start, "ms, backend": wall}
    )


def run_job(job: Job, turn: turns.Turns) -> report.Record:
    workload = job.workload
    if job.is_backend:
        return run_backend(workload, turn)
    record: report.Record = {"model": workload.model, "batch": workload.batch}
    with timing_on("cuda"):
        with turn.preparing():
            usual = cublas_bytes()
            steps = {"stock": Step(workload, "eager"), "no graphs": Step(workload, "accelerate")}
            with turn.among_few():  # cuDNN chooses its kernels, for all contenders
                for step in steps.values():
                    step()
            print("cuDNN is ready:", workload.model, workload.batch, flush=True)
            if job.compiles:
                steps["compiled"] = Step(workload, "compile", replays=True)
                record["start s, compiled"] = steps["compiled"].start()
                print("compiled:", workload.model, workload.batch, flush=True)
            torch.backends.cudnn.benchmark = False  # whose search would take longer than these do
            tiny = Step(dataclasses.replace(workload, batch=2), "eager")
            tiny()
            before = allocated_bytes()
            check_replay(dataclasses.replace(workload, batch=8))
            shared = Workspaces(usual, allocated_bytes() - before)
            torch.backends.cudnn.benchmark = True
            steps["ours"] = Step(workload, "accelerate", replays=True)
        with turn.alone():
            record |= time_in_turn(steps, tiny, shared)
            del steps
            gc.collect()
    return report.show_progress(record)


def allocated_bytes() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()


def cublas_bytes() -> int:
    weight = torch.ones(16, 16, device="cuda", requires_grad=True)
    torch.addmm(weight[0], weight, weight).sum().backward()
    del weight
    return allocated_bytes()


def check_replay(workload: Workload) -> None:
    """The logits of a replayed forward, with the same weights and the same dropout as stock's."""

    def logits(step: Step, calls: int = 1, autocasts: bool = True) -> torch.Tensor:
        for _ in range(calls):
            torch.manual_seed(0)
            found = step.logits(autocasts)
        return found

    with torch.no_grad():
        stock, ours = Step(workload, "eager"), Step(workload, "accelerate", replays=True)
        verify(str(workload), logits(ours, 5), logits(stock), logits(stock, autocasts=False))


def time_in_turn(steps: dict[str, Step], tiny: Step, shared: Workspaces) -> report.Record:
    others = steps["no graphs"].reserved_by_others() - shared.usual
    without = steps["no graphs"].reserved_memory(others)
    others = steps["ours"].reserved_by_others() - shared.usual - shared.of_graphs
    start = steps["ours"].start()
    reserved = steps["ours"].reserved_memory(others)
    times: dict[str, list[float]] = {name: [] for name in (*steps, "stock at batch 2")}
    for name, step in [*steps.items(), ("stock at batch 2", tiny)] * 3:
        step()  # to refill the allocator's cache
        times[name].append(step.wall_time(0.08, most=16))
    wall = {name: statistics.median(own) for name, own in times.items()}
    record: report.Record = {f"ms, {name}": value for name, value in wall.items()}
    for title, name in (("stock", "stock"), ("ours", "no graphs")):
        record |= {f"device ms, {title}": steps[name].device_time()}
        record |= {f"peak GiB, {name}": steps[name].peak_memory()}
    record |= {"start s, ours": start}
    record |= {"GiB, no graphs": without, "GiB, ours": reserved}
    peers = wall.keys() & {"stock", "compiled"}
    return record | {f"vs {name}": wall[name] / wall["ours"] for name in sorted(peers)[::-1]}


def main() -> None:
    arguments = report.parse_arguments(__doc__, jobs="processes at once, each with a model")
    if arguments.device != "cuda":
        print("CUDA graphs need a GPU; bench_models has the wall times of a CPU.")
        return
    jobs = [
        Job(Workload(name, batch, "cuda"), name in COMPILED and not arguments.no_compile)
        for name in (*COMPILED, *OTHERS)
        for batch in BATCHES
        if re.search(arguments.only, f"{name} {batch}")
    ]
    largest = [job for job in jobs if job.compiles and job.workload.batch == BATCHES[-1]]
    found = list(
        turns.run(
            run_job, jobs + [job._replace(is_backend=True) for job in largest], arguments.jobs
        )
    )
    records, backends = found[: len(jobs)], found[len(jobs) :]
    groups = ({"batch": record["batch"], "vs stock": record["vs stock"]} for record in records)
    tables = {"Summary": report.geometric_means(groups, "batch")}
    for batch in BATCHES:
        tables[f"Batch {batch}"] = [record for record in records if record["batch"] == batch]
    for record, job in zip(backends, largest, strict=True):
        record["ms, compiled"] = records[jobs.index(job)]["ms, compiled"]
        record["vs compiled"] = record["ms, compiled"] / record["ms, backend"]
    tables[f"Our backend in reduce-overhead mode, batch {BATCHES[-1]}"] = backends
    report.publish("wall", arguments, tables)


if __name__ == "__main__":
    main()
