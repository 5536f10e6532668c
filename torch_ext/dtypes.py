"""Dtypes and layouts across torch, NumPy, CuPy and ml_dtypes. Only torch is needed to import it."""

import enum
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from torch_ext import _library

__all__ = [
    "DataType",
    "Description",
    "Layout",
    "cupy_type",
    "describe",
    "get_tensor_shape",
    "is_cupy_available",
    "is_cupy_tensor",
    "is_numpy_available",
    "is_numpy_tensor",
    "is_torch_available",
    "is_torch_tensor",
    "library_type",
    "numpy_type",
    "torch_type",
]


class DataType(enum.Enum):
    """An element type. Its value is the name that torch, NumPy and ml_dtypes all give it."""

    NOT_SET = "not_set"
    HALF = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT = "float32"
    DOUBLE = "float64"
    FP8_E4M3 = "float8_e4m3fn"
    FP8_E5M2 = "float8_e5m2"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    BOOLEAN = "bool"

    @property
    def size(self) -> int:
        """Bytes an element."""
        return torch_type(self).itemsize


class Layout(enum.Enum):
    """Where several fit, `describe` gives the first."""

    ROW_MAJOR = "row-major"
    CHANNELS_LAST = "channels-last"
    COLUMN_MAJOR = "column-major"
    STRIDED = "strided"


class Description(NamedTuple):
    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: torch.device
    layout: Layout


_BY_NAME = {member.value: member for member in DataType if member is not DataType.NOT_SET}
_PYTHON_TYPES = {bool: DataType.BOOLEAN, int: DataType.INT64, float: DataType.DOUBLE}
_FROM_ML_DTYPES = DataType.BFLOAT16, DataType.FP8_E4M3, DataType.FP8_E5M2
_DLPACK_CUDA = 2, 13  # plain and managed memory


def library_type(x: Any) -> DataType:
    """The `DataType` of a dtype, a scalar type, a scalar, an array or a dtype's name."""
    if isinstance(x, DataType):
        return x
    kind = x if isinstance(x, type) else type(x)
    if kind in _PYTHON_TYPES:
        return _PYTHON_TYPES[kind]
    dtype = x if isinstance(x, type) else getattr(x, "dtype", x)
    numpy = sys.modules.get("numpy")  # not imported means that `x` is none of its types
    if numpy and isinstance(dtype, type) and hasattr(dtype, "dtype"):
        dtype = numpy.dtype(dtype)
    # NumPy writes a dtype of the wrong byte order as ">f4", which is no known name.
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise TypeError(f"torch_ext.dtypes: expected one of {', '.join(_BY_NAME)}, got {name}")
    return _BY_NAME[name]


def torch_type(x: Any) -> torch.dtype:
    """The torch dtype of whatever `library_type` takes."""
    dtype: torch.dtype = getattr(torch, _definite(x).value)
    return dtype


def numpy_type(x: Any) -> Any:
    """The NumPy dtype of whatever `library_type` takes. bf16 and fp8 need ml_dtypes."""
    member, numpy = _definite(x), _import("numpy", "NumPy dtypes")
    if member in _FROM_ML_DTYPES:
        return numpy.dtype(getattr(_import("ml_dtypes", f"{member.value} in NumPy"), member.value))
    return numpy.dtype(member.value)


def cupy_type(x: Any) -> Any:
    """The CuPy dtype of whatever `library_type` takes."""
    return _import("cupy", "CuPy dtypes").dtype(numpy_type(x))


def describe(array: Any) -> Description:
    """Reads a Python number, a torch tensor, or anything with DLPack or an array interface.

    The layout follows from the real strides. Those of dimensions of size 1 do not count.
    """
    if type(array) in _PYTHON_TYPES:
        return Description(library_type(array), (), (), torch.device("cpu"), Layout.ROW_MAJOR)
    return _locate(array).description


def get_tensor_shape(array: Any, op: str = "GEMM") -> tuple[int, ...]:
    """As in CUTLASS: for "CONV" a torch tensor's comes in NHWC order, and a number's is (1,)."""
    if op not in ("GEMM", "CONV"):
        raise ValueError(f"torch_ext.dtypes: expected op to be 'GEMM' or 'CONV', got {op!r}")
    if type(array) in _PYTHON_TYPES:
        return (1,)
    shape = describe(array).shape
    if op == "GEMM" or not is_torch_tensor(array):
        return shape
    if len(shape) < 3:
        raise ValueError(
            f"torch_ext.dtypes: expected a tensor of [N, C, ...] for 'CONV', got {list(shape)}"
        )
    return shape[0], *shape[2:], shape[1]


def is_torch_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor)


def is_numpy_tensor(x: object) -> bool:
    return _is_array_of("numpy", x)


def is_cupy_tensor(x: object) -> bool:
    return _is_array_of("cupy", x)


def is_torch_available() -> bool:
    return True


def is_numpy_available() -> bool:
    """Imports it, to be sure."""
    return _can_import("numpy")


def is_cupy_available() -> bool:
    """Imports it, to be sure."""
    return _can_import("cupy")


def _is_array_of(package: str, x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get(package), "ndarray", ()))


def _can_import(package: str) -> bool:
    try:
        importlib.import_module(package)
    except ImportError:
        return False
    return True


class _Located(NamedTuple):
    description: Description
    address: int
    is_read_only: bool


def _locate(array: Any) -> _Located:
    if not isinstance(array, torch.Tensor):
        for name in ("__cuda_array_interface__", "__array_interface__"):
            if interface := getattr(array, name, None):
                return _read_interface(array, interface, on_gpu="cuda" in name)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                "torch_ext.dtypes: expected a tensor, or an array with DLPack or an array "
                f"interface, got {type(array).__name__}"
            )
        array = from_dlpack(array)
    if array.layout != torch.strided or array.is_nested or array.is_neg():
        raise TypeError("torch_ext.dtypes: expected a plain strided tensor, got another kind")
    shape, strides = tuple(array.shape), array.stride()
    description = library_type(array), shape, strides, array.device, _layout_of(shape, strides)
    return _Located(Description(*description), array.data_ptr(), False)


def _read_interface(array: Any, interface: dict[str, Any], on_gpu: bool) -> _Located:
    # The interface's own type string has no spelling for bf16 or fp8.
    has_dtype = hasattr(array, "dtype")
    dtype = library_type(
        array if has_dtype else _import("numpy", "array interfaces").dtype(interface["typestr"])
    )
    shape, (address, is_read_only) = tuple(interface["shape"]), interface["data"]
    strides = _dense_strides(shape, _order(Layout.ROW_MAJOR, len(shape)))
    if steps := interface.get("strides"):
        if any(step % dtype.size for step, size in zip(steps, shape, strict=True) if size > 1):
            raise ValueError(
                f"torch_ext.dtypes: expected strides of whole elements, got {steps} bytes"
            )
        strides = tuple(step // dtype.size for step in steps)
    device = torch.device("cuda", _gpu_of(array, address)) if on_gpu else torch.device("cpu")
    description = Description(dtype, shape, strides, device, _layout_of(shape, strides))
    return _Located(description, address, is_read_only)


def _gpu_of(array: Any, address: int) -> int:
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (0, 0)
    if kind not in _DLPACK_CUDA:
        index = _library.gpu_holding(address)
    return torch.cuda.current_device() if index is None else int(index)


def _order(layout: Layout, rank: int) -> list[int]:
    """The dimensions of a dense layout, slowest first."""
    order = list(range(rank))
    if layout is Layout.CHANNELS_LAST and rank > 2:
        return [0, *order[2:], 1]
    return order[::-1] if layout is Layout.COLUMN_MAJOR else order


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for d in reversed(order):
        strides[d], step = step, step * max(shape[d], 1)
    return tuple(strides)


def _strides_agree(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    triples = zip(shape, first, second, strict=True)
    return 0 in shape or all(size == 1 or one == other for size, one, other in triples)


def _layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    for layout in (Layout.ROW_MAJOR, Layout.CHANNELS_LAST, Layout.COLUMN_MAJOR):
        if _strides_agree(shape, strides, _dense_strides(shape, _order(layout, len(shape)))):
            return layout
    return Layout.STRIDED


def _definite(x: Any) -> DataType:
    if (member := library_type(x)) is DataType.NOT_SET:
        raise TypeError("torch_ext.dtypes: expected a definite data type, got NOT_SET")
    return member


def _import(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"torch_ext.dtypes: install {package} for {purpose}") from error
