"""Reads a module's `forward`, and those of its children, into one FX graph, without running them.

This is a partial evaluator for plain Python: assignments to locals, calls, arithmetic, branches on
the module's settings and loops over its children. Settings become guards. Whatever else a call
does stays a call, in its place and order. A `forward` with any other statement is not read, and
its module is called as it is. Unlike tracing, this cannot miss a side effect.
"""

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn import Module

from torch_ext.fusion import patterns, source
from torch_ext.fusion.guards import MISSING, Guards, Place, can_skip

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"}
_COMPARISONS = {ast.Is: "is_", ast.IsNot: "is_not", ast.Eq: "eq", ast.NotEq: "ne"}
_COMPARISONS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_CONTAINERS = torch.nn.Sequential, torch.nn.ModuleList
_DEEPEST = 32


class UnreadableError(Exception):
    pass


class _Held(NamedTuple):
    """An attribute of a module that is neither a module nor a constant, such as a parameter."""

    place: Place
    path: str


class _Global(NamedTuple):
    value: Any


class _Return(NamedTuple):
    value: Any


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


class Reader:
    """Builds `graph`, whose arguments are the input, the guards' modules and `constants`.

    Each node's meta has "scope", the module calls that it lies in, outermost first. A call of a
    module has "place" too. `special(reader, place, input)` may read a module in a way of its own.
    """

    def __init__(self, special: Callable[["Reader", Place, Any], Any], sees_hooks: bool) -> None:
        self.graph, self.guards = Graph(), Guards()
        self.constants: list[Any] = []
        self._special, self._sees_hooks = special, sees_hooks
        self._scope: list[Place] = []
        self._input, self._modules, self._constants = map(
            self.graph.placeholder, ("input", "modules", "constants")
        )

    def read(self, root: Module, stock_class: type) -> None:
        forward = self.guards.name(stock_class, "forward")
        self.graph.output(self._argument(self._run(forward, Place(0, root), [self._input], {})))
        self.guards.seal(root)

    def is_quiet(self, module: Module) -> bool:
        return can_skip(module) or (not self._sees_hooks and "forward" not in vars(module))

    def emit(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        named = {name: self._argument(value) for name, value in keywords.items()}
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, self._argument(arguments), named)
        node.meta["scope"] = tuple(self._scope)
        return node

    def call_module(self, place: Place, *arguments: Any, **keywords: Any) -> Any:
        if len(self._scope) > _DEEPEST:
            raise UnreadableError
        self._scope.append(Place(*place))  # a new object, which stands for this one call
        try:
            is_scripted = isinstance(place.module, torch.jit.ScriptModule)
            is_plain = type(place.module).__call__ is Module.__call__ and not is_scripted
            if is_plain and self.is_quiet(place.module):
                result = self._attempt(self._inline, place, arguments, keywords)
                if result is not MISSING:
                    return result
            node = self.emit(call, place, *arguments, **keywords)
            node.meta["place"] = place
            return node
        finally:
            self._scope.pop()

    def _inline(self, place: Place, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        is_simple = len(arguments) == 1 and not keywords
        if is_simple and (result := self._special(self, place, arguments[0])) is not None:
            return result
        kind: Any = type(place.module)
        forward = self.guards.name(kind, "forward")
        if stock_class := getattr(forward, "stock_class", None):
            forward = self.guards.name(stock_class, "forward")
        if not place.module._modules and place.module._parameters:
            raise UnreadableError
        before = len(self.graph.nodes)
        result = self._run(forward, place, arguments, keywords)
        # A layer without children is worth reading only if it is nothing, or an activation.
        added = len(self.graph.nodes) - before
        is_activation = added == 1 and isinstance(result, Node) and patterns.activation_of(result)
        if added and not place.module._modules and not is_activation:
            raise UnreadableError
        return result

    def _attempt(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """MISSING, with the graph as it was, if something is unreadable."""
        before = len(self.graph.nodes)
        try:
            return read(*arguments)
        except UnreadableError:
            for node in list(self.graph.nodes)[before:][::-1]:
                self.graph.erase_node(node)
            return MISSING

    def _run(self, function: Any, place: Place, arguments: Sequence[Any], keywords: Any) -> Any:
        is_function = type(function) is FunctionType
        definition = source.definition_of(function.__code__) if is_function else None
        if definition is None or definition.args.vararg or definition.args.kwarg:
            raise UnreadableError
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(
                place, *arguments, **keywords
            )
        except TypeError:
            raise UnreadableError from None
        given = set(bound.arguments)
        bound.apply_defaults()
        names = {k: v if k in given else _wrapped(v) for k, v in bound.arguments.items()}
        result = _Frame(self, function, names).block(definition.body)
        return None if result is None else result.value

    def _argument(self, value: Any) -> Any:
        """What stands for a value in a node's arguments."""
        if isinstance(value, Place):
            return self._lookup(operator.getitem, self._modules, value.index)
        if isinstance(value, _Held):
            node = self._argument(value.place)
            for name in value.path.split("."):
                node = self._lookup(getattr, node, name)
            return node
        if isinstance(value, _Global):
            self.constants.append(value.value)
            return self._lookup(operator.getitem, self._constants, len(self.constants) - 1)
        return type(value)(map(self._argument, value)) if type(value) in (tuple, list) else value

    def _lookup(self, function: Callable[..., Any], *arguments: Any) -> Node:
        node = self.graph.call_function(function, arguments)
        node.meta["is_lookup"] = True
        return node


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


def _wrapped(value: Any) -> Any:
    return value if _is_constant(value) else _Global(value)


class _Frame:
    """One function's locals. Each is a constant, a node, or one of the tuples above."""

    def __init__(self, reader: Reader, function: FunctionType, names: dict[str, Any]) -> None:
        self._reader, self._guards = reader, reader.guards
        self._function, self._names = function, names

    def block(self, statements: Sequence[ast.stmt]) -> _Return | None:
        return next((result for one in statements if (result := self._statement(one))), None)

    def _statement(self, statement: ast.stmt) -> _Return | None:
        match statement:
            case ast.Return(value):
                return _Return(None if value is None else self._now(value))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                self._names[name] = self._now(value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                self._names[name] = self._arithmetic("i", op, self._now(target), self._now(value))
            case ast.If(test, body, otherwise):
                return self.block(body if self._truth(test) else otherwise)
            case ast.For(ast.Name(name), children, body, []):
                for child in self._children(self._value(children)):
                    self._names[name] = child
                    if result := self.block(body):
                        return result
            case ast.Expr(value):
                self._now(value)
            case ast.Pass():
                pass
            case _:
                raise UnreadableError
        return None

    def _now(self, expression: ast.expr) -> Any:
        """The value, with an attribute fetched here and not where it is used."""
        value = self._value(expression)
        return self._reader._argument(value) if isinstance(value, _Held) else value

    def _value(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value) if _is_constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name) if not name.startswith("__"):
                return self._attribute(self._value(owner), name)
            case ast.Tuple(items):
                return tuple(map(self._now, items))
            case ast.List(items):  # made at run time, since a list can be changed
                return self._reader.emit(list, tuple(map(self._now, items)))
            case ast.BinOp(left, op, right):
                return self._arithmetic("", op, self._now(left), self._now(right))
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.IfExp(test, body, otherwise):
                return self._value(body if self._truth(test) else otherwise)
            case ast.Call(function, arguments, keywords) if all(one.arg for one in keywords):
                return self._call(function, arguments, keywords)
        raise UnreadableError

    def _truth(self, expression: ast.expr) -> bool:
        match expression:
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(map(self._truth, values))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._truth(operand)
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                a, b = self._value(left), self._value(right)
                if isinstance(a, _Held) and b is None and isinstance(op, (ast.Is, ast.IsNot)):
                    return isinstance(op, ast.IsNot) and self._is_set(a)
                is_identity = isinstance(op, (ast.Is, ast.IsNot))
                if _is_constant((a, b)) or (is_identity and isinstance(a, Place) and b is None):
                    return bool(self._fold(getattr(operator, _COMPARISONS[type(op)]), a, b))
            case _ if _is_constant(value := self._value(expression)):
                return bool(value)
        raise UnreadableError

    def _is_set(self, held: _Held) -> bool:
        read = operator.attrgetter(held.path)
        self._guards.fact(held.place, f"{held.path} is None", lambda module: read(module) is None)
        return True

    def _name(self, name: str) -> Any:
        if name in self._names:
            return self._names[name]
        if name in self._function.__code__.co_varnames:
            raise UnreadableError
        value = self._guards.name(self._function.__globals__, name)
        if value is MISSING and name not in ("getattr", "float", "int"):
            raise UnreadableError
        return _wrapped(getattr(builtins, name) if value is MISSING else value)

    def _attribute(self, owner: Any, name: str, default: Any = MISSING) -> Any:
        if isinstance(owner, Node) and default is MISSING:
            return self._reader.emit(getattr, owner, name)
        if isinstance(owner, _Global) and isinstance(owner.value, ModuleType):
            value = self._guards.name(owner.value, name)
            if value is not MISSING:
                return _wrapped(value)
        if not isinstance(owner, (Place, _Held)):
            raise UnreadableError
        place, path = (
            (owner, name) if isinstance(owner, Place) else (owner.place, f"{owner.path}.{name}")
        )
        if isinstance(owner, Place):
            kind = type(place.module)
            if kind.__getattr__ is not Module.__getattr__ or inspect.isdatadescriptor(
                getattr(kind, name, None)
            ):
                raise UnreadableError
            if place.module._modules.get(name) is not None:
                return self._guards.child(place, name)
        try:
            value = operator.attrgetter(path)(place.module)
        except AttributeError:
            if default is MISSING:
                raise UnreadableError from None
            self._guards.fact(place, path)
            return default
        if _is_constant(value) or patterns.is_activation_function(value):
            return _wrapped(self._guards.fact(place, path))
        return _Held(place, path)

    def _children(self, container: Any) -> list[Place]:
        iterate = isinstance(container, Place) and getattr(type(container.module), "__iter__", None)
        if not any(iterate is kind.__iter__ for kind in _CONTAINERS):
            raise UnreadableError
        names = self._guards.fact(container, "children", lambda module: tuple(module._modules))
        if any(child is None for child in container.module._modules.values()):
            raise UnreadableError
        return [self._guards.child(container, name) for name in names]

    def _arithmetic(self, prefix: str, op: ast.operator, left: Any, right: Any) -> Any:
        if type(op) not in _OPERATORS or not (isinstance(left, Node) or _is_constant(left)):
            raise UnreadableError
        if _is_constant(left):
            prefix = ""  # a constant cannot change in place
        function = getattr(operator, prefix + _OPERATORS[type(op)])
        if _is_constant((left, right)):
            return self._fold(function, left, right)
        return self._reader.emit(function, left, right)

    def _fold(self, function: Callable[..., Any], *constants: Any) -> Any:
        try:
            return function(*constants)
        except (ArithmeticError, TypeError, ValueError):
            raise UnreadableError from None  # and the real call will say why

    def _call(self, expression: ast.expr, given: Sequence[ast.expr], named: Sequence[Any]) -> Any:
        reader = self._reader
        method = None
        if isinstance(expression, ast.Attribute) and not expression.attr.startswith("__"):
            callee = self._value(expression.value)
            if isinstance(callee, Node):
                method = expression.attr
            else:
                callee = self._attribute(callee, expression.attr)
        else:
            callee = self._value(expression)
        arguments = list(map(self._now, given))
        keywords = {one.arg: self._now(one.value) for one in named}

        if method is not None:
            return reader.emit(method, callee, *arguments, **keywords)
        if isinstance(callee, Place):
            return reader.call_module(callee, *arguments, **keywords)
        if (
            isinstance(callee, _Held)
            and (result := self._method(callee, arguments, keywords)) is not MISSING
        ):
            return result
        function = callee.value if isinstance(callee, _Global) else None
        if function is torch.jit.is_scripting:  # type: ignore[attr-defined]
            return False
        if function is getattr and len(arguments) > 1 and type(arguments[1]) is str:
            return self._attribute(*arguments)
        if (
            (function is float or function is int)
            and _is_constant(tuple(arguments))
            and not keywords
        ):
            return self._fold(function, *arguments)
        if patterns.is_activation_function(function) or function is torch.add:
            return reader.emit(function, *arguments, **keywords)
        return reader.emit(call, callee, *arguments, **keywords)

    def _method(self, held: _Held, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Reads a method of a module, such as timm's `forward_features`."""
        place, name = held
        if "." in name or name == "forward" or name in vars(place.module):
            return MISSING
        if type(inspect.getattr_static(type(place.module), name, None)) is not FunctionType:
            return MISSING
        self._guards.fact(place, f"{name} is its own", lambda module: name in vars(module))
        function = self._guards.name(type(place.module), name)
        try:
            return self._reader._attempt(self._reader._run, function, place, arguments, keywords)
        except RecursionError:
            raise UnreadableError from None
