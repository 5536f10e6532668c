"""Times a whole model's step, stock and ours, for `python -m torch_ext bench`."""

import argparse
import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import torch_ext
from torch_ext import _workload
from torch_ext._workload import Workload

CONTENDERS = "eager", "accelerate", "compile", "backend"
_FIRST_STEPS = 4  # by the end of which every contender has its graphs


class _Row(NamedTuple):
    title: str
    contender: str
    replays: bool


_GPU_ROWS = (
    _Row("stock eager", "eager", False),
    _Row("accelerate", "accelerate", False),
    _Row("accelerate, cuda_graphs", "accelerate", True),
    _Row("torch.compile, reduce-overhead", "compile", True),
    _Row("our backend, reduce-overhead", "backend", True),
)
_CPU_ROWS = (
    *_GPU_ROWS[:2],
    _Row("torch.compile", "compile", False),
    _Row("our backend", "backend", False),
)


class Step:
    """One contender's step, with AdamW if it trains, and under bf16 autocast on a GPU."""

    def __init__(self, workload: Workload, contender: str, replays: bool = False) -> None:
        torch.manual_seed(0)
        self._is_cuda, self._infers = workload.device == "cuda", workload.infers
        model, self._images = workload.create()
        self._autocast = workload.autocast
        self._labels = torch.randint(2, (workload.batch,)).to(workload.device)
        kind = (
            torch_ext.optim.AdamW if contender in ("accelerate", "backend") else torch.optim.AdamW
        )
        self._optimizer = kind(model.parameters(), lr=1e-4, fused=True, capturable=self._is_cuda)
        self._model: Any = model
        mode = "reduce-overhead" if replays else None
        if contender == "accelerate":
            torch_ext.accelerate(model, cuda_graphs=replays)
        elif contender == "backend":
            from torch_ext.fusion.backend import (
                backend,  # by name it would need an installed package
            )

            self._model = torch.compile(model, backend=backend, dynamic=False, mode=mode)
        elif contender == "compile":
            self._model = torch.compile(model, dynamic=False, mode=mode)

    def __call__(self) -> Tensor:
        """Returns the logits."""
        with torch.set_grad_enabled(not self._infers):
            logits = self.logits()
            is_classifier = logits.dim() == 2 and logits.shape[0] == len(self._labels)
            if is_classifier and logits.shape[1] > 1:
                loss = F.cross_entropy(logits.float(), self._labels)
            else:
                loss = logits.float().square().mean()
        if not self._infers:
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return logits.detach()

    def logits(self, autocasts: bool = True) -> Tensor:
        with self._autocast() if autocasts else contextlib.nullcontext():
            outputs = pytree.tree_leaves(self._model(self._images))
        logits: Tensor = next(output for output in outputs if isinstance(output, Tensor))
        return logits

    def start(self) -> float:
        """Seconds to the first fast step."""
        self._wait()
        start = time.perf_counter()
        for _ in range(_FIRST_STEPS):
            self()
        self._wait()
        return time.perf_counter() - start

    def wall_time(self, seconds: float = 0.15, most: int = 1000) -> float:
        """Milliseconds a step, over as many as the host can start in `seconds`, up to `most`."""
        self._wait()
        start, count = time.perf_counter(), 0
        while count == 0 or (count < most and time.perf_counter() - start < seconds):
            self()
            count += 1
        self._wait()
        return (time.perf_counter() - start) * 1e3 / count

    def peak_memory(self) -> float:
        """GiB on a GPU, not counting what other steps keep there."""
        others = torch.cuda.memory_allocated() - self._kept_bytes()
        torch.cuda.reset_peak_memory_stats()
        self()
        return float(torch.cuda.max_memory_allocated() - others) / 2**30

    def reserved_by_others(self) -> int:
        """Bytes, before this one has graphs."""
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_reserved()) - self._kept_bytes()

    def reserved_memory(self, others: int) -> float:
        """GiB, after steps of training and of evaluation."""
        self()
        self._model.eval()
        with torch.no_grad():
            for _ in range(_FIRST_STEPS):
                self.logits()
        self._model.train()
        self()
        return float(torch.cuda.memory_reserved() - others) / 2**30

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

    def _kept_bytes(self) -> int:
        state = (value for own in self._optimizer.state.values() for value in own.values())
        kept = self._images, *self._model.parameters(), *self._model.buffers(), *state
        return sum(tensor.nbytes for tensor in kept)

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
    wanted = CONTENDERS[:2] if arguments.no_compile else CONTENDERS
    chosen = [
        row for row in (_GPU_ROWS if device == "cuda" else _CPU_ROWS) if row.contender in wanted
    ]
    rows: dict[str, dict[str, float]] = {}
    with _workload.failing_politely(workload), timing_on(device):
        Step(workload, "eager")()  # cuDNN chooses its kernels, for all contenders
        for number, row in enumerate(chosen, 1):
            doing = "compiling and timing" if row.contender in CONTENDERS[2:] else "timing"
            print(f"[{number}/{len(chosen)}] {doing} {row.title}", file=sys.stderr, flush=True)
            rows[row.title] = _measure_row(workload, row)

    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    task = "inference" if workload.infers else "training"
    print(f"{workload.model}, {task}, batch {batch}, {hardware}")
    if not workload.infers:
        print("The rows of accelerate and our backend also swap PyTorch's fused AdamW for ours.")
    stock, width = rows[chosen[0].title], max(map(len, rows))
    print(" " * width + "".join(f"{column:>11}" for column in (*stock, "speed-up")))
    for title, figures in rows.items():
        cells = (f"{figures[name]:11.2f}" if name in figures else f"{'-':>11}" for name in stock)
        print(f"{title:<{width}}{''.join(cells)}{stock['wall ms'] / figures['wall ms']:10.2f}x")
    return 0


def _measure_row(workload: Workload, row: _Row) -> dict[str, float]:
    gc.collect()
    step = Step(workload, row.contender, row.replays)
    figures = {"start s": step.start(), "wall ms": min(step.wall_time() for _ in range(2))}
    if workload.device == "cuda" and not row.replays:  # a graph's memory and time do not show here
        figures |= {"peak GiB": step.peak_memory(), "device ms": step.device_time()}
    return figures
