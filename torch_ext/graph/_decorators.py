"""cuDNN-frontend's helpers for functions that make graphs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from torch_ext.dtypes import DataType
from torch_ext.graph._graph import heur_mode, pygraph
from torch_ext.graph._handle import Handle
from torch_ext.graph._tensor import tensor

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Maker = Callable[..., tuple[pygraph, Sequence[tensor]]]
BuiltMaker = Callable[..., tuple[pygraph, list[int | None]]]


@contextlib.contextmanager
def graph(
    handle: Handle | None,
    name: str = "cudnn_graph",
    io_data_type: Any = DataType.HALF,
    intermediate_data_type: Any = DataType.FLOAT,
    compute_data_type: Any = DataType.FLOAT,
) -> Iterator[tuple[pygraph, list[tensor]]]:
    """Gives a new graph, and an empty list for the tensors that its maker will return."""
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(
    heur_modes: Sequence[heur_mode] | heur_mode = heur_mode.A, **_: object
) -> Callable[[Maker], BuiltMaker]:
    """For a function that returns a graph and some tensors: builds that, and gives their uids."""
    modes = [heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes

    def decorate(make: Maker) -> BuiltMaker:
        @functools.wraps(make)
        def make_and_build(*arguments: Any, **keywords: Any) -> tuple[pygraph, list[int | None]]:
            made, tensors = make(*arguments, **keywords)
            made.build(modes)
            return made, [one.get_uid() for one in tensors]

        return make_and_build

    return decorate


def graph_cache(
    key_fn: Callable[..., Hashable], maxsize: int = 256
) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """Remembers a function's latest results, by what `key_fn` makes of its arguments."""

    def decorate(make: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        @functools.lru_cache(maxsize)
        def slot_for(key: Hashable) -> list[Value]:
            return []

        @functools.wraps(make)
        def make_once(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
            slot = slot_for(key_fn(*arguments, **keywords))
            if not slot:
                slot.append(make(*arguments, **keywords))
            return slot[0]

        return make_once

    return decorate
