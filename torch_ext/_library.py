"""Loads the compiled libraries, and knows which devices they cover."""

import ctypes
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parent
_INSTRUCTION_SETS = "avx512", "avx2", "baseline"
_FIRST_DRIVERS = {"12": 525, "13": 580}  # that run each major release of CUDA
_REBUILD = "run `pip install --no-build-isolation --force-reinstall --no-deps .` in the source tree"


def _path(name: str) -> Path:
    return _PACKAGE / f"{name}.abi3.so"


def _load(name: str) -> None:
    try:
        torch.ops.load_library(str(_path(name)))
    except OSError as error:
        raise ImportError(
            f"torch_ext could not load {_path(name).name} under torch {torch.__version__}: "
            f"{error.__cause__ or error}. It needs torch 2.10 or later. To rebuild it, {_REBUILD}."
        ) from error


def _choose_instruction_set() -> str:
    """The widest that was built, up to PyTorch's choice, which ATEN_CPU_CAPABILITY can lower."""
    capability: str = torch.backends.cpu.get_cpu_capability().lower()
    usable = _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(capability) if "avx" in capability else -1 :]
    return next((one for one in usable if one in BUILD_INFO.get("instruction_sets", ())), usable[0])


def _read_build_info() -> dict[str, Any]:
    path = _PACKAGE / "_build_info.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def _load_cuda() -> str | None:
    """Returns why the CUDA library is not there to use, if it is not."""
    if "cuda_left_out" in BUILD_INFO or not _path("_cuda").exists():
        reason = BUILD_INFO.get("cuda_left_out", "the build did not finish")
        return f"The CUDA kernels were not built, because {reason}. To build them, {_REBUILD}."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    try:
        _load("_cuda")
    except ImportError as error:
        return str(error)
    return None


BUILD_INFO = _read_build_info()
INSTRUCTION_SET = _choose_instruction_set()
_load(f"_cpu_{INSTRUCTION_SET}")
CUDA_LIBRARY_PROBLEM = _load_cuda()

# Of the values in a list of dicts: csrc/runtime/identities.cpp.
identities: Callable[[list[Any]], bytes] = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("torch_ext_identities", ctypes.PyDLL(str(_path(f"_cpu_{INSTRUCTION_SET}"))))
)


def _driver_problem(supported: int) -> str:
    built = BUILD_INFO["cuda"]
    needed = _FIRST_DRIVERS.get(built.partition(".")[0])
    return (
        f"The NVIDIA driver supports CUDA {supported // 1000}.{supported % 1000 // 10}, and the "
        f"kernels were built with CUDA {built}. Update the driver"
        f"{f' to {needed} or later' if needed else ''}, or set CUDA_HOME to a toolkit that it "
        f"supports and {_REBUILD}."
    )


def gpu_problem(index: int) -> str | None:
    """Why our kernels cannot run on a GPU, with the fix; None if they can."""
    if CUDA_LIBRARY_PROBLEM is not None:
        return CUDA_LIBRARY_PROBLEM
    if (supported := torch.ops.torch_ext._outdated_driver()) >= 0:
        return _driver_problem(supported)
    error = torch.ops.torch_ext._cuda_problem(index)
    if not error:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"The kernels need compute capability 8.0, and this GPU has {major}.{minor}."
    return (
        f"CUDA reports: {error}. To build for this GPU, set "
        f"TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REBUILD}."
    )


@functools.cache
def _covers_gpu(index: int) -> bool:
    # Fake CUDA tensors can be traced on a machine that has no GPU to ask.
    problem = gpu_problem(index) if torch.cuda.is_available() else CUDA_LIBRARY_PROBLEM
    if problem is not None:
        warnings.warn(f"torch_ext runs PyTorch's kernels on cuda:{index}. {problem}", stacklevel=2)
    return problem is None


def covers(tensor: torch.Tensor) -> bool:
    """Whether our kernels run on the tensor's device. Warns once for a GPU where they do not."""
    if tensor.is_cuda:
        return _covers_gpu(tensor.get_device())
    return tensor.is_cpu or tensor.is_meta


def gpu_holding(address: int) -> int | None:
    """The index of the GPU in whose memory an address lies, if there is one."""
    index: int = -1 if CUDA_LIBRARY_PROBLEM else torch.ops.torch_ext._gpu_at(address)
    return None if index < 0 else index
