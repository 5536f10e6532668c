"""Reads a module's `forward`, and those of its children, into one FX graph, without running them.

This is a partial evaluator for plain Python. It settles branches and loops by the module's
settings, each of which becomes a guard. Whatever else a call does stays a call, in its order.

The guards are checked before the graph runs, so they speak only for as long as no unknown code has
run. After such code, the graph ends with the current statement. The statements that remain are read
once they are reached, with guards of their own. A statement that cannot be read runs as Python.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, Protocol

import torch
from torch.fx import Graph, Node
from torch.nn import Module

from torch_ext.fusion._source import effects, syntax
from torch_ext.fusion._source.frame import Frame, Rest
from torch_ext.fusion._source.guards import Guards, Method, is_known
from torch_ext.fusion._source.syntax import Body, UnreadableError

_DEEPEST = 32


def call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    return function(*arguments, **keywords)


class Client(Protocol):
    """What the reader leaves to its user."""

    def read_layer(self, reader: "Reader", layer: Node, input: object) -> object:
        """The result of a layer that is read in a way of its own, or else None."""

    def forward_of(self, reader: "Reader", kind: type) -> object: ...

    def folds_arguments(self, function: object) -> bool:
        """Whether the function's calls matter, and should show their options as constants."""

    def call_apart(self, function: Callable[..., object]) -> Callable[..., object]:
        """Stands in for a method that cannot be part of its caller's graph."""


class Reader:
    """Each node's meta has "scope", the module calls that it lies in, outermost first."""

    def __init__(self, client: Client) -> None:
        self.graph, self.client = Graph(), client
        self.guards = Guards(self.graph)
        self.is_stale = False  # unknown code has run, so the guards no longer speak
        self._scope: list[Node] = []
        self._depth = 0

    def read(self, body: Body, names: Mapping[str, object]) -> Rest | None:
        """The graph returns the body's result, or else the values of the locals of the rest."""
        frame = Frame(self, body, self.guards.locals(names))
        result = frame.run()
        if not isinstance(result, Rest):
            self.graph.output(self.argument(result))
            return None
        self.graph.output(self.argument([frame.names[name] for name in result.names]))
        return result

    def emit(self, target: Any, /, *arguments: object, **keywords: object) -> Node:
        """A call of known code. It stays so unless an argument brings code of its own."""
        is_plain = self.is_plain((*arguments, *keywords.values()))
        return (self.emit_layer if is_plain else self.emit_unknown)(target, *arguments, **keywords)

    def emit_unknown(self, target: Any, /, *arguments: object, **keywords: object) -> Node:
        node = self.emit_layer(target, *arguments, **keywords)
        self.is_stale, node.meta["is_plain"] = True, False
        return node

    def emit_layer(self, target: Any, /, *arguments: object, **keywords: object) -> Node:
        """A call that the caller vouches for, arguments and all."""
        named = {name: self.argument(value) for name, value in keywords.items()}
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, self.argument(arguments), named)
        node.meta.update(scope=tuple(self._scope), is_plain=True)
        return node

    def argument(self, value: Any) -> Any:
        """What stands for a value in a node's arguments."""
        if isinstance(value, Method):
            return self.emit_layer(functools.partial(MethodType, value.function), value.owner)
        return type(value)(map(self.argument, value)) if type(value) in (tuple, list) else value

    def is_plain(self, value: object) -> bool:
        if type(value) is tuple:
            return all(map(self.is_plain, value))
        if isinstance(value, Node) and value.meta["is_plain"]:
            return True
        return effects.is_constant(self.folded(value))  # such as a setting that is a tuple

    def call(
        self, callee: Any, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        if isinstance(callee, Method) and not self.is_stale:
            with contextlib.suppress(UnreadableError), self.attempt():
                return self._inline(callee.function, [callee.owner, *arguments], keywords)
            apart = self.client.call_apart(callee.function)
            return self.emit_unknown(apart, callee.owner, *arguments, **keywords)
        if is_known(callee) and not self.is_stale:
            if isinstance(callee.meta["value"], Module):
                return self._call_module(callee, arguments, keywords)
            if effects.is_known_function(callee.meta["value"]):
                function = self.guards.value_of(callee)
                if self.client.folds_arguments(function):
                    arguments = [*arguments[:1], *map(self.folded, arguments[1:])]
                    keywords = {name: self.folded(value) for name, value in keywords.items()}
                return self.emit(function, *arguments, **keywords)
        return self.emit_unknown(call, callee, *arguments, **keywords)

    def folded(self, value: Any) -> Any:
        """The constant that a value stands for, if it is known; or else the value."""
        if type(value) is tuple:
            return tuple(map(self.folded, value))
        is_constant = is_known(value) and effects.is_constant(value.meta["value"])
        return self.guards.value_of(value) if is_constant else value

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back what was emitted, if something turns out to be unreadable."""
        last, was_stale = next(iter(reversed(self.graph.nodes)), None), self.is_stale
        try:
            yield
        except UnreadableError:
            for node in reversed(self.graph.nodes):
                if node is last or node.op == "placeholder":
                    break
                self.graph.erase_node(node)
            self.is_stale = was_stale
            raise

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
        ):
            raise UnreadableError("its call does more than its forward")
        is_plain = self.is_plain((*arguments, *keywords.values()))
        if is_plain and len(arguments) == 1 and not keywords:
            result = self.client.read_layer(self, module, arguments[0])
            if result is not None:
                return result
        return self._inline(
            self.client.forward_of(self, type(layer)), [module, *arguments], keywords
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
