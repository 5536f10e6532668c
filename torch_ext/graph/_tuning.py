"""Times a graph's plans on buffers of its own."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ext.graph._execution import Executable
from torch_ext.graph._plan import Plan
from torch_ext.graph._port import Port

_ROUNDS, _REPEATS = 5, 8


def time_plans(
    plans: Sequence[Plan], executables: Sequence[Executable], device: torch.device
) -> list[float]:
    """The median microseconds of each. Plans take turns, so that a disturbance hits all alike."""
    pack = {port.tensor: _buffer_for(port) for port in executables[0].ports}
    size = max(plan.workspace_size for plan in plans)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    clock = _gpu_clock if device.type == "cuda" else _cpu_clock
    with torch.cuda.device(device if device.type == "cuda" else -1):
        clocks = [clock(functools.partial(one.run, pack, workspace)) for one in executables]
        rounds = [[measure() for measure in clocks] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _buffer_for(port: Port) -> Tensor:
    """Values in (0, 1) suit every operand: variances, momenta and betas too."""
    dim, stride, dtype, device = port.declared
    elements = torch.empty(port.memory.size // dtype.itemsize, device=device)
    elements.uniform_(0.25, 0.75, generator=torch.Generator(device))
    return elements.to(dtype).as_strided(dim, stride)


def _cpu_clock(run: Callable[[], None]) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    return measure


def _gpu_clock(run: Callable[[], None]) -> Callable[[], float]:
    """Replays a CUDA graph, which leaves the host's time out."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        for _ in range(_REPEATS):
            run()
        graph.capture_end()

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1e3 / _REPEATS)

    return measure
