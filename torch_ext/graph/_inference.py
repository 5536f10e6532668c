"""Checks that a node's tensors fit together, and infers what was not declared of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_ext import dtypes
from torch_ext.dtypes import DataType, Layout
from torch_ext.graph._errors import expected
from torch_ext.graph._node import NUMBERS, Dim, Node
from torch_ext.graph._tensor import tensor


class Defaults(NamedTuple):
    io: DataType
    intermediate: DataType


def infer(node: Node, defaults: Defaults) -> None:
    for key, value in node.inputs.items():
        for operand in value if isinstance(value, list) else [value]:
            if not operand._is_result:
                _complete_input(node, key, operand, defaults)
        if key in NUMBERS and not value._is_single:
            raise ValueError(expected(f"{key} of one element", f"dim {value.get_dim()}", node))
    for output, result in zip(node.outputs, node.operator.infer(node), strict=True):
        if output._declared.dim not in (None, result.dim):
            got = list(output._declared.dim or ())
            raise ValueError(expected(f"{output} of dim {list(result.dim)}", got, node))
        if output._value is not None:
            raise ValueError(expected(f"no value for {output}, a result", output._value, node))
        default = defaults.io if output._is_output else defaults.intermediate
        output._inferred.dim = result.dim
        model = tensor() if result.is_row_major else result.like
        output._inferred.stride = dense_like(model, result.dim)
        output._inferred.is_last_in_cudnn = result.is_last_in_cudnn or model._has_either_layout
        output._inferred.data_type = _first(
            result.data_type, default, result.fallback, result.like.get_data_type()
        )
        _expect_strides(output)


def dense_like(model: tensor, dim: Sequence[int]) -> Dim:
    """Dense strides for `dim`, with the dimensions in the order that they have in `model`."""
    sizes, strides = model.get_dim(), model.get_stride()
    layout = dtypes._layout_of(sizes, strides) if len(sizes) == len(dim) else Layout.ROW_MAJOR
    order = dtypes._order(layout, len(dim))
    if layout is Layout.STRIDED and 0 not in strides:
        order.sort(key=lambda d: -strides[d])
    return dtypes._dense_strides(dim, order)


def aligned_dim(node: Node, operand: tensor, rank: int) -> Dim:
    """A pointwise operand's dim in the result's rank."""
    dim = tuple(operand.get_dim())
    if len(dim) == rank:
        return dim
    if operand._is_single:
        return (1,) * rank
    if len(dim) == 1 and operand is node.inputs.get(node.kind):  # a bias or a scale
        return (1, *dim, *(1,) * (rank - 2))
    raise ValueError(expected(f"{operand} of {rank} dimensions", list(dim), node))


def _first(*choices: DataType) -> DataType:
    return next((one for one in choices if one is not DataType.NOT_SET), DataType.NOT_SET)


def _complete_input(node: Node, key: str, operand: tensor, defaults: Defaults) -> None:
    if operand.get_is_virtual():
        raise ValueError(expected(f"a node that makes {operand}, which is virtual", "none", node))
    inferred = operand._inferred
    inferred.data_type = defaults.io
    if operand._value is not None:
        inferred.dim, inferred.data_type = (1,), _first(defaults.io, DataType.DOUBLE)
    elif key in node.operator.vectors:
        image = node.inputs["input"]
        inferred.dim = per_channel(image)
        inferred.data_type = _first(defaults.io, accumulator_of(image))
    dim = operand._dim
    if dim is None or operand.get_data_type() is DataType.NOT_SET:
        what = f"{key} to have a dim, and a data_type or the graph's io_data_type"
        raise ValueError(expected(what, repr(operand), node))
    if (operand._value is not None or operand._is_by_value) and not operand._is_single:
        raise ValueError(expected("one element to pass by value", f"dim {list(dim)}", operand))
    inferred.stride = dtypes._dense_strides(dim, range(len(dim)))
    _expect_strides(operand)


def _expect_strides(one: tensor) -> None:
    dim, stride = one.get_dim(), one.get_stride()
    if len(dim) != len(stride):
        raise ValueError(expected(f"a stride for each of dim {dim}", stride, one))
    if max(math.prod(dim), sum(a * b for a, b in zip(dim, stride, strict=True))) >= 2**40:
        raise ValueError(expected("a span of under 2^40 elements", repr(one), one))


def expect_dim(node: Node, key: str, operand: tensor, dim: Sequence[int]) -> None:
    if operand.get_dim() != list(dim):
        raise ValueError(expected(f"{key} of dim {list(dim)}", operand.get_dim(), node))


def per_channel(image: tensor) -> Dim:
    return tuple(size if d == 1 else 1 for d, size in enumerate(image.get_dim()))


def accumulator_of(image: tensor) -> DataType:
    return DataType.DOUBLE if image.get_data_type() is DataType.DOUBLE else DataType.FLOAT
