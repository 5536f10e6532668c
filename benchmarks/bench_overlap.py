"""Batch norm while a long kernel on another stream holds 16 multiprocessors, as NCCL's do."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import bench_batch_norm, bench_corners, harness, report

HELD, HELD_CYCLES, CALLS = 16, 40_000_000, 4
HOLDER = """
extern "C" __global__ void hold(int cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) __nanosleep(1000);
}
"""


def make_holder() -> Callable[[], None]:
    """Each block takes all the shared memory of its multiprocessor, so nothing runs beside it."""
    kernel, stream = torch.cuda._compile_kernel(HOLDER, "hold"), torch.cuda.Stream()
    properties: Any = torch.cuda.get_device_properties()
    shared = properties.shared_memory_per_block_optin
    kernel.set_shared_memory_config(shared)
    return functools.partial(kernel, (HELD, 1, 1), (640, 1, 1), [HELD_CYCLES], shared, stream)


def time_beside(graph: torch.cuda.CUDAGraph, other: Callable[[], None]) -> float:
    """Microseconds a call."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        other()
        torch.cuda._sleep(HELD_CYCLES // 40)  # until that has started, and the replay is queued
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return float(statistics.median(times))


def measure(row: harness.Row, hold: Callable[[], None]) -> report.Record:
    sets = [row.make_arguments() for _ in range(CALLS)]
    gradient = torch.randn_like(row.ours(*sets[0]))
    record: dict[str, Any] = {"row": row.name}
    for name, op in {"ours": row.ours, "stock": row.stock}.items():
        harness.forward_and_backward(op, sets[0], gradient)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for arguments in sets:
            harness.forward_and_backward(op, arguments, gradient)
        graph.capture_end()
        alone, beside = time_beside(graph, lambda: None), time_beside(graph, hold)
        record |= {f"{name}, alone": alone, f"{name}, beside": beside}
        record[f"slowdown, {name}"] = beside / alone
    return report.show_progress(record)


def summarize(name: str, records: list[report.Record]) -> report.Record:
    summary: report.Record = {"group": name, "rows": len(records)}
    for side in ("ours", "stock"):
        slowdowns = [record[f"slowdown, {side}"] for record in records]
        summary[f"{side}, geometric mean"] = statistics.geometric_mean(slowdowns)
        summary[f"{side}, most"] = max(slowdowns)
    return summary


def main() -> None:
    arguments = report.parse_arguments(__doc__, seed="of the sample")
    if arguments.device != "cuda":
        print("Only a GPU has multiprocessors to hold.")
        return
    layers = (layer for group in bench_batch_norm.MODEL_LAYERS.values() for layer in group)
    cases = (
        case
        for case in bench_corners.sample("cuda", arguments.seed)
        if case.layer.operator == "batch norm"
    )
    groups = {
        "Tuned layers": [bench_batch_norm.make_row("", layer, "cuda") for layer in layers],
        "The sample's layers": [bench_corners.make_row(case, "cuda") for case in cases],
    }
    hold = make_holder()
    records = {name: [measure(row, hold) for row in rows] for name, rows in groups.items()}
    tables = {"Slowdowns": [summarize(*group) for group in records.items()]}
    tables |= {f"{name}, forward + backward, microseconds": own for name, own in records.items()}
    report.publish("overlap", arguments, tables)


if __name__ == "__main__":
    main()
