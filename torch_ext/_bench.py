"""Times a whole model's step, stock and ours, for `python -m torch_ext bench`."""

import argparse
import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext
from torch_ext import _workload
from torch_ext._workload import Workload

CONTENDERS = "eager", "accelerate", "compile", "backend"
_TITLES = "stock eager", "accelerate", "torch.compile", 'backend="torch_ext"'


class Step:
    """One contender's step, with AdamW if it trains, and under bf16 autocast on a GPU."""

    def __init__(self, workload: Workload, contender: str) -> None:
        torch.manual_seed(0)
        self._is_cuda, self._infers = workload.device == "cuda", workload.infers
        model, self._images = workload.create()
        self._autocast = workload.autocast
        self._labels = torch.randint(2, (workload.batch,)).to(workload.device)
        kind = (
            torch_ext.optim.AdamW if contender in ("accelerate", "backend") else torch.optim.AdamW
        )
        self._optimizer = kind(model.parameters(), lr=1e-4, fused=True, capturable=self._is_cuda)
        self._model: Any = torch_ext.accelerate(model) if contender == "accelerate" else model
        if contender == "backend":
            from torch_ext.fusion.backend import (
                backend,  # by name it would need an installed package
            )

            self._model = torch.compile(model, backend=backend, dynamic=False)
        elif contender == "compile":
            self._model = torch.compile(model, dynamic=False)

    def __call__(self) -> Tensor:
        """Returns the logits."""
        with torch.set_grad_enabled(not self._infers):
            logits = self.logits()
            loss = F.cross_entropy(logits.float(), self._labels)
        if not self._infers:
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return logits.detach()

    def logits(self, autocasts: bool = True) -> Tensor:
        with self._autocast() if autocasts else contextlib.nullcontext():
            logits: Tensor = self._model(self._images)
        return logits

    def wall_time(self, seconds: float = 0.15) -> float:
        """Milliseconds a step, over about `seconds`."""
        self._wait()
        start, count = time.perf_counter(), 0
        while count == 0 or time.perf_counter() - start < seconds:
            self()
            count += 1
        self._wait()
        return (time.perf_counter() - start) * 1e3 / count

    def peak_memory(self) -> float:
        """GiB on a GPU, not counting what other steps keep there."""
        state = (value for own in self._optimizer.state.values() for value in own.values())
        kept = self._images, *self._model.parameters(), *self._model.buffers(), *state
        others = torch.cuda.memory_allocated() - sum(tensor.nbytes for tensor in kept)
        torch.cuda.reset_peak_memory_stats()
        self()
        return float(torch.cuda.max_memory_allocated() - others) / 2**30

    def device_time(self) -> float:
        """Median milliseconds for a replay of the step as a CUDA graph."""
        torch.cuda.empty_cache()  # the graph needs memory of its own
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        self()
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for event in events:
            graph.replay()
            event.record()
        self._wait()
        return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))

    def _wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()


@contextlib.contextmanager
def timing_on(device: str) -> Iterator[None]:
    """Lets cuDNN pick its best kernels, on a stream that a CUDA graph can capture."""
    torch.backends.cudnn.benchmark = True
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        yield


def measure(step: Step, device: str) -> dict[str, float]:
    step()
    figures = {"wall ms": min(step.wall_time() for _ in range(2))}
    if device == "cuda":
        figures |= {"peak GiB": step.peak_memory(), "device ms": step.device_time()}
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _workload.add_arguments(parser)
    parser.add_argument("--no-compile", action="store_true", help="compiling can take minutes")


def main(arguments: argparse.Namespace) -> int:
    workload = Workload.of(arguments)
    device, batch = workload.device, workload.batch
    contenders = CONTENDERS[:2] if arguments.no_compile else CONTENDERS
    rows: dict[str, dict[str, float]] = {}
    for number, (contender, title) in enumerate(zip(contenders, _TITLES, strict=False), 1):
        doing = "compiling and timing" if number > 2 else "timing"
        print(f"[{number}/{len(contenders)}] {doing} {title}", file=sys.stderr, flush=True)
        gc.collect()
        with _workload.failing_politely(workload), timing_on(device):
            rows[title] = measure(Step(workload, contender), device)

    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    task = "inference" if workload.infers else "training"
    print(f"{workload.model}, {task}, batch {batch}, {hardware}")
    stock = rows[_TITLES[0]]
    print(" " * 20 + "".join(f"{column:>11}" for column in (*stock, "speed-up")))
    for title, figures in rows.items():
        cells = "".join(f"{value:11.2f}" for value in figures.values())
        print(f"{title:<20}{cells}{stock['wall ms'] / figures['wall ms']:10.2f}x")
    return 0
