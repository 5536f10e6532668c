"""A graph's tensors, which are descriptions and hold no data."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torch_ext.dtypes import DataType, library_type
from torch_ext.graph._errors import expected


@dataclass
class Facts:
    """Each is None, or NOT_SET, where it is unknown."""

    dim: tuple[int, ...] | None = None
    stride: tuple[int, ...] | None = None
    data_type: DataType = DataType.NOT_SET
    uid: int | None = None
    is_last_in_cudnn: bool = False  # which would infer channels-last strides for it


class tensor:
    """What a setter declares wins over what the graph infers. Setters return the tensor."""

    def __init__(self) -> None:
        self._declared, self._inferred = Facts(), Facts()
        self._name = ""
        self._value: float | None = None
        self._device: torch.device | None = None  # of the array that it was described from
        self._is_result = self._is_output = self._is_by_value = self._is_frozen = False
        self._is_virtual_input = self._has_warned = False

    def set_dim(self, dim: Iterable[int]) -> "tensor":
        self._changing()._declared.dim = self._sizes("dim", dim)
        return self

    def set_stride(self, stride: Iterable[int]) -> "tensor":
        """In elements."""
        self._changing()._declared.stride = self._sizes("stride", stride)
        return self

    def set_data_type(self, data_type: Any) -> "tensor":
        self._changing()._declared.data_type = library_type(data_type)
        return self

    def set_uid(self, uid: int) -> "tensor":
        if not hasattr(uid, "__index__"):
            raise TypeError(expected("uid to be an integer", repr(uid), self))
        self._changing()._declared.uid = operator.index(uid)
        return self

    def clear_uid(self) -> "tensor":
        """Leaves its uid to the graph."""
        self._changing()._declared.uid = None
        return self

    def set_name(self, name: str) -> "tensor":
        self._name = str(name)
        return self

    def set_output(self, is_output: bool = True) -> "tensor":
        """A result that is not an output is virtual: it has no buffer, and may never exist."""
        self._changing()._is_output = bool(is_output)
        return self

    def set_is_virtual(self, is_virtual: bool) -> "tensor":
        return self.set_output(not is_virtual)

    def set_is_pass_by_value(self, is_by_value: bool) -> "tensor":
        """Says that a single number is bound in host memory, wherever the graph runs."""
        self._changing()._is_by_value = bool(is_by_value)
        return self

    def set_value(self, value: float) -> "tensor":
        """Fixes a tensor of one element. That wins over any buffer that is bound to it."""
        if not hasattr(value, "__float__"):
            raise TypeError(expected("value to be a number", repr(value), self))
        self._changing()._value = float(value)
        return self

    def get_dim(self) -> list[int]:
        return list(self._dim or ())

    def get_stride(self) -> list[int]:
        declared = self._declared.stride
        return list((self._inferred.stride if declared is None else declared) or ())

    def get_data_type(self) -> DataType:
        declared = self._declared.data_type
        return self._inferred.data_type if declared is DataType.NOT_SET else declared

    def get_uid(self) -> int | None:
        return self._inferred.uid if self._declared.uid is None else self._declared.uid

    def get_name(self) -> str:
        return self._name

    def get_output(self) -> bool:
        return self._is_output

    def get_is_virtual(self) -> bool:
        return not self._is_output and (self._is_result or self._is_virtual_input)

    def get_is_pass_by_value(self) -> bool:
        return self._is_by_value

    def get_value(self) -> float | None:
        return self._value

    def __str__(self) -> str:
        return f"tensor {self._name!r}" if self._name else f"tensor {self.get_uid()}"

    def __repr__(self) -> str:
        facts = f"dim {self.get_dim()}, stride {self.get_stride()}, {self.get_data_type().name}"
        return f"<{self}: {facts}>"

    @property
    def _dim(self) -> tuple[int, ...] | None:
        return self._inferred.dim if self._declared.dim is None else self._declared.dim

    @property
    def _has_either_layout(self) -> bool:
        """A program written for cuDNN may expect channels-last of it, whatever we infer."""
        return self._inferred.is_last_in_cudnn and self._declared.stride is None

    @property
    def _is_single(self) -> bool:
        return math.prod(self.get_dim()) == 1

    @property
    def _is_host_number(self) -> bool:
        from_host = self._device is not None and self._device.type == "cpu"
        return self._is_single and (self._is_by_value or from_host)

    def _changing(self) -> "tensor":
        if self._is_frozen:
            raise RuntimeError(expected("changes before the graph is built", "one after", self))
        return self

    def _sizes(self, what: str, values: Iterable[int]) -> tuple[int, ...]:
        try:
            sizes = tuple(map(operator.index, values))
        except TypeError:
            raise TypeError(expected(f"{what} to be integers", repr(values), self)) from None
        if not all(0 <= size < 2**48 for size in sizes):
            raise ValueError(expected(f"{what} from 0 to 2^48 - 1", list(sizes), self))
        return sizes
