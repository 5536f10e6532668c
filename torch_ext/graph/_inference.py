"""Checks that a node's tensors fit together, and infers what was not declared of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_ext import dtypes
from torch_ext._ops import avg_pool_geometry
from torch_ext._ops.arguments import integers
from torch_ext.dtypes import DataType, Layout
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._nodes import Node
from torch_ext.graph._tensor import tensor

Dim = tuple[int, ...]

NUMBERS = "epsilon", "momentum", "lr", "beta1", "beta2", "step"
_VECTORS = "scale", "bias", "mean", "inv_variance", "in_running_mean", "in_running_var"


class Defaults(NamedTuple):
    io: DataType
    intermediate: DataType


class _Result(NamedTuple):
    dim: Dim
    like: tensor  # whose order in memory it follows, and whose dtype it falls back on
    data_type: DataType = DataType.NOT_SET  # which wins over the graph's defaults


def infer(node: Node, defaults: Defaults) -> None:
    for key, value in node.inputs.items():
        for operand in value if isinstance(value, list) else [value]:
            if not operand._is_result:
                _complete_input(node, key, operand, defaults)
        if key in NUMBERS and not value._is_single:
            raise ValueError(expected(f"{key} of one element", f"dim {value.get_dim()}", node))
    for output, result in zip(node.outputs, _RULES.get(node.kind, _pointwise)(node), strict=True):
        if output._declared.dim not in (None, result.dim):
            got = list(output._declared.dim or ())
            raise ValueError(expected(f"{output} of dim {list(result.dim)}", got, node))
        if output._value is not None:
            raise ValueError(expected(f"no value for {output}, a result", output._value, node))
        default = defaults.io if output._is_output else defaults.intermediate
        output._inferred.dim = result.dim
        output._inferred.stride = dense_like(result.like, result.dim)
        output._inferred.data_type = _first(result.data_type, default, result.like.get_data_type())
        _expect_strides(output)


def dense_like(model: tensor, dim: Sequence[int]) -> Dim:
    """Dense strides for `dim`, with the dimensions in the order that they have in `model`."""
    sizes, strides = model.get_dim(), model.get_stride()
    layout = dtypes._layout_of(sizes, strides) if len(sizes) == len(dim) else Layout.ROW_MAJOR
    order = dtypes._order(layout, len(dim))
    if layout is Layout.STRIDED and 0 not in strides:
        order.sort(key=lambda d: -strides[d])
    return dtypes._dense_strides(dim, order)


def window_of(node: Node) -> Dim:
    """A convolution's options, as the kernel ops take them."""
    rank = len(next(node.operands()).get_dim())
    if rank not in (3, 4):
        raise GraphNotSupportedError(expected("tensors of 3 or 4 dimensions", rank, node))
    before, after, stride, dilation = (
        integers(f"graph: {node}", key, node.options[key], rank - 2)
        for key in ("pre_padding", "post_padding", "stride", "dilation")
    )
    if min(*stride, *dilation) < 1 or min(*before, *after) < 0:
        what = "a positive stride and dilation, and no negative padding"
        raise ValueError(expected(what, node.options, node))
    pads = (pad for pair in zip(before, after, strict=True) for pad in pair)
    return (*stride, *pads, *dilation)


def pooling_of(node: Node) -> avg_pool_geometry.Geometry:
    dim = node.inputs["input"].get_dim()
    if len(dim) not in (3, 4):
        raise GraphNotSupportedError(expected("input of 3 or 4 dimensions", dim, node))
    keys = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
    try:
        return avg_pool_geometry.geometry(
            f"avg_pool{len(dim) - 2}d", dim, *map(node.options.get, keys)
        )
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"torch_ext.graph: {node}: {str(error).partition(': ')[2]}") from None


def aligned_dim(node: Node, operand: tensor, rank: int) -> Dim:
    """A pointwise operand's dim in the result's rank."""
    dim = tuple(operand.get_dim())
    if len(dim) == rank:
        return dim
    if operand._is_single:
        return (1,) * rank
    if len(dim) == 1 and operand is node.inputs.get("bias"):
        return (1, *dim, *(1,) * (rank - 2))
    raise ValueError(expected(f"{operand} of {rank} dimensions", list(dim), node))


def _first(*choices: DataType) -> DataType:
    return next((one for one in choices if one is not DataType.NOT_SET), DataType.NOT_SET)


def _complete_input(node: Node, key: str, operand: tensor, defaults: Defaults) -> None:
    inferred = operand._inferred
    inferred.data_type = defaults.io
    if operand._value is not None:
        inferred.dim, inferred.data_type = (1,), _first(defaults.io, DataType.DOUBLE)
    elif key in _VECTORS and node.kind.startswith("batchnorm"):
        image = node.inputs["input"]
        inferred.dim = _per_channel(image)
        inferred.data_type = _first(defaults.io, _accumulator(image))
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


def _expect_dim(node: Node, key: str, operand: tensor, dim: Sequence[int]) -> None:
    if operand.get_dim() != list(dim):
        raise ValueError(expected(f"{key} of dim {list(dim)}", operand.get_dim(), node))


def _per_channel(image: tensor) -> Dim:
    return tuple(size if d == 1 else 1 for d, size in enumerate(image.get_dim()))


def _accumulator(image: tensor) -> DataType:
    return DataType.DOUBLE if image.get_data_type() is DataType.DOUBLE else DataType.FLOAT


def _pointwise(node: Node) -> list[_Result]:
    operands = list(node.operands())
    largest = max(operands, key=lambda one: (math.prod(one.get_dim()), len(one.get_dim())))
    dims = [aligned_dim(node, operand, len(largest.get_dim())) for operand in operands]
    sizes = [set(column) - {1} for column in zip(*dims, strict=True)]
    if any(len(column) > 1 for column in sizes):
        raise ValueError(expected("dims that broadcast", [list(dim) for dim in dims], node))
    return [_Result(tuple(min(column, default=1) for column in sizes), largest)]


def _norm(node: Node) -> list[_Result]:
    image, scale = node.inputs["input"], node.inputs["scale"]
    dim, vector = tuple(image.get_dim()), _per_channel(image)
    if len(dim) < 2:
        raise ValueError(expected("input of dim [N, C, ...]", list(dim), node))
    for key, operand in node.inputs.items():
        if key in _VECTORS and operand.get_dim() != [dim[1]]:
            _expect_dim(node, key, operand, vector)
    results = [_Result(dim, image)]
    if node.kind == "batchnorm_backward":
        _expect_dim(node, "grad", node.inputs["grad"], dim)
        return results + [_Result(vector, scale, scale.get_data_type())] * 2
    if node.kind == "batchnorm":
        if math.prod(dim) <= dim[1]:
            raise ValueError(expected("more than 1 value a channel", f"dim {list(dim)}", node))
        running = [node.inputs[key] for key in _VECTORS[-2:] if key in node.inputs]
        results += [_Result(vector, scale, _accumulator(image))] * 2
        results += [_Result(vector, old, old.get_data_type()) for old in running]
    return results


def _axes(node: Node) -> list[tuple[int, int, int, int]]:
    """Each axis's dimension, stride, padding of both sides together, and dilation."""
    window = window_of(node)
    count = len(window) // 4
    if len({len(operand.get_dim()) for operand in node.operands()}) > 1:
        got = [operand.get_dim() for operand in node.operands()]
        raise ValueError(expected("tensors of one rank", got, node))
    return [
        (2 + d, window[d], sum(window[count + 2 * d :][:2]), window[3 * count + d])
        for d in range(count)
    ]


def _convolved(node: Node, image: Sequence[int], weight: Sequence[int]) -> Dim:
    got = f"image {list(image)} and weight {list(weight)}"
    if len(image) != len(weight):
        raise ValueError(expected("tensors of one rank", got, node))
    if weight[1] != 1 or image[1] == 0 or weight[0] % image[1]:
        what = "a depthwise weight, [a multiple of the image's channels, 1, ...]"
        raise GraphNotSupportedError(expected(what, got, node))
    sizes = [
        (image[d] + pad - dilation * (weight[d] - 1) - 1) // stride + 1
        for d, stride, pad, dilation in _axes(node)
    ]
    if min(sizes) < 1:
        raise ValueError(expected("a filter that fits the padded image", got, node))
    return (image[0], weight[0], *sizes)


def _declared_or(node: Node, guess: Dim) -> Dim:
    if (declared := node.outputs[0]._declared.dim) is not None:
        return declared
    if any(stride > 1 for _, stride, _, _ in _axes(node)):
        what = "set_dim on its result, since several sizes fit a stride above 1"
        raise ValueError(expected(what, "none", node))
    if min(guess[1:]) < 1:
        raise ValueError(expected("sizes that leave a result", f"dim {list(guess)}", node))
    return guess


def _conv_fprop(node: Node) -> list[_Result]:
    image, weight = node.operands()
    _axes(node)
    return [_Result(_convolved(node, image.get_dim(), weight.get_dim()), image)]


def _conv_dgrad(node: Node) -> list[_Result]:
    loss, weight = (operand.get_dim() for operand in node.operands())
    sizes = (loss[d] - pad + dilation * (weight[d] - 1) for d, _, pad, dilation in _axes(node))
    image = _declared_or(node, (*loss[:2], *sizes))
    _expect_dim(node, "loss", node.inputs["loss"], _convolved(node, image, weight))
    return [_Result(image, node.inputs["loss"])]


def _conv_wgrad(node: Node) -> list[_Result]:
    image, loss = (operand.get_dim() for operand in node.operands())
    sizes = [(image[d] + pad - loss[d]) // dilation + 1 for d, _, pad, dilation in _axes(node)]
    weight = _declared_or(node, (loss[1], 1, *sizes))
    _expect_dim(node, "loss", node.inputs["loss"], _convolved(node, image, weight))
    return [_Result(weight, node.inputs["image"])]


def _adamw(node: Node) -> list[_Result]:
    params = node.inputs["params"]
    if not params:
        raise ValueError(expected("one parameter or more", "none", node))
    for key, tensors in node.inputs.items():
        if key in NUMBERS:
            continue
        if len(tensors) != len(params):
            raise ValueError(expected(f"{len(params)} tensors in {key}", len(tensors), node))
        for one, param in zip(tensors, params, strict=True):
            _expect_dim(node, key, one, param.get_dim())
            if key != "grads" and (one._is_result or one._value is not None):
                raise ValueError(expected(f"{key} in the caller's buffers", one, node))
    step = node.options.get("step", node.inputs["step"]._value if "step" in node.inputs else None)
    if step is not None and not step >= 1:
        raise ValueError(expected("step of 1 or more", step, node))
    return []


_RULES: dict[str, Callable[[Node], list[_Result]]] = {
    "adamw": _adamw,
    "avg_pool": lambda node: [_Result(pooling_of(node).shape, node.inputs["input"])],
    "batchnorm": _norm,
    "batchnorm_backward": _norm,
    "batchnorm_inference": _norm,
    "conv_dgrad": _conv_dgrad,
    "conv_fprop": _conv_fprop,
    "conv_wgrad": _conv_wgrad,
}
