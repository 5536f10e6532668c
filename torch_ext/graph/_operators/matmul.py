"""The matrix product's node, on PyTorch's kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext.dtypes import DataType
from torch_ext.graph import _memory
from torch_ext.graph._errors import expected
from torch_ext.graph._groups import Group
from torch_ext.graph._lowering import Lowering, copy_into
from torch_ext.graph._node import Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor


class MatmulNodes(Nodes):
    def matmul(
        self,
        A: tensor,
        B: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        padding: float = 0.0,
        name: str = "",
    ) -> tensor:
        """Of [..., M, K] and [..., K, N], whose leading dims broadcast. `padding` is for
        ragged tensors, so it has no effect."""
        call = Call("matmul", compute_data_type, name)
        return self._add(_MATMUL, call, {"A": A, "B": B}, results=["C"])[0]


def _infer(node: Node) -> list[Result]:
    a, b = (operand.get_dim() for operand in node.operands())
    fits = len(a) == len(b) >= 2 and a[-1] == b[-2]
    if not (
        fits and all(1 in pair or len(set(pair)) == 1 for pair in zip(a[:-2], b[:-2], strict=True))
    ):
        raise ValueError(expected("A of [..., M, K] and B of [..., K, N]", f"{a} and {b}", node))
    dim = (*torch.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    return [Result(dim, node.inputs["A"], is_row_major=True)]


def _lower(lowering: Lowering, group: Group) -> None:
    operands, result = [*group.main.operands()], group.main.outputs[0]
    # cuBLAS can widen as it writes, so 16-bit operands stay on tensor cores.
    widens = lowering.is_on_gpu and result.get_data_type() is DataType.FLOAT
    lowering.compute_in(operands if widens else [*operands, result], [])
    lowering.call_allocating(
        "PyTorch's matmul", _multiply, *map(lowering.image, operands), lowering.written(result)
    )


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.itemsize < out.itemsize:
        batch = out.shape[:-2]
        a, b = (
            one.expand(*batch, -1, -1).reshape(math.prod(batch), *one.shape[-2:]) for one in (a, b)
        )
        copy_into(out, torch.bmm(a, b, out_dtype=out.dtype).view(out.shape))
    elif (
        a.dtype is out.dtype and out.is_contiguous() and not (_overlap(out, a) or _overlap(out, b))
    ):
        torch.matmul(a, b, out=out)
    else:
        copy_into(out, a @ b)


def _overlap(a: Tensor, b: Tensor) -> bool:
    before, after = (_memory.span_bytes(one.shape, one.stride(), one.dtype) for one in (a, b))
    return -before < a.data_ptr() - b.data_ptr() < after


_MATMUL = Operator(_infer, _lower)
