"""Reads a module's `forward`, and those of its children, into one FX graph, without running them.

This is a partial evaluator for plain Python. It settles branches and loops by the module's
settings, each of which becomes a guard. Whatever else a call does stays a call, in its order.

The guards are checked before the graph runs, so they speak only for as long as no unknown code has
run. After such code, the graph ends with the current statement. The statements that remain are read
once they are reached, with guards of their own. A statement that cannot be read runs as Python.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, Protocol

import torch
from torch.fx import Node
from torch.nn import Module

from torch_ext.fusion._source import effects, syntax
from torch_ext.fusion._source.builder import Builder
from torch_ext.fusion._source.frame import Frame, Rest
from torch_ext.fusion._source.guards import Method, is_known
from torch_ext.fusion._source.syntax import Body, UnreadableError

_DEEPEST = 32


def call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    return function(*arguments, **keywords)


class Client(Protocol):
    """What the reader leaves to its user. The first two give None for what the reader should do."""

    def read_layer(self, reader: Builder, layer: Node, input: object) -> object: ...

    def read_call(
        self,
        reader: Builder,
        callee: Node,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> object: ...

    def must_call(self, module: Module) -> bool:
        """Whether the client has made its call do more than its `forward`."""

    def call_apart(self, function: FunctionType) -> Callable[..., object]:
        """Stands in for a method that cannot be part of its caller's graph."""


class Reader(Builder):
    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client, self._depth = client, 0

    def read(self, body: Body, names: Mapping[str, object]) -> Rest | None:
        """The graph returns the body's result, or else the values of the locals of the rest."""
        frame = Frame(self, body, self.guards.locals(names))
        result = frame.run()
        if not isinstance(result, Rest):
            self.graph.output(self.argument(result))
            return None
        self.graph.output(self.argument([frame.names[name] for name in result.names]))
        return result

    def call(
        self, callee: Any, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        if isinstance(callee, Method) and not self.is_stale:
            with contextlib.suppress(UnreadableError), self.attempt():
                return self._inline(callee.function, [callee.owner, *arguments], keywords)
            apart = self.client.call_apart(callee.function)  # type: ignore[arg-type]
            return self.emit_unknown(apart, callee.owner, *arguments, **keywords)
        if is_known(callee) and not self.is_stale:
            if isinstance(callee.meta["value"], Module):
                return self._call_module(callee, arguments, keywords)
            if (result := self.client.read_call(self, callee, arguments, keywords)) is not None:
                return result
            if effects.is_known_function(callee.meta["value"]):
                return self.emit(self.guards.value_of(callee), *arguments, **keywords)
            if type(callee.meta["value"]) is FunctionType:
                with contextlib.suppress(UnreadableError), self.attempt():
                    result = self._inline(callee.meta["value"], arguments, keywords)
                    self.guards.code_of(self.guards.value_of(callee))
                    return result
        return self.emit_unknown(call, callee, *arguments, **keywords)

    def _call_module(
        self, module: Node, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        self._scope.append(module)
        try:
            with contextlib.suppress(UnreadableError), self.attempt():
                return self._read_module(module, arguments, keywords)
            return self.emit_unknown(call, module, *arguments, **keywords)
        finally:
            self._scope.pop()

    def _read_module(
        self, module: Node, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        layer = module.meta["value"]
        if (
            isinstance(layer, torch.jit.ScriptModule)
            or self.guards.of_class(type(layer), "__call__") is not Module.__call__
            or self.guards.is_watched(module)
            or self.client.must_call(layer)
        ):
            raise UnreadableError("its call does more than its forward")
        is_plain = self.is_plain((*arguments, *keywords.values()))
        if is_plain and len(arguments) == 1 and not keywords:
            result = self.client.read_layer(self, module, arguments[0])
            if result is not None:
                return result
        return self._inline(
            self.guards.of_class(type(layer), "forward"), [module, *arguments], keywords
        )

    def _inline(
        self, function: Any, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        body = syntax.body_of(function)
        if body.code.co_flags & inspect.CO_VARKEYWORDS or self._depth == _DEEPEST:
            raise UnreadableError("it takes any keywords, or lies too deep")
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
        except TypeError:
            raise UnreadableError("the real call will say what is wrong with it") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        if len(bound.arguments) > len(given):
            self.guards.defaults(function)
        names = {
            name: value if name in given or effects.is_constant(value) else self.guards.held(value)
            for name, value in bound.arguments.items()
        }
        self._depth += 1
        try:
            result = Frame(self, body, names).run()
        finally:
            self._depth -= 1
        if isinstance(result, Rest):
            raise UnreadableError("it needs more than one graph")
        return result
