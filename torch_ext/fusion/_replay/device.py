"""Capturing CUDA graphs, and the memory that they share."""

import contextlib
import ctypes
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch

TYPE = "cuda"
Result = TypeVar("Result")

_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class _Workplace(NamedTuple):
    stream: torch.cuda.Stream
    workspaces: torch.cuda.MemPool


class Recording(Generic[Result]):
    """A graph, and the tensors that each replay fills."""

    def __init__(self, replay: Callable[[], None], result: Result) -> None:
        self.replay, self.result = replay, result


class Pool:
    """The memory of one module's graphs. Each may overwrite what any other has left there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._bytes = 0
        self._stream = torch.cuda.current_stream(device)

    def capture(self, work: Callable[[], Result]) -> Recording[Result]:
        """Runs the Python, and none of its kernels."""
        graph, others = torch.cuda.CUDAGraph(), list(self._graphs)
        with torch.cuda.device(self._device), _no_garbage_collection(), _no_cudnn_search():
            workplace = _workplace(self._device)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # what normal calls have cached is of no use to a graph
            with torch.cuda.stream(workplace.stream):
                _make_cublas_workspaces(workplace)
                before = torch.cuda.memory_reserved() - (self._bytes if others else 0)
                with _capturing(graph, others, workplace.stream):
                    result = work()
                self._bytes = torch.cuda.memory_reserved() - before
        self._graphs.add(graph)
        return Recording(graph.replay, result)

    def take_turn(self) -> None:
        """Replays on different streams must not overlap."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream

    def leaves_room(self) -> bool:
        """Whether a normal call, maybe on a larger input, is likely to fit beside the graphs."""
        if not self._graphs:
            return True
        lacking = 2 * self._bytes - torch.cuda.mem_get_info(self._device)[0]
        if lacking <= 0:
            return True
        idle = torch.cuda.memory_reserved(self._device) - self.allocated_bytes()
        return bool(lacking <= idle - self._bytes)

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def most_bytes(self) -> int:
        """Nothing else can use a graph's memory between steps, so it may not have too much."""
        return int(torch.cuda.get_device_properties(self._device).total_memory // 3)


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


@functools.cache
def _workplace(device: torch.device) -> _Workplace:
    return _Workplace(torch.cuda.Stream(device), torch.cuda.MemPool())


def _make_cublas_workspaces(workplace: _Workplace) -> None:
    """All graphs will use these. So they can lie in no graph's pool, and must stay mapped."""
    with torch.cuda.use_mem_pool(workplace.workspaces):
        square = torch.ones(16, 16, device=TYPE, dtype=torch.float16)
        torch.addmm(square[0], square @ square, square)


@contextlib.contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, others: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream
) -> Iterator[None]:
    with torch.inference_mode(False):  # or the generator's state would serve inference only
        graph.capture_begin(others[0].pool() if others else None, "thread_local")
    try:
        yield
    except BaseException:
        # If `capture_end` fails, PyTorch's allocator and generator go on as if capturing. So it is
        # given a fresh capture to end.
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
        abandoned = ctypes.c_void_p()
        if driver.cuStreamEndCapture(handle, ctypes.byref(abandoned)) == 0:
            driver.cuGraphDestroy(abandoned)
        driver.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL)
        with contextlib.suppress(RuntimeError):  # a launch reports any error that a library left
            torch.zeros(1, device=TYPE)
        raise
    finally:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        # Beginning a capture resets the generator's seed and offset, on a stream of its own.
        # That must not land after the first replay has set them.
        torch.cuda.synchronize()


@contextlib.contextmanager
def _no_cudnn_search() -> Iterator[None]:
    """Which would spoil a capture, on a thread that lacks its results."""
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = searches


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying another graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
