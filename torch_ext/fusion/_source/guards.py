"""What was true when a `forward` was read, as code that checks it before each reuse.

Each object that the reader looked at is a placeholder of its graph, with the object in
`meta["value"]`. The guards fetch the placeholders again, as Python would find them.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.nn import Module

from torch_ext.fusion._source import effects
from torch_ext.fusion._source.codegen import Writer

MISSING = object()
COMPUTED = object()  # an attribute that takes someone's code to find

# From the locals, and whether hooks count, to the placeholders' values; None if anything changed.
Check = Callable[[Mapping[str, object], bool], list[object] | None]


class Method(NamedTuple):
    owner: Node
    name: str
    function: FunctionType


def is_known(value: object) -> bool:
    return isinstance(value, Node) and "value" in value.meta


def current(value: Any) -> Any:
    """With the objects in the place of their placeholders."""
    if type(value) is tuple:
        return tuple(map(current, value))
    return value.meta["value"] if is_known(value) else value


def _same(a: object, b: object) -> bool:
    """Unlike ==, it tells 1 from 1.0 inside a tuple, and 0.0 from -0.0."""
    return effects.is_constant(a) and repr(a) == repr(b)


class Guards:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._writer = graph, Writer()
        self._lines: dict[str, None] = {}
        self._found: dict[str, Node] = {}
        self._unwatched: dict[str, None] = {}  # the modules' tables, which are checked together

    def require(self, condition: str, *constants: object) -> None:
        """Each {} in the condition stands for one of the constants."""
        text = condition.format(*map(self._writer.text_of, constants))
        self._lines[f"if not ({text}): return"] = None

    def locals(self, names: Mapping[str, object]) -> dict[str, Node]:
        self.require(f"len(names) == {len(names)}")
        nodes = {name: self._fetch(f"names[{name!r}]", value) for name, value in names.items()}
        for name, node in nodes.items():
            if effects.is_list_of_tensors(names[name]):
                self.require("{}({})", effects.is_list_of_tensors, node)
                node.meta["is_plain"] = True
        return nodes

    def entry(self, table: Mapping[str, object], name: str) -> Node | None:
        """Of a function's globals, or of its builtins."""
        if name not in table:
            self.require("{} not in {}", name, table)
            return None
        return self._fetch(f"{self._writer.text_of(table)}[{name!r}]", table[name])

    def held(self, value: object) -> Node:
        return self._fetch(self._writer.text_of(value), value)

    def computed(self, function: Callable[..., object], *arguments: object) -> Node:
        """A new result of a function that changes nothing, given constants and placeholders."""
        listed = ", ".join(map(self._writer.text_of, arguments))
        expression = f"{self._writer.text_of(function)}({listed})  # {len(self._found)}"
        return self._fetch(expression, function(*current(arguments)))

    def forget(self, result: Node) -> None:
        """Stops computing it. Nothing else may have been asked of it."""
        for line in result.meta["lines"]:
            del self._lines[line]

    def value_of(self, node: Node) -> Any:
        """From here on, the graph is right only for this constant, or for this very object."""
        value = node.meta["value"]
        if effects.is_constant(value) and type(value) is not bool:
            self.require("{} is {} or {}({}, {})", node, value, _same, node, value)
        else:
            self.require("{} is {}", node, value)
        return value

    def code_of(self, function: FunctionType) -> None:
        """Reloading a file swaps this and the defaults in place."""
        self.require("{}.__code__ is {}", function, function.__code__)

    def defaults(self, function: FunctionType) -> None:
        self.require("{}.__defaults__ is {}", function, function.__defaults__)
        self.require("{}.__kwdefaults__ is {}", function, function.__kwdefaults__)

    def of_class(self, kind: type, name: str) -> Any:
        """What the class or the first of its bases has under that name, or MISSING."""
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        value = MISSING if owner is None else vars(owner)[name]
        if type(value) is FunctionType:
            self.require(f"{{}}.{name} is {{}}", kind, value)
            self.code_of(value)
            return value
        for base in kind.__mro__:
            if base is owner:
                self.require("{}.__dict__[{}] is {}", base, name, value)
                break
            if base not in (Module, object):
                self.require("{} not in {}.__dict__", name, base)
        return value

    def inherited(self, kind: object, owner: Node, name: str) -> Method | None:
        """The plain function, if it is one, that `super(kind, owner)` has under that name."""
        own = type(owner.meta["value"])
        bases = own.__mro__[own.__mro__.index(kind) + 1 :] if kind in own.__mro__ else ()
        function = next((vars(base)[name] for base in bases if name in vars(base)), None)
        if type(function) is not FunctionType:
            return None
        self.require(f"super({{}}, {{}}).{name} is {{}}", kind, own, function)
        self.code_of(function)
        return Method(owner, name, function)

    def attribute(self, owner: Node, name: str) -> object:
        """A placeholder, a Method, MISSING or COMPUTED."""
        value = owner.meta["value"]
        kind, own = type(value), getattr(value, "__dict__", None)
        is_custom = type(kind.__getattribute__) is not WrapperDescriptorType
        if type(own) is not dict or isinstance(value, type):
            return COMPUTED
        if is_custom:
            return self._setting(owner, name) if effects.is_configuration(kind) else COMPUTED
        inherited = MISSING if kind is ModuleType else self.of_class(kind, name)
        if inspect.isdatadescriptor(inherited):
            return COMPUTED
        table = self._table(owner)
        if name in own:
            return self._fetch(f"{table}[{name!r}]", own[name])
        self.require(f"{{}} not in {table}", name)
        if type(inherited) is FunctionType:
            return Method(owner, name, inherited)
        if inherited is not MISSING:
            return COMPUTED if hasattr(type(inherited), "__get__") else self.held(inherited)
        if (
            not isinstance(value, Module)
            or self.of_class(kind, "__getattr__") is not Module.__getattr__
        ):
            return COMPUTED
        for part in ("_parameters", "_buffers", "_modules"):
            if name in own[part]:
                return self._fetch(f"{table}[{part!r}][{name!r}]", own[part][name])
        for part in ("_parameters", "_buffers", "_modules"):
            self.require(f"{{}} not in {table}[{part!r}]", name)
        return MISSING

    def _setting(self, configuration: Node, name: str) -> object:
        value = configuration.meta["value"]
        is_stored = name in vars(value) and name not in value.attribute_map
        if not is_stored or inspect.isdatadescriptor(self.of_class(type(value), name)):
            return COMPUTED
        self.require("{} not in {}.attribute_map", name, configuration)
        return self._fetch(f"{self._table(configuration)}[{name!r}]", vars(value)[name])

    def children(self, module: Node) -> Sequence[str]:
        names = tuple(module.meta["value"]._modules)
        table = f"{self._table(module)}['_modules']"
        self.require(f"tuple({table}) == {{}}" if names else f"not {table}", names)
        return names

    def child(self, module: Node, name: str) -> Node:
        found = module.meta["value"]._modules[name]
        return self._fetch(f"{self._table(module)}['_modules'][{name!r}]", found)

    def is_watched(self, module: Node) -> bool:
        found = effects.is_watched(module.meta["value"])
        if found:
            self.require("not minds_hooks or {}({})", effects.is_watched, module)
        else:
            self._unwatched[self._table(module)] = None
        return found

    def compiled(self, results: Sequence[Node]) -> Check:
        """Also forgets the objects, which the program must not keep alive."""
        firsts: dict[int, Node] = {}
        for node in self._found.values():
            value = node.meta.pop("value")
            if isinstance(value, Module) and firsts.setdefault(id(value), node) is not node:
                self.require("{} is {}", node, firsts[id(value)])
        self.require(f"len(set(map(id, {{}}))) == {len(firsts)}", tuple(firsts.values()))
        tables = ", ".join(self._unwatched)
        self.require(f"not (minds_hooks and {{}}([{tables}]))", effects.is_any_watched)
        lines = [*self._lines, f"return {self._writer.text_of(list(results))}"]
        lines = ["try:", *(f"    {line}" for line in lines), "except KeyError: return"]
        return self._writer.function("check", "names, minds_hooks", lines)

    def _fetch(self, expression: str, value: object) -> Node:
        if expression not in self._found:
            with self._graph.inserting_before(None):
                node = self._found[expression] = self._graph.placeholder("found")
            node.meta.update(value=value, is_plain=type(value) in effects.PLAIN_TYPES)
            self._lines[f"{node} = {expression}"] = None
            self.require("type({}) is {}", node, type(value))
            node.meta["lines"] = [*itertools.islice(reversed(self._lines), 2)]
        return self._found[expression]

    def _table(self, owner: Node) -> str:
        self._lines[f"{owner}_table = {owner}.__dict__"] = None
        return f"{owner}_table"
