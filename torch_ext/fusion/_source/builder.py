"""The graph that the reader fills, and what is known of its nodes."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

from torch.fx import Graph, Node

from torch_ext.fusion._source import effects
from torch_ext.fusion._source.guards import COMPUTED, MISSING, Guards, Method, is_known
from torch_ext.fusion._source.syntax import UnreadableError


class Builder(abc.ABC):
    """A value is a constant, a node, a Method or a tuple of values.

    Each node's meta has "is_plain", and "scope": the module calls that it lies in, outermost first.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.guards = Guards(self.graph)
        self.is_stale = False  # unknown code has run, so the guards no longer speak
        self._scope: list[Node] = []

    @abc.abstractmethod
    def call(
        self, callee: object, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object: ...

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
            return self.emit_layer(MethodType, self.guards.held(value.function), value.owner)
        return type(value)(map(self.argument, value)) if type(value) in (tuple, list) else value

    def is_plain(self, value: object) -> bool:
        if type(value) is tuple:
            return all(map(self.is_plain, value))
        if isinstance(value, Node) and value.meta["is_plain"]:
            return True
        return effects.is_constant(self.folded(value))  # such as a setting that is a tuple

    def folded(self, value: Any) -> Any:
        """The constant that a value stands for, if it is known; or else the value."""
        if type(value) is tuple:
            return tuple(map(self.folded, value))
        is_constant = is_known(value) and effects.is_constant(value.meta["value"])
        return self.guards.value_of(value) if is_constant else value

    def attribute(self, owner: Any, name: str, default: object = MISSING) -> object:
        defaults = () if default is MISSING else (default,)
        if self.is_plain(owner) and effects.is_known_method(name):
            return self.emit(getattr, owner, name, *defaults)
        is_settled = is_known(owner) and not (self.is_stale or owner.meta["is_plain"])
        found = self.guards.attribute(owner, name) if is_settled else COMPUTED
        if found is MISSING and defaults:
            return default
        if found is MISSING or found is COMPUTED:
            return self.emit_unknown(getattr, owner, name, *defaults)
        return found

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
