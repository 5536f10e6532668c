"""Evaluates one function's statements for the reader."""

import ast
import builtins
import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_ext.fusion._source import effects, syntax
from torch_ext.fusion._source.builder import Builder
from torch_ext.fusion._source.guards import Method, current, is_known
from torch_ext.fusion._source.syntax import Body, UnreadableError

_ARITHMETIC: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_ARITHMETIC |= {ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul"}
_COMPARISONS: dict[type, str] = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le"}
_COMPARISONS |= {ast.Gt: "gt", ast.GtE: "ge"}
_NEVER_FAILING = operator.add, operator.sub, operator.mul, operator.neg
_FORMULAS: tuple[type, ...] = ast.IfExp, ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Tuple
_FORMULAS += ast.Subscript, ast.Slice, ast.Constant, ast.keyword
_FORMULAS += ast.cmpop, ast.boolop, ast.operator, ast.unaryop, ast.Load
_CONTAINERS = torch.nn.Sequential, torch.nn.ModuleList
_HONEST_TYPES = torch.Tensor, list, tuple, dict  # with no instance check of their own
_ISLICE, _OUTCOME = ".islice", ".outcome"  # no name in a user's code begins with a dot


class Rest(NamedTuple):
    """What a graph leaves to do. If there is a reason, the first statement cannot be read."""

    body: Body
    names: Sequence[str]  # the locals that it takes
    reason: str | None


class _Return(NamedTuple):
    value: object


def unpack(values: Any, count: int) -> Sequence[object]:
    found = tuple(itertools.islice(values, count + 1))
    if len(found) != count:
        few = f"not enough values to unpack (expected {count}, got {len(found)})"
        raise ValueError(
            few if len(found) < count else f"too many values to unpack (expected {count})"
        )
    return found


class Frame:
    def __init__(self, reader: Builder, body: Body, names: Mapping[str, object]) -> None:
        self._reader, self._guards, self._body = reader, reader.guards, body
        self.names = dict(names)
        self._pending = list(reversed(body.statements))

    def run(self) -> object:
        """The function's result, or a Rest."""
        while self._pending:
            statement = self._pending[-1]
            only_returns = isinstance(statement, ast.Return) and isinstance(
                statement.value, ast.Name
            )
            if self._reader.is_stale and not only_returns:
                return self._rest(None)
            try:
                with self._reader.attempt():
                    following = self._statement(statement)
            except UnreadableError as error:
                if isinstance(statement, ast.If):  # Python runs the test, and we read on
                    self._pending[-1:] = reversed(syntax.with_test_apart(statement, _OUTCOME))
                return self._rest(str(error))
            if isinstance(following, _Return):
                return following.value
            self._pending[-1:] = reversed(following)
        return None

    def _rest(self, reason: str | None) -> Rest:
        body = self._body._replace(statements=self._pending[::-1])
        used = syntax.names_in(body.statements)
        # A value that nothing reads again can be fused away. Others may do something as they end.
        kept = (
            k for k, value in self.names.items() if k in used or not self._reader.is_plain(value)
        )
        return Rest(body, list(kept), reason)

    def _statement(self, statement: ast.stmt) -> Sequence[ast.stmt] | _Return:
        """Returns the statements that take its place."""
        match statement:
            case ast.Return(value):
                return _Return(None if value is None else self._value(value))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.names |= self._assigned(target, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value) if type(op) in _ARITHMETIC:
                function = getattr(operator, f"i{_ARITHMETIC[type(op)]}")
                self.names[name] = self._apply(function, self._value(target), self._value(value))
            case ast.If(test, body, otherwise):
                with contextlib.suppress(UnreadableError), self._reader.attempt():
                    return body if self._truth(test) else otherwise
                return self._statement(syntax.as_one_statement(statement))
            case ast.For(ast.Name(name), _, body, []) if not any(
                isinstance(node, (ast.Break, ast.Continue)) for node in syntax.walk(body)
            ):
                return self._iterate(statement, name)
            case ast.Expr(value):
                self._value(value)
            case ast.Pass():
                pass
            case _:
                raise UnreadableError("it is a kind of statement that we leave to Python")
        return ()

    def _assigned(self, target: ast.expr, value: object) -> dict[str, object]:
        if isinstance(target, ast.Name):
            return {target.id: value}
        if not isinstance(target, (ast.Tuple, ast.List)):
            raise UnreadableError("it assigns to something other than local names")
        count = len(target.elts)
        if type(value) is not tuple or len(value) != count:
            whole = self._reader.emit(unpack, value, count)
            value = tuple(self._reader.emit(operator.getitem, whole, i) for i in range(count))
        parts = map(self._assigned, target.elts, value)
        return {name: one for part in parts for name, one in part.items()}

    def _iterate(self, loop: ast.For, name: str) -> Sequence[ast.stmt]:
        """One turn of a loop over a container's children, and then a loop over the others."""
        match loop.iter:
            case ast.Call(ast.Name(".islice"), [source, ast.Constant(int() as start), _]):
                container = self._value(source)
            case source:
                container, start = self._value(source), 0
        children = self._children(container, "__iter__")
        if start >= len(children):
            return ()
        own = f".container_{loop.lineno}"
        self.names |= {name: self._guards.child(container, children[start]), own: container}
        self.names[_ISLICE] = self._guards.held(itertools.islice)
        arguments = [ast.Name(own, ast.Load()), ast.Constant(start + 1), ast.Constant(None)]
        others = ast.For(
            loop.target, ast.Call(ast.Name(_ISLICE, ast.Load()), arguments, []), loop.body, []
        )
        return (
            [*loop.body, ast.copy_location(others, loop)]
            if start + 1 < len(children)
            else loop.body
        )

    def _children(self, container: Any, method: str) -> Sequence[str]:
        if is_known(container) and not self._reader.is_stale:
            found = self._guards.of_class(type(container.meta["value"]), method)
            if any(found is getattr(kind, method) for kind in _CONTAINERS):
                return self._guards.children(container)
        raise UnreadableError("it goes through something other than a container of modules")

    def _value(self, expression: ast.expr | None) -> Any:
        reader = self._reader
        match expression:
            case None:
                return None
            case ast.Constant(value) if effects.is_constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name):
                return reader.attribute(self._value(owner), name)
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.List(items):  # made at run time, since a list can be changed
                return reader.emit(list, tuple(map(self._value, items)))
            case ast.Slice(start, stop, step):
                return reader.emit(slice, *map(self._value, (start, stop, step)))
            case ast.Subscript(owner, index):
                return self._item(self._value(owner), self._value(index))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                function = getattr(operator, _ARITHMETIC[type(op)])
                return self._apply(function, self._value(left), self._value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply(operator.neg, self._value(operand))
            case ast.IfExp(test, body, otherwise):
                with contextlib.suppress(UnreadableError), reader.attempt():
                    return self._value(body if self._truth(test) else otherwise)
                return self._left_to_python(expression)
            case ast.Call(function, arguments, keywords) if all(one.arg for one in keywords):
                return self._call(function, arguments, keywords)
        raise UnreadableError("it has a kind of expression that we leave to Python")

    def _truth(self, expression: ast.expr) -> bool:
        match expression:
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(map(self._truth, values))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._truth(operand)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                value = self._value(left)
                if is_known(value) or not isinstance(value, Node):  # its type is guarded
                    return (current(value) is None) == isinstance(op, ast.Is)
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                operands = self._value(left), self._value(right)
                if effects.is_constant(current(operands)) and self._reader.is_plain(operands):
                    # A setting may follow a schedule, so only the outcome is guarded.
                    compare = getattr(operator, _COMPARISONS[type(op)])
                    outcome = bool(self._apply(compare, *current(operands)))
                    self._guards.require("{}({}, {}) is {}", compare, *operands, outcome)
                    return outcome
            case _ if effects.is_constant(value := self._reader.folded(self._value(expression))):
                return bool(value)
        raise UnreadableError(syntax.UNKNOWN_BRANCH)

    def _left_to_python(self, expression: ast.expr) -> Node:
        """One call, for a choice between plain values such as sizes."""
        if self._reader.is_stale or not self._is_known_code(expression):
            raise UnreadableError(syntax.UNKNOWN_BRANCH)
        names = sorted(syntax.names_in([expression]) & self.names.keys())
        alone = self._body._replace(statements=[ast.Return(expression)])
        return self._reader.emit(alone.compiled(names), *map(self.names.get, names))

    def _is_known_code(self, expression: ast.AST) -> bool:
        """Whether it only gives plain values to known functions."""
        match expression:
            case ast.Name(name):
                return name in self.names and self._reader.is_plain(self.names[name])
            case ast.Attribute(owner, name):
                return effects.is_known_method(name) and self._is_known_code(owner)
            case ast.Call(function, [value, kind], []) if self._global(function) is isinstance:
                return self._global(kind) is torch.Tensor and self._is_known_code(value)
            case ast.Call(function, arguments, keywords):
                is_method = isinstance(function, ast.Attribute) and self._is_known_code(function)
                is_trusted = is_method or effects.is_known_function(self._global(function))
                return is_trusted and all(map(self._is_known_code, (*arguments, *keywords)))
        parts = ast.iter_child_nodes(expression)
        return isinstance(expression, _FORMULAS) and all(map(self._is_known_code, parts))

    def _global(self, expression: ast.expr) -> object:
        """What a name such as `math.ceil` stands for, which is guarded; or else None."""
        if syntax.names_in([expression]) & self.names.keys():
            return None
        found = self._value(expression)
        return self._guards.value_of(found) if is_known(found) else None

    def _name(self, name: str) -> object:
        if name in self.names:
            return self.names[name]
        if name == "__class__" and self._body.owner is not None:
            return self._guards.held(self._body.owner)
        if name not in self._body.code.co_varnames and not self._reader.is_stale:
            for table in (self._body.globals, vars(builtins)):
                if (found := self._guards.entry(table, name)) is not None:
                    return found
        raise UnreadableError(f"what `{name}` means is not known by then")

    def _item(self, owner: Any, index: Any) -> object:
        if is_known(owner) and isinstance(owner.meta["value"], _CONTAINERS):
            children, index = self._children(owner, "__getitem__"), self._reader.folded(index)
            if type(index) is int and -len(children) <= index < len(children):
                return self._guards.child(owner, children[index])
        return self._apply(operator.getitem, owner, index)

    def _apply(self, function: Callable[..., object], *operands: object) -> object:
        if not effects.is_constant(operands):
            if function in _NEVER_FAILING and {*map(type, current(operands))} <= {int, float}:
                return self._guards.computed(function, *operands)  # a branch on it can be settled
            return self._reader.emit(function, *operands)
        try:
            result = function(*operands)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise UnreadableError("Python will say what is wrong with it") from None
        return result if effects.is_constant(result) else self._reader.emit(function, *operands)

    def _call(self, function: ast.expr, given: Sequence[ast.expr], named: Sequence[Any]) -> object:
        reader, method = self._reader, None
        if inherited := self._inherited(function):
            callee: Any = inherited
        elif isinstance(function, ast.Attribute):
            callee = self._value(function.value)
            if (
                isinstance(callee, Node)
                and reader.is_plain(callee)
                and effects.is_known_method(function.attr)
            ):
                method = function.attr
            else:
                callee = reader.attribute(callee, function.attr)
        else:
            callee = self._value(function)
        arguments = list(map(self._value, given))
        keywords = {one.arg: self._value(one.value) for one in named}
        if method is not None:
            return reader.emit(method, callee, *arguments, **keywords)

        known = callee.meta["value"] if is_known(callee) and not keywords else None
        if known is torch.jit.is_scripting and not arguments:  # type: ignore[attr-defined]
            return self._guards.value_of(callee)()
        if known is getattr and len(arguments) in (2, 3) and type(arguments[1]) is str:
            self._guards.value_of(callee)
            return reader.attribute(*arguments)
        if known is isinstance and (answer := self._is_instance(arguments)) is not None:
            self._guards.value_of(callee)
            return answer
        return reader.call(callee, arguments, keywords)

    def _inherited(self, function: ast.expr) -> Method | None:
        """What `super(kind, owner).name` stands for."""
        match function:
            case ast.Attribute(ast.Call(ast.Name("super") as callee, [_, _] as given, []), name):
                kind, owner = map(self._value, given)
                is_settled = is_known(kind) and is_known(owner) and not self._reader.is_stale
                if is_settled and self._global(callee) is super:
                    return self._guards.inherited(self._guards.value_of(kind), owner, name)
        return None

    def _is_instance(self, arguments: Sequence[Any]) -> bool | None:
        """The answer, where a guarded type settles it and no one's code would be asked."""
        if len(arguments) != 2 or self._reader.is_stale:
            return None
        value, kinds = arguments[0], arguments[1] if type(arguments[1]) is tuple else arguments[1:]
        if not all(map(is_known, (value, *kinds))):
            return None
        found = type(value.meta["value"]), *(kind.meta["value"] for kind in kinds)
        if not all(any(one is kind for kind in _HONEST_TYPES) for one in found):
            return None
        return issubclass(found[0], tuple(map(self._guards.value_of, kinds)))
