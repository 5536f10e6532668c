"""Reading the calls in an FX graph, whichever front end made it."""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

# The function's arguments after its input, with their defaults.
_ACTIVATIONS: dict[object, tuple[str, dict[str, object]]] = {
    **dict.fromkeys([torch.relu, torch.relu_, "relu", "relu_"], ("relu", {})),
    F.relu: ("relu", {"inplace": False}),
    F.relu6: ("relu6", {"inplace": False}),
    F.hardtanh: ("relu6", {"min_val": -1, "max_val": 1, "inplace": False}),
    F.leaky_relu: ("leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    F.silu: ("silu", {"inplace": False}),
    F.hardswish: ("hardswish", {"inplace": False}),
    F.gelu: ("gelu", {"approximate": "none"}),
}
ACTIVATION_LAYERS: dict[type, str] = {
    torch.nn.ReLU: "relu",
    torch.nn.ReLU6: "relu6",
    torch.nn.LeakyReLU: "leaky_relu",
    torch.nn.SiLU: "silu",
    torch.nn.Hardswish: "hardswish",
    torch.nn.GELU: "gelu",
}
PRODUCTS = operator.mul, torch.mul, "mul"
SUMS = operator.add, torch.add, "add"
RESHAPES = "view", "reshape", "unsqueeze", "permute", torch.permute, operator.getitem
_PIXELS = (2, 3), (3, 2), (-2, -1), (-1, -2)


class Activation(NamedTuple):
    name: str
    negative_slope: float
    is_in_place: bool


class Mean(NamedTuple):
    dim: tuple[int, ...]
    keepdim: bool


def is_call(node: Node, targets: Container[object]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def is_product(node: Node) -> bool:
    return len(node.args) == 2 and not node.kwargs and is_call(node, PRODUCTS)


def other_operand(node: Node, targets: Container[object], operand: Node) -> Any:
    """Of a plain call with two operands, in either order; or None."""
    if not is_call(node, targets) or len(node.args) != 2 or node.kwargs:
        return None
    others = [one for one in node.args if one is not operand]
    return others[0] if len(others) == 1 else None


def is_parameter(node: object) -> bool:
    """Or a view of one."""
    while isinstance(node, Node) and is_call(node, RESHAPES) and node.meta.get("is_plain", True):
        node = node.args[0]
    meta = node.meta if isinstance(node, Node) and node.op in ("placeholder", "get_attr") else {}
    is_plain = meta.get("is_plain", True)
    return is_plain and isinstance(meta.get("value", meta.get("example_value")), torch.nn.Parameter)


class Window(NamedTuple):
    """Of a dense convolution that has one stride and one padding for both axes."""

    outputs: int
    inputs: int
    filter: tuple[int, int] = (1, 1)
    stride: int = 1
    padding: int = 0
    groups: int = 1
    is_linear: bool = False  # it is a linear layer's instead

    @property
    def is_pointwise(self) -> bool:
        return self.filter == (1, 1) and self.padding == 0 and self.groups == 1


def window_of(
    weight: Sequence[int], stride: object, padding: object, dilation: object, groups: object
) -> Window | None:
    """None for any other convolution, or one whose sizes may vary."""
    if len(weight) != 4 or type(groups) is not int or not all(type(size) is int for size in weight):
        return None
    outputs, inputs, height, width = weight
    if padding == "valid" or (padding == "same" and height == width == 1):
        padding = 0
    steps, sides = _for_both_axes(stride), _for_both_axes(padding)
    if steps is None or sides is None or steps < 1 or sides < 0 or _for_both_axes(dilation) != 1:
        return None
    return Window(outputs, inputs, (height, width), steps, sides, groups)


def linear_window_of(weight: Sequence[int]) -> Window | None:
    is_matrix = len(weight) == 2 and all(type(size) is int for size in weight)
    return Window(weight[0], weight[1], is_linear=True) if is_matrix else None


def _for_both_axes(size: object) -> int | None:
    if isinstance(size, (tuple, list)) and len(size) in (1, 2) and size[0] == size[-1]:
        size = size[0]
    return size if type(size) is int else None


def pixel_mean_of(node: Node) -> Mean | None:
    is_mean = is_call(node, (torch.mean, "mean"))
    given = bind(node, {"dim": None, "keepdim": False}) if is_mean else None
    if given is None or type(given["keepdim"]) is not bool:
        return None
    dims = given["dim"]
    is_literal = isinstance(dims, Node) and dims.target is list and len(dims.users) == 1
    dims = dims.args[0] if is_literal else dims
    is_spatial = isinstance(dims, (tuple, list)) and tuple(dims) in _PIXELS
    return Mean(tuple(dims), given["keepdim"]) if is_spatial else None


def is_activation_function(value: object) -> bool:
    return any(value is function for function in _ACTIVATIONS)


def bind(node: Node, defaults: Mapping[str, object]) -> dict[str, Any] | None:
    return by_name(node.args, node.kwargs, defaults)


def by_name(
    arguments: Sequence[object], keywords: Mapping[str, object], defaults: Mapping[str, object]
) -> dict[str, Any] | None:
    """A call's arguments after its input; None if it has others."""
    if not 0 < len(arguments) <= 1 + len(defaults) or not keywords.keys() <= defaults.keys():
        return None
    return {**defaults, **dict(zip(defaults, arguments[1:], strict=False)), **keywords}


def activation_of(node: Node) -> Activation | None:
    if not is_call(node, _ACTIVATIONS):
        return None
    name, defaults = _ACTIVATIONS[node.target]
    given = bind(node, defaults)
    if given is None or node.all_input_nodes != [node.args[0]]:
        return None
    limits = given.get("min_val", 0), given.get("max_val", 6)
    if limits != (0, 6) or given.get("approximate", "none") != "none":
        return None
    is_in_place = given.get("inplace", False) or node.target in (torch.relu_, "relu_")
    return Activation(name, float(given.get("negative_slope", 0.0)), bool(is_in_place))
