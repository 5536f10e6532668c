"""A tensor that the variant pack must bind, and the forms in which it may."""

import enum
import math
import operator
import warnings
from typing import Any, NamedTuple

import torch

from torch_ext import dtypes
from torch_ext.dtypes import DataType, Description, Layout
from torch_ext.graph._errors import expected
from torch_ext.graph._memory import Memory


class Form(enum.Enum):
    """All but the first go through a copy."""

    DECLARED = enum.auto()
    OTHER_LAYOUT = enum.auto()  # channels-last in the place of ours, or row-major if that is ours
    PACKED = enum.auto()  # eight booleans in a byte


class Binding(NamedTuple):
    address: int
    form: Form = Form.DECLARED


class Port:
    def __init__(
        self, memory: Memory, device: torch.device, is_written: bool, packs_booleans: bool
    ) -> None:
        assert memory.port is not None
        self.memory, self.tensor, self.is_written = memory, memory.port, is_written
        self.uid = self.tensor.get_uid()
        self.device = torch.device("cpu") if memory.on_host else device
        self.dtype = dtypes.torch_type(self.tensor.get_data_type())
        dim, stride = tuple(self.tensor.get_dim()), tuple(self.tensor.get_stride())
        self.declared = dim, stride, self.dtype, self.device

        last, first = (
            dtypes._dense_strides(dim, dtypes._order(layout, len(dim)))
            for layout in (Layout.CHANNELS_LAST, Layout.ROW_MAJOR)
        )
        is_last = dtypes._strides_agree(dim, stride, last)
        self.other_stride = first if is_last else last
        self._differs_from_cudnn = self.tensor._has_either_layout and not is_last
        count = math.prod(dim)
        self._may_be_packed = self.dtype is torch.bool and memory.size == count and count % 8 == 0
        self._address_form = (
            Form.PACKED if self._may_be_packed and packs_booleans else Form.DECLARED
        )
        self.takes_any_address = (
            not self._differs_from_cudnn and self._address_form is Form.DECLARED
        )

    def binding_of(self, value: Any) -> Binding:
        if value is None:
            raise ValueError(expected("a binding in the variant pack", "none", self.tensor))
        if is_address(value):
            self._warn_of_layout()
            return Binding(operator.index(value), self._address_form)
        try:
            found, address, is_read_only = dtypes._locate(value)
        except TypeError as error:
            reason = str(error).partition(": ")[2]
            raise TypeError(f"torch_ext.graph: {self.tensor}: {reason}") from None
        form = self._form_of(found)
        self._expect("device", self.device, found.device)
        if is_read_only and self.is_written:
            raise ValueError(expected("a writable array", "a read-only one", self.tensor))
        return Binding(address, form)

    def _form_of(self, found: Description) -> Form:
        (dim, stride, *_), own = self.declared, self.tensor.get_data_type()
        size = math.prod(found.shape) * found.dtype.size
        is_dense = found.layout is not Layout.STRIDED
        is_bytes = is_dense and found.dtype is DataType.UINT8
        if is_bytes and self._may_be_packed and 8 * size == self.memory.size:
            return Form.PACKED
        sizes, strides = _without_ones(found.shape, found.strides)
        is_flat = is_dense and len(found.shape) == 1 and size == self.memory.size
        if is_flat and (is_bytes or found.dtype is own):
            return Form.DECLARED
        if sizes != _without_ones(dim, stride)[0]:
            self._expect("dim", list(dim), list(found.shape))
        is_declared = 0 in dim or strides == _without_ones(dim, stride)[1]
        is_other = (
            self.tensor._has_either_layout and strides == _without_ones(dim, self.other_stride)[1]
        )
        if not (is_declared or is_other):
            self._expect("stride", list(stride), list(found.strides))
        self._expect("data_type", own.name, found.dtype.name)
        return Form.DECLARED if is_declared else Form.OTHER_LAYOUT

    def _expect(self, what: str, declared: object, got: object) -> None:
        if declared != got:
            raise ValueError(expected(f"{what} {declared} as declared", got, self.tensor))

    def _warn_of_layout(self) -> None:
        if self._differs_from_cudnn and not self.tensor._has_warned:
            self.tensor._has_warned = True
            warnings.warn(
                f"torch_ext.graph: {self.tensor} is bound by address and has no declared stride. "
                f"It is written with stride {self.tensor.get_stride()}, after its input, where "
                f"cuDNN would use {list(self.other_stride)}. Say which you mean with set_stride.",
                stacklevel=5,
            )


def is_address(value: Any) -> bool:
    """NumPy's integers count, and arrays of one integer do not."""
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def _without_ones(dim: tuple[int, ...], stride: tuple[int, ...]) -> list[list[int]]:
    """The sizes, and the strides."""
    return [
        [one for one, size in zip(values, dim, strict=True) if size != 1]
        for values in (dim, stride)
    ]
