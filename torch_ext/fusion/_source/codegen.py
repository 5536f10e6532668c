"""Turns a graph into Python.

FX's own generator writes an in-place operator as `a += b`, which also rebinds `a` where it is a
number that another name still holds.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch.fx import Graph, Node


class Writer:
    """Writes a function. Its constants become defaults, so that like blocks share their code."""

    def __init__(self) -> None:
        self._constants: dict[int, tuple[str, object]] = {}

    def text_of(self, value: object) -> str:
        if isinstance(value, Node):
            return value.name
        if value is None or type(value) is bool:
            return repr(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.text_of, value))}]"
        if type(value) is tuple and _has_nodes(value):
            return f"({', '.join(map(self.text_of, value))},)"
        return self._constants.setdefault(id(value), (f"constant_{len(self._constants)}", value))[0]

    def function(self, name: str, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        named = dict(self._constants.values())
        text = "\n    ".join([f"def {name}({', '.join([parameters, *named])}):", *lines])
        return FunctionType(_compiled(text, name), globals(), name, tuple(named.values()))


@functools.lru_cache(maxsize=1024)
def _compiled(text: str, name: str) -> CodeType:
    """A copy for each block would be out of the processor's caches whenever it ran."""
    constants = compile(text, f"<torch_ext's {name}>", "exec").co_consts
    return next(one for one in constants if isinstance(one, CodeType))


def _has_nodes(value: object) -> bool:
    return any(map(_has_nodes, value)) if type(value) is tuple else isinstance(value, (Node, list))


def function_of(graph: Graph, inputs: Sequence[Node]) -> Callable[[list[object]], object]:
    """It takes the inputs' values out of their list, and lets go of each after its last reader."""
    writer = Writer()
    lines = [f"{writer.text_of(list(inputs))} = inputs", "inputs.clear()"]
    last_readers = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        arguments = [*map(writer.text_of, node.args)]
        arguments += (f"{name}={writer.text_of(value)}" for name, value in node.kwargs.items())
        if node.op == "output":
            lines.append(f"return {arguments[0]}")
        elif node.op != "placeholder":
            is_method = node.op == "call_method"
            callee = (
                f"{arguments.pop(0)}.{node.target}" if is_method else writer.text_of(node.target)
            )
            lines.append(f"{node} = " * bool(node.users) + f"{callee}({', '.join(arguments)})")
            lines += (f"del {one}" for one in node.all_input_nodes if last_readers[one] is node)
    return writer.function("fused_forward", "inputs", lines)
