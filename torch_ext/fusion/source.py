"""A function's syntax tree, provided that it is the code that really runs."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType


@functools.lru_cache(maxsize=1024)
def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None for a closure, for code without source, and if its file has changed since."""
    text = "".join(linecache.getlines(code.co_filename))
    definitions, compiled = _parse(text, code.co_filename)
    if code.co_freevars or code.co_cellvars or code not in compiled:
        return None
    return definitions.get((code.co_name, code.co_firstlineno))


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
    return {(node.name, node.lineno): node for node in functions}, set(_code_in(compiled))


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)
