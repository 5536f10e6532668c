"""Runs a benchmark in several processes, which prepare side by side and are timed in turns.

Preparing is mostly the host's work, compiling and cuDNN's search, and takes far longer than timing.
"""

import contextlib
import gc
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")
_FEW = 8


@dataclass
class Turns:
    lock: Any
    barrier: Any
    seats: Any

    def wait_for_all(self) -> None:
        self.barrier.wait()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Ends when every process has prepared."""
        yield
        torch.cuda.empty_cache()
        self.wait_for_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self.lock:
            yield
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def among_few(self) -> Iterator[None]:
        """For work that needs more memory than all could have at once."""
        with self.seats:
            yield
            gc.collect()
            torch.cuda.empty_cache()


def run(
    work: Callable[[Job, Turns], Result], jobs: Sequence[Job], at_once: int
) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    for wave in (jobs[first : first + at_once] for first in range(0, len(jobs), at_once)):
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            turns = Turns(manager.Lock(), manager.Barrier(len(wave)), manager.Semaphore(_FEW))
            futures = [pool.submit(work, job, turns) for job in wave]
            for future in as_completed(futures):
                if error := future.exception():
                    print(f"A job failed: {error!r}", flush=True)  # the others may take long to end
                    turns.barrier.abort()  # or the others would wait for it forever
                    future.result()
            yield from (future.result() for future in futures)
