"""The nodes that work element by element."""

import math
from typing import Any

from torch_ext import dtypes
from torch_ext.dtypes import DataType
from torch_ext.graph._errors import expected
from torch_ext.graph._groups import Group, activation_of, has_own_clips
from torch_ext.graph._inference import aligned_dim
from torch_ext.graph._lowering import Lowering, pointwise_arguments
from torch_ext.graph._node import Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor

_FUSING = {"add": "add", "bias": "add", "mul": "multiply", "scale": "multiply"}
_ARITHMETIC = _FUSING | {"sub": "subtract", "div": "divide", "min": "least", "max": "greatest"}
_ARITHMETIC |= {"cmp_eq": "equal", "cmp_neq": "unequal", "cmp_gt": "greater", "cmp_ge": "at_least"}
_ARITHMETIC |= {
    "cmp_lt": "less",
    "cmp_le": "at_most",
    "logical_and": "both",
    "logical_or": "either",
}


class ElementwiseNodes(Nodes):
    def add(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        """The operands have the same rank and broadcast, or one is a single number."""
        return self._combine(Call("add", compute_data_type, name), {"a": a, "b": b})

    def sub(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("sub", compute_data_type, name), {"a": a, "b": b})

    def mul(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("mul", compute_data_type, name), {"a": a, "b": b})

    def div(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("div", compute_data_type, name), {"a": a, "b": b})

    def bias(
        self, input: tensor, bias: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        """As `add`, and a bias of one dimension lies along the channels."""
        return self._combine(Call("bias", compute_data_type, name), {"input": input, "bias": bias})

    def scale(
        self,
        input: tensor,
        scale: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """As `mul`, and likewise."""
        return self._combine(
            Call("scale", compute_data_type, name), {"input": input, "scale": scale}
        )

    def min(
        self,
        input0: tensor,
        input1: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("min", compute_data_type, name), {"input0": input0, "input1": input1}
        )

    def max(
        self,
        input0: tensor,
        input1: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("max", compute_data_type, name), {"input0": input0, "input1": input1}
        )

    def identity(
        self, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        """A copy, in the result's dtype and strides."""
        return self._combine(Call("identity", compute_data_type, name), {"input": input})

    def cmp_eq(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """1 where it holds and 0 elsewhere, as are the other comparisons and the logical nodes."""
        return self._combine(
            Call("cmp_eq", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def cmp_neq(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("cmp_neq", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def cmp_gt(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("cmp_gt", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def cmp_ge(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("cmp_ge", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def cmp_lt(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("cmp_lt", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def cmp_le(
        self,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("cmp_le", compute_data_type, name), {"input": input, "comparison": comparison}
        )

    def logical_and(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("logical_and", compute_data_type, name), {"a": a, "b": b})

    def logical_or(
        self, a: tensor, b: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("logical_or", compute_data_type, name), {"a": a, "b": b})

    def logical_not(
        self, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("logical_not", compute_data_type, name), {"input": input})

    def relu(
        self,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """Below `lower_clip`, which is 0 by default, it goes on from there at `negative_slope`."""
        return self._combine(
            Call("relu", compute_data_type, name),
            {"input": input},
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
        )

    def leaky_relu(
        self,
        input: tensor,
        negative_slope: float = 0.01,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self.relu(input, negative_slope, None, None, compute_data_type, name)

    def swish(
        self,
        input: tensor,
        swish_beta: float | None = None,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self._combine(
            Call("swish", compute_data_type, name), {"input": input}, swish_beta=swish_beta
        )

    def gelu(
        self, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("gelu", compute_data_type, name), {"input": input})

    def hardswish(
        self, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(Call("hardswish", compute_data_type, name), {"input": input})

    def relu_backward(
        self,
        loss: tensor,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """`loss` times the activation's slope at `input`, as are the other `_backward` nodes."""
        return self._combine(
            Call("relu_backward", compute_data_type, name),
            {"loss": loss, "input": input},
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
        )

    def leaky_relu_backward(
        self,
        loss: tensor,
        input: tensor,
        negative_slope: float = 0.01,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        return self.relu_backward(loss, input, negative_slope, None, None, compute_data_type, name)

    def swish_backward(
        self,
        loss: tensor,
        input: tensor,
        swish_beta: Any = None,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        if isinstance(swish_beta, DataType):  # cuDNN has these two the other way round
            beta = None if compute_data_type is DataType.NOT_SET else compute_data_type
            swish_beta, compute_data_type = beta, swish_beta
        return self._combine(
            Call("swish_backward", compute_data_type, name),
            {"loss": loss, "input": input},
            swish_beta=swish_beta,
        )

    def gelu_backward(
        self, loss: tensor, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(
            Call("gelu_backward", compute_data_type, name), {"loss": loss, "input": input}
        )

    def hardswish_backward(
        self, loss: tensor, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tensor:
        return self._combine(
            Call("hardswish_backward", compute_data_type, name), {"loss": loss, "input": input}
        )

    def _combine(self, call: Call, inputs: dict[str, tensor], **options: float | None) -> tensor:
        operator = _ACTIVATED if call.kind in _FUSING else _PLAIN
        return self._add(operator, call, inputs, options=options)[0]


def _infer(node: Node) -> list[Result]:
    operands = list(node.operands())
    largest = max(operands, key=lambda one: (math.prod(one.get_dim()), len(one.get_dim())))
    dims = [aligned_dim(node, operand, len(largest.get_dim())) for operand in operands]
    sizes = [set(column) - {1} for column in zip(*dims, strict=True)]
    if any(len(column) > 1 for column in sizes):
        raise ValueError(expected("dims that broadcast", [list(dim) for dim in dims], node))
    # A mask does not make a product boolean.
    types = (one.get_data_type() for one in (largest, *operands))
    fallback = next(
        (one for one in types if dtypes.torch_type(one).is_floating_point), DataType.BOOLEAN
    )
    return [Result(tuple(min(column, default=1) for column in sizes), largest, fallback=fallback)]


def _lower(lowering: Lowering, group: Group) -> None:
    node = group.main
    result = lowering.written(group.result or node.outputs[0])
    operands = []
    for operand in node.operands():
        view, dim = lowering.view(operand), aligned_dim(node, operand, len(result.dim))
        stride = view.stride if dim == view.dim else (sum(view.stride),) * len(dim)
        operands.append(view._replace(dim=dim, stride=stride))
    a, b = operands[0], operands[1] if len(operands) > 1 else None
    is_gradient = node.kind.endswith("_backward")
    if node.kind == "logical_not":
        arguments = pointwise_arguments(result, a, lowering.constant(0), "equal")
    elif has_own_clips(node):
        slope, low, high = map(node.options.get, ("negative_slope", "lower_clip", "upper_clip"))
        bounds = low or 0.0, math.inf if high is None else high
        clip = "clip_gradient" if is_gradient else "clip"
        arguments = pointwise_arguments(result, a, b, clip, (0, slope or 0.0), bounds)
    else:
        arithmetic = "gradient" if is_gradient else _ARITHMETIC.get(node.kind, "copy")
        arguments = pointwise_arguments(
            result, a, b, arithmetic, activation_of(group.activation or node)
        )
    lowering.call("_pointwise", *arguments)


_PLAIN = Operator(_infer, _lower, takes_integers=True)
_ACTIVATED = Operator(_infer, _lower, takes_activation=True, takes_integers=True)
