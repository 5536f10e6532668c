"""Wall time of training steps under torch.compile's reduce-overhead mode: Inductor's, and ours."""

import re
import statistics
from typing import NamedTuple

from benchmarks import report, turns
from benchmarks.bench_wall import COMPILED
from torch_ext._bench import Step, timing_on
from torch_ext._workload import Workload

BATCH = 128


class Job(NamedTuple):
    model: str
    contender: str


def run_job(job: Job, turn: turns.Turns) -> report.Record:
    """A process for each compiler, so that they can work side by side."""
    with timing_on("cuda"):
        with turn.preparing():
            step = Step(Workload(job.model, BATCH, "cuda"), job.contender, replays=True)
            start = step.start()
            print("compiled:", *job, f"in {start:.0f} s", flush=True)
        with turn.alone():
            step()
            wall = statistics.median(step.wall_time(0.08, most=16) for _ in range(3))
    figures = {f"start s, {job.contender}": start, f"ms, {job.contender}": wall}
    return report.show_progress({"model": job.model, **figures})


def main() -> None:
    arguments = report.parse_arguments(__doc__, jobs="processes at once, each with a model")
    if arguments.device != "cuda":
        print("CUDA graphs need a GPU; bench_models has the wall times of a CPU.")
        return
    models = [name for name in COMPILED if re.search(arguments.only, name)]
    jobs = [Job(name, contender) for name in models for contender in ("compile", "backend")]
    records: dict[str, report.Record] = {name: {} for name in models}
    for share in turns.run(run_job, jobs, arguments.jobs):
        records[share["model"]] |= share
    for record in records.values():
        record |= {"batch": BATCH, "vs compile": record["ms, compile"] / record["ms, backend"]}
    tables = {"Summary": report.geometric_means(records.values(), "batch")}
    report.publish("backend", arguments, tables | {"Models": list(records.values())})


if __name__ == "__main__":
    main()
