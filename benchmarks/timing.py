"""Clocks. docs/performance.md describes the method."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], object]


def sets_to_leave_cache(bytes_per_set: int, device: str) -> int:
    """How many copies of a workload's tensors add up to several times the last-level cache."""
    cache = torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else 32 << 20
    return min(max(-(-4 * cache // bytes_per_set), 1), 64)


@functools.cache
def _keeper() -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def _graph_pool() -> Any:
    """Graphs share one pool: handing memory back to the driver slows the kernels that follow."""
    return _keeper().pool()


def device_time(
    calls: Sequence[Call], device: str, typical: Callable[[Any], Any] = statistics.median
) -> float:
    """Median microseconds a call, going round `calls`. On a GPU they replay as one CUDA graph, so
    the current stream must not be the default one."""
    if device == "cpu":
        return wall_time(lambda: [call() for call in calls], device, 1, 3) / len(calls)
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(_graph_pool())
    results = [call() for call in calls]  # kept, so that each call writes to memory of its own
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del results
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return float(typical(times) * 1e3 / len(calls))


def wall_time(call: Call, device: str, repeats: int, samples: int) -> float:
    """Median microseconds a call, from `samples` batches of `repeats` eager calls."""
    times = []
    for _ in range(samples + 1):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / repeats)
    return statistics.median(times[1:])


def host_times(calls: Sequence[Call], device: str, repeats: int = 100) -> list[float]:
    """Wall microseconds of each of `calls`, taken in turns so that a busy host slows all alike."""
    rounds = [[wall_time(call, device, repeats, 1) for call in calls] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def copy_time(total_bytes: int, device: str) -> float:
    """The floor: microseconds for an elementwise kernel to read and write `total_bytes` in all."""
    sets = sets_to_leave_cache(total_bytes, device)
    sources = [torch.randn(total_bytes // 8, device=device) for _ in range(sets)]
    targets = [torch.zeros_like(source) for source in sources]
    pairs = zip(sources, targets, strict=True)
    return device_time([functools.partial(torch.neg, s, out=t) for s, t in pairs], device)
