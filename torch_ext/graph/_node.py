"""A node, and the record that says all about a kind of node."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch_ext.dtypes import DataType, library_type
from torch_ext.graph._errors import expected
from torch_ext.graph._tensor import tensor

if TYPE_CHECKING:
    from torch_ext.graph._groups import Group
    from torch_ext.graph._lowering import Lowering

Dim = tuple[int, ...]

NUMBERS = "epsilon", "momentum", "lr", "beta1", "beta2", "step"  # inputs of one element


class Result(NamedTuple):
    dim: Dim
    like: tensor  # whose order in memory it follows, and whose dtype it falls back on
    data_type: DataType = DataType.NOT_SET  # which wins over the graph's defaults
    fallback: DataType = DataType.NOT_SET  # for that of `like`
    is_last_in_cudnn: bool = False  # whatever its input's order
    is_row_major: bool = False  # likewise, here too


@dataclass(frozen=True)
class Operator:
    """`infer` checks a node and describes its results, and `lower` adds the steps that run it."""

    infer: Callable[["Node"], list[Result]]
    lower: Callable[["Lowering", "Group"], None]
    addend: Literal["channels", "image"] | None = None  # of a sum that its kernel can go on to
    takes_activation: bool = False  # likewise
    takes_integers: bool = False  # and booleans, which it can also give
    packs_booleans: bool = False  # in cuDNN, a graph that has it holds eight in a byte
    vectors: Sequence[
        str
    ] = ()  # the inputs that have a number a channel, unless they say otherwise


class Call(NamedTuple):
    """The method that was called, and the two arguments that all have."""

    kind: str
    compute_data_type: Any
    name: str


@dataclass(eq=False)
class Node:
    """A recorded call: `kind` names the method, and `inputs` and `options` are its arguments."""

    operator: Operator
    kind: str
    name: str
    inputs: dict[str, Any]  # tensors, and lists of them
    options: dict[str, Any]
    compute: DataType
    outputs: list[tensor]

    def operands(self) -> Iterator[tensor]:
        for value in self.inputs.values():
            yield from value if isinstance(value, list) else [value]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.kind})"


class Nodes:
    """The base of the classes that hold each operator's methods."""

    def _append(self, node: Node) -> None:
        raise NotImplementedError

    def _name_for(self, kind: str) -> str:
        raise NotImplementedError

    def _add(
        self,
        operator: Operator,
        call: Call,
        inputs: dict[str, Any],
        numbers: dict[str, Any] | None = None,
        options: dict[str, Any] | None = None,
        results: Sequence[str] = ("OUT_0",),
    ) -> tuple[tensor, ...]:
        """`numbers` are the arguments that may be tensors of one element."""
        name = str(call.name or self._name_for(call.kind))
        compute = library_type(call.compute_data_type or DataType.NOT_SET)
        outputs = [tensor().set_name(f"{name}::{result}") for result in results]
        node = Node(operator, call.kind, name, dict(inputs), {}, compute, outputs)
        for key, value in inputs.items():
            for one in value if call.kind == "adamw" else [value]:
                if not isinstance(one, tensor):
                    got = type(one).__name__
                    raise TypeError(expected(f"{key} to be a graph's tensor", got, node))
        for key, value in (numbers or {}).items():
            if isinstance(value, tensor):
                node.inputs[key] = value
            elif hasattr(value, "__float__"):
                node.options[key] = float(value)
            else:
                raise TypeError(expected(f"{key} to be a number or a tensor", repr(value), node))
        node.options |= {key: _plain(node, key, value) for key, value in (options or {}).items()}
        for output in outputs:
            output._is_result = True
        self._append(node)
        return tuple(outputs)


def _plain(node: Node, key: str, value: Any) -> Any:
    """A copy in the types that JSON has."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(node, key, one) for one in value]
    if not hasattr(value, "item"):
        raise TypeError(expected(f"{key} in plain numbers", repr(value), node))
    return _plain(node, key, value.tolist())
