"""Average pooling's node."""

from typing import Any

from torch_ext._ops import avg_pool_geometry
from torch_ext._ops.arguments import Size
from torch_ext.dtypes import DataType
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._groups import Group
from torch_ext.graph._lowering import Lowering
from torch_ext.graph._node import Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor


class PoolingNodes(Nodes):
    def avg_pool(
        self,
        input: tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """`avg_pool1d` of (N, C, L) or `avg_pool2d` of (N, C, H, W)."""
        options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        options |= {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        options["divisor_override"] = divisor_override
        return self._add(
            _POOL,
            Call("avg_pool", compute_data_type, name),
            {"input": input},
            options=options,
            results=["Y"],
        )[0]


def _geometry_of(node: Node) -> avg_pool_geometry.Geometry:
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


def _infer(node: Node) -> list[Result]:
    return [Result(_geometry_of(node).shape, node.inputs["input"])]


def _lower(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    lowering.compute_in([inputs["input"], group.result], [])
    images = lowering.image(inputs["input"]), lowering.image(group.result, written=True)
    lowering.call("_pool", *images, _geometry_of(group.main).window, False)


_POOL = Operator(_infer, _lower)
