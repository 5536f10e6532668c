"""A function of a module, as graphs with their layers fused, and the cache of those."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from torch_ext.fusion import _checkpoints
from torch_ext.fusion._source import codegen, effects, syntax
from torch_ext.fusion._source.builder import Builder
from torch_ext.fusion._source.frame import Rest
from torch_ext.fusion._source.reader import Client, Reader
from torch_ext.fusion._source.syntax import Body, UnreadableError

Names = dict[str, object]

# A setting that changes at every step would cost more in reading than fusion gains.
_MOST_KEPT, _MOST_READ = 4, 32


class Fuser(Client, Protocol):
    def fuse(self, reader: Builder, rest: Rest | None) -> None:
        """Rewrites the reader's graph."""


class Next(NamedTuple):
    """A result that says where to go on. A loop follows it, so a long function nests no calls."""

    programs: "Programs"
    names: Names


class Program:
    """One graph, and what follows it."""

    def __init__(self, body: Body, names: Names, fuser: type[Fuser]) -> None:
        client = fuser()
        reader = Reader(client)
        rest = reader.read(body, names)
        client.fuse(reader, rest)
        inputs = [node for node in reader.graph.nodes if node.op == "placeholder" and node.users]
        self.check = reader.guards.compiled(inputs)
        graph = codegen.function_of(reader.graph, inputs)
        self.run: Callable[[list[object]], object] = graph
        if rest is not None:
            proceed = _continuation(rest, fuser)
            self.run = lambda values: proceed(graph(values))


def _continuation(rest: Rest, fuser: type[Fuser]) -> Callable[[Any], object]:
    if rest.reason is None:
        programs = Programs(rest.body, fuser)
        return lambda values: Next(programs, dict(zip(rest.names, values, strict=True)))

    unreadable, *others = rest.body.statements
    programs = Programs(rest.body._replace(statements=others), fuser)

    def proceed(names: Names) -> Next:
        return Next(programs, {k: v for k, v in names.items() if k not in (".proceed", ".locals")})

    names_now = ast.Call(ast.Name(".locals", ast.Load()), [], [])
    ending = ast.Return(ast.Call(ast.Name(".proceed", ast.Load()), [names_now], []))
    alone = rest.body._replace(statements=[unreadable, *[ending] * bool(others)])
    function = alone.compiled([".proceed", ".locals", *rest.names])
    return lambda values: function(proceed, locals, *values)


class Programs:
    """Those that a body has had, for different settings of its modules."""

    def __init__(self, body: Body, fuser: type[Fuser]) -> None:
        self._body, self._fuser = body, fuser
        self.kept: list[Program] = []
        self._reads = 0
        self._plain: dict[tuple[str, ...], Callable[..., object]] = {}

    def run(self, names: Names) -> object:
        values: list[object] | None = None

        def choose() -> Program | None:
            nonlocal values
            if effects.has_global_hooks():
                return None
            for program in self.kept:
                if (values := program.check(names, True)) is not None:
                    return program
            if self._reads == _MOST_READ:
                return None
            program = Program(self._body, names, self._fuser)
            self.kept, self._reads = [program, *self.kept][:_MOST_KEPT], self._reads + 1
            return program

        program = _checkpoints.repeatable(self, choose)
        if program is not None and values is None:
            values = program.check(names, False)
        if program is None or values is None:
            if (key := tuple(names)) not in self._plain:
                self._plain[key] = self._body.compiled(key)
            return self._plain[key](*names.values())
        names.clear()  # so that each tensor is freed after its last reader
        return program.run(values)


class Function:
    """Calls a function through its programs."""

    def __init__(self, function: FunctionType, fuser: type[Fuser]) -> None:
        self.function, self.code, self.__name__ = function, function.__code__, function.__name__
        self.programs: Programs | None = None
        self.reason = None  # why it cannot be read at all
        try:
            self.programs = Programs(syntax.body_of(function), fuser)
        except UnreadableError as error:
            self.reason = str(error)
        code = self.code
        has_others = code.co_kwonlyargcount or code.co_flags & (
            inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
        )
        self._positional = () if has_others else code.co_varnames[: code.co_argcount]

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        if self.programs is None or (names := self._bind(arguments, keywords)) is None:
            return self.function(*arguments, **keywords)
        result = self.programs.run(names)
        while type(result) is Next:
            result = result.programs.run(result.names)
        return result

    def _bind(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> Names | None:
        if len(arguments) == len(self._positional) and not keywords:
            return dict(zip(self._positional, arguments, strict=True))
        try:
            bound = inspect.signature(self.function, follow_wrapped=False).bind(
                *arguments, **keywords
            )
        except TypeError:
            return None  # the real call will say why
        bound.apply_defaults()
        return dict(bound.arguments)
