"""A function's syntax tree, provided that it is the code that really runs."""

import ast
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

UNKNOWN_BRANCH = "it branches on something other than the module's settings"

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_FRAME_READERS = {
    "locals",
    "vars",
    "dir",
    "eval",
    "exec",
    "breakpoint",
    "currentframe",
    "_getframe",
}


class UnreadableError(Exception):
    """Says why, in words that can follow "because"."""


class Body(NamedTuple):
    """A function's statements, or those that remain after some point in it."""

    statements: Sequence[ast.stmt]
    code: CodeType
    globals: dict[str, object]
    owner: type | None  # the class that `__class__` means, in a method that calls super()

    def compiled(self, parameters: Iterable[str]) -> Callable[..., object]:
        """The statements as a function of the locals that exist before them."""
        module = ast.parse("def outer(__class__):\n def f(): pass")
        *_, function = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
        function.name, function.body = self.code.co_name, list(self.statements)
        function.args.args = [ast.arg(name) for name in parameters]
        outer = compile(ast.fix_missing_locations(module), self.code.co_filename, "exec")
        _, _, code, *_ = _code_in(outer)
        cells = tuple(CellType(self.owner) for _ in code.co_freevars)
        return FunctionType(code, self.globals, closure=cells)


def body_of(function: object) -> Body:
    if type(function) is not FunctionType:
        raise UnreadableError("it is not a plain function")
    statements = _statements_of(function.__code__, function.__code__.co_filename)
    if isinstance(statements, str):
        raise UnreadableError(statements)
    owner = function.__closure__[0].cell_contents if function.__closure__ else None
    return Body(statements, function.__code__, function.__globals__, owner)


def walk(trees: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def names_in(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in walk(trees) if isinstance(node, ast.Name)}


def as_one_statement(branch: ast.If) -> ast.stmt:
    """With a conditional expression, if both arms only return, or only assign the same name."""
    match branch.body, branch.orelse:
        case [ast.Return(ast.expr() as a)], [ast.Return(ast.expr() as b)]:
            return ast.Return(ast.IfExp(branch.test, a, b))
        case [ast.Assign([ast.Name(one)] as targets, a)], [ast.Assign([ast.Name(other)], b)]:
            if one == other:
                return ast.Assign(targets, ast.IfExp(branch.test, a, b))
    raise UnreadableError(UNKNOWN_BRANCH)


def with_test_apart(branch: ast.If, name: str) -> Sequence[ast.stmt]:
    """A statement that gives the name True or False, and then the branch on that."""
    outcome = ast.IfExp(branch.test, ast.Constant(True), ast.Constant(False))
    test = ast.Assign([ast.Name(name, ast.Store())], outcome)
    rest = ast.If(ast.Name(name, ast.Load()), branch.body, branch.orelse)
    return ast.copy_location(test, branch), ast.copy_location(rest, branch)


@functools.lru_cache(maxsize=1024)
def _statements_of(code: CodeType, file: str) -> Sequence[ast.stmt] | str:
    """Or else why they cannot be had, or would mean something else once the function is split."""
    if code.co_freevars not in ((), ("__class__",)) or code.co_cellvars:
        return "it is decorated, or shares variables with another function"
    if code.co_flags & _SUSPENDS or not _FRAME_READERS.isdisjoint(code.co_names):
        return "it yields, or looks at its own frame"
    definitions, compiled = _parse("".join(linecache.getlines(file)), file)
    definition = definitions.get((code.co_name, code.co_firstlineno))
    if definition is None or code not in compiled:
        return "its source is missing, or has changed since it was imported"
    for node in walk(definition.body):
        name = node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")
        if isinstance(node, ast.Global) or (name.startswith("__") and not name.endswith("__")):
            return "it assigns a global, or uses a mangled name"
    return _with_explicit_super(definition.body, code) if code.co_freevars else definition.body


def _with_explicit_super(statements: list[ast.stmt], code: CodeType) -> Sequence[ast.stmt] | str:
    """A bare super() looks at its function's first argument, which a split would change."""
    statements = copy.deepcopy(statements)
    if not code.co_argcount or any(isinstance(node, _SCOPES) for node in walk(statements)):
        return "it calls super() beside a scope of its own"
    for node in walk(statements):
        match node:
            case ast.Call(ast.Name("super"), [], []):
                names = "__class__", code.co_varnames[0]
                node.args = [ast.copy_location(ast.Name(one, ast.Load()), node) for one in names]
    return statements


@functools.lru_cache(maxsize=8)
def _parse(text: str, file: str) -> tuple[dict[tuple[str, int], ast.FunctionDef], set[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            compiled = compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, set()
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    by_start = {
        (one.name, (one.decorator_list[0] if one.decorator_list else one).lineno): one
        for one in functions
    }
    return by_start, set(_code_in(compiled))


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)
