"""Training steps of a diffusion autoencoder and of MedNeXt, beside eager and torch.compile."""

import re
import statistics
from typing import Any, NamedTuple

import torch

from benchmarks import report, turns
from benchmarks.bench_models import verify
from torch_ext._bench import Step, timing_on
from torch_ext._workload import Workload


def autoencoder() -> Any:
    """Stable Diffusion's."""
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def mednext(kernel_size: int) -> Any:
    """The small one."""
    from monai.networks.nets import MedNeXt

    return MedNeXt(kernel_size=kernel_size, use_residual_connection=True)


class Job(NamedTuple):
    name: str
    workload: Workload
    contenders: tuple[str, ...]


_OWN = "benchmarks.bench_networks:"
WORKLOADS = {
    "AutoencoderKL, 4x3x256x256 channels-last": Workload(
        f"{_OWN}autoencoder", 4, "cuda", shape=(3, 256, 256)
    ),
    **{
        f"MedNeXt-S k{size}, 2x1x96x96x96 channels-first": Workload(
            f"{_OWN}mednext", 2, "cuda", shape=(1, 96, 96, 96), options={"kernel_size": size}
        )
        for size in (3, 5)
    },
}


def run_job(job: Job, turn: turns.Turns) -> report.Record:
    record: report.Record = {}
    with timing_on("cuda"):
        with turn.preparing():
            steps = {name: Step(job.workload, name) for name in job.contenders}
            if "eager" in steps:
                with torch.no_grad():
                    stock, ours = steps["eager"], steps["accelerate"]
                    verify(job.name, ours.logits(), stock.logits(), stock.logits(autocasts=False))
            starts = {name: step.start() for name, step in steps.items()}
        with turn.alone():
            for name, step in steps.items():
                record[f"peak GiB, {name}"] = step.peak_memory()
                record[f"ms, {name}"] = statistics.median(step.wall_time(0.2, 2) for _ in range(3))
                record[f"start s, {name}"] = starts[name]
    return report.show_progress(record)


def main() -> None:
    arguments = report.parse_arguments(__doc__, jobs="processes at once")
    if arguments.device != "cuda":
        print("These networks need a GPU; bench_volumes and bench_group_norm time a CPU.")
        return
    groups = [("eager", "accelerate"), *[("compile",)] * (not arguments.no_compile)]
    jobs = [
        Job(name, workload, contenders)
        for name, workload in WORKLOADS.items()
        for contenders in groups
        if re.search(arguments.only, name)
    ]
    records: dict[str, report.Record] = {}
    for job, found in zip(jobs, turns.run(run_job, jobs, arguments.jobs), strict=True):
        records[job.name] = records.get(job.name, {}) | found
    rows = [
        {"model": name, **dict(sorted(record.items()))}
        | {
            f"vs {peer}": record[f"ms, {peer}"] / record["ms, accelerate"]
            for peer in ("eager", "compile")
            if f"ms, {peer}" in record
        }
        for name, record in records.items()
    ]
    report.publish("networks", arguments, {"Wall time of a step, and accelerate's speed-up": rows})


if __name__ == "__main__":
    main()
