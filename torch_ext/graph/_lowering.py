"""Turns groups of nodes into calls of the kernel ops."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext import dtypes
from torch_ext._ops import dispatch
from torch_ext._ops.activation import ARITHMETIC
from torch_ext.dtypes import DataType, Layout
from torch_ext.graph import _inference, _memory
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._groups import Group, Grouping, activation_of
from torch_ext.graph._memory import Memory, View
from torch_ext.graph._node import Node
from torch_ext.graph._tensor import tensor

_KERNEL_TYPES = DataType.HALF, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE
_INTEGERS = DataType.INT8, DataType.UINT8
_POINTWISE = torch.ops.torch_ext._pointwise.default.op


@dataclass
class Step:
    label: str
    op: str | Callable[..., None]  # a kernel op's name, or Python that allocates
    arguments: list[Any]  # with views in the place of tensors
    writes: list[View]
    plan: dict[str, Any]
    scratch: Memory


@dataclass(frozen=True)
class Target:
    device: torch.device
    limits: Sequence[int]  # of a GPU
    counters: dict[Node, Tensor]  # of the AdamW nodes that count their own steps
    compute: DataType  # of the nodes that name none


class Lowering:
    """`steps` run the nodes, and each operator adds its own through the methods here.

    A tensor that a kernel cannot take as it is goes through a copy.
    """

    _dense: tuple[int, ...] | None

    def __init__(self, nodes: Sequence[Node], target: Target, fuses: bool, choice: int) -> None:
        self.steps: list[Step] = []
        self.target, self._choice = target, choice
        self._views: dict[tensor, View] = {}
        self._grouping = Grouping(nodes, fuses)
        for group in self._grouping.groups:
            self.begin(group)
            group.main.operator.lower(self, group)

    def begin(self, group: Group) -> None:
        self._group = group
        self.dtype = torch.float32  # of the step's images
        self._dense = None  # the strides that they must have
        self.writes: list[View] = []
        self._copies_after: list[tuple[View, View]] = []
        for node in group.nodes:
            activation_of(node)
            results = _KERNEL_TYPES + (DataType.BOOLEAN,) * node.operator.takes_integers
            operands = results + _INTEGERS * node.operator.takes_integers
            given = [
                (one.get_data_type(), operands) for one in node.operands() if one._value is None
            ]
            given += ((one.get_data_type(), results) for one in node.outputs)
            for found, allowed in (*given, (self._compute(node), results)):
                if found not in (*allowed, DataType.NOT_SET):
                    *others, last = (one.name for one in allowed)
                    what = f"data_type {', '.join(others)} or {last}"
                    raise GraphNotSupportedError(expected(what, found.name, node))

    def hold_images_like(self, input: tensor) -> None:
        """From here on, the step's images are dense and in one of the two usual formats."""
        dim, stride = input.get_dim(), input.get_stride()
        pixels = [step for size, step in zip(dim[2:], stride[2:], strict=True) if size > 1]
        is_last = bool(pixels) and stride[1] < pixels[-1]
        order = dtypes._order(Layout.CHANNELS_LAST if is_last else Layout.ROW_MAJOR, len(dim))
        self._dense = dtypes._dense_strides(dim, order)

    @property
    def accumulator(self) -> torch.dtype:
        return dispatch.accumulator_of(self.dtype)

    def _compute(self, node: Node) -> DataType:
        return self.target.compute if node.compute is DataType.NOT_SET else node.compute

    def compute_in(
        self, images: Sequence[tensor | None], parameters: Sequence[tensor | None]
    ) -> None:
        """Kernels take images of one dtype, so the widest wins."""
        types = [one.get_data_type() for one in images if one is not None]
        others = [one.get_data_type() for one in parameters if one and one._value is None]
        if DataType.DOUBLE in (*others, *map(self._compute, self._group.nodes)):
            types.append(DataType.DOUBLE)
        self.dtype = functools.reduce(torch.promote_types, map(dtypes.torch_type, types))

    def needed(self, results: Sequence[tensor]) -> list[tensor | None]:
        return [one if self._grouping.is_needed(one) else None for one in results]

    def view(self, one: tensor) -> View:
        if one not in self._views:
            dim, stride = tuple(one.get_dim()), tuple(one.get_stride())
            if one._value is not None:
                view = self.constant(one._value)._replace(dim=dim, stride=stride)
            elif one.get_is_virtual():
                dtype = dtypes.torch_type(one.get_data_type())
                view = _temporary(dtype, dim, _inference.dense_like(one, dim))
            else:
                dtype = dtypes.torch_type(one.get_data_type())
                on_host = one._is_host_number and not one._is_result and self.is_on_gpu
                memory = Memory(_memory.span_bytes(dim, stride, dtype), on_host, port=one)
                view = View(memory, dtype, dim, stride)
            self._views[one] = view
        return self._views[one]

    @property
    def is_on_gpu(self) -> bool:
        return self.target.device.type == "cuda"

    def constant(self, value: float) -> View:
        held = torch.tensor([value], dtype=torch.float64, device="cpu")
        return View(Memory(8, self.is_on_gpu, held=held), held.dtype, (), ())

    def number(self, node: Node, key: str) -> View:
        if key in node.options:
            return self.constant(node.options[key])
        return self.view(node.inputs[key])._replace(dim=(), stride=())

    def host_number(self, node: Node, key: str) -> View:
        view = self.number(node, key)
        if self.is_on_gpu and not view.memory.on_host:
            raise GraphNotSupportedError(
                expected(f"{key} to be passed by value", "one on the GPU", node)
            )
        return view

    def written(self, one: tensor) -> View:
        """A result as it was declared."""
        self.writes.append(view := self.view(one))
        return view

    def image(self, one: tensor | None, written: bool = False) -> View | None:
        return self.staged(self.view(one), self.dtype, self._dense, written) if one else None

    def vector(
        self, one: tensor | None, written: bool = False, is_like_images: bool = False
    ) -> View | None:
        if one is None:
            return None
        view = self.view(one)
        stride = view.stride[len(view.dim) > 1 :][:1] or (1,)
        view = view._replace(dim=(math.prod(view.dim),), stride=stride)
        return self.staged(view, self.dtype) if is_like_images else self.parameter(view, written)

    def parameter(self, view: View, written: bool = False) -> View:
        return self.staged(view, self.parameter_dtype(view), None, written)

    def parameter_dtype(self, view: View) -> torch.dtype:
        return view.dtype if view.dtype is self.dtype else self.accumulator

    def staged(
        self,
        view: View,
        dtype: torch.dtype,
        stride: tuple[int, ...] | None = None,
        written: bool = False,
    ) -> View:
        """The view itself if it has this dtype and these strides, or else one that has."""
        staged = view
        is_in_order = stride is None or dtypes._strides_agree(view.dim, view.stride, stride)
        if view.dtype is not dtype or not is_in_order or view.memory.on_host:
            model = tensor().set_dim(view.dim).set_stride(view.stride)
            staged = _temporary(dtype, view.dim, stride or _inference.dense_like(model, view.dim))
            if written:
                self._copies_after.append((staged, view))
            else:
                self._copy(view, staged, "in")
        if written:
            self.writes.append(staged)
        return staged

    def _copy(self, source: View, target: View, way: str) -> None:
        if source.memory.on_host:
            source = source._replace(dim=(), stride=())
        label = f"copy {way} for {self._group.main.name}"
        self.emit(label, "_pointwise", pointwise_arguments(target, source))

    def call(self, op: str, *arguments: Any) -> None:
        self.emit(self._label(), op, list(arguments), self.writes)
        for source, target in self._copies_after:
            self._copy(source, target, "out")

    def call_allocating(self, kernel: str, run: Callable[..., None], *arguments: Any) -> None:
        """`run` copies its result to the last argument, and so the copy's op checks that."""
        self._describe("_pointwise", pointwise_arguments(arguments[-1], self.constant(0)))

        def without_autocast(*tensors: Tensor | None) -> None:
            with torch._C._DisableAutocast():
                run(*tensors)

        plan = {"kernel": kernel, "allocates": True, "workspace_bytes": 0}
        self.steps.append(
            Step(self._label(), without_autocast, [*arguments], self.writes, plan, Memory(0))
        )

    def emit(self, label: str, op: str, arguments: list[Any], writes: Sequence[View] = ()) -> None:
        plan, written = self._describe(op, arguments), list(writes or arguments[-1:])
        self.steps.append(
            Step(label, op, arguments, written, plan, Memory(plan["workspace_bytes"]))
        )

    def _label(self) -> str:
        return " + ".join(node.name for node in self._grouping.in_order(self._group))

    def _describe(self, op: str, arguments: list[Any]) -> dict[str, Any]:
        stand_in = functools.cache(_memory.stand_in)

        def tensor_of(view: View) -> Tensor:
            held = view.memory.held
            is_known = held is not None and held.is_cpu
            return view.of(held if is_known else stand_in(view.memory))  # type: ignore[arg-type]

        describe = getattr(torch.ops.torch_ext, f"{op}_plan")
        try:
            tensors = _memory.with_tensors(arguments, tensor_of)
            return dict(json.loads(describe(*tensors, self.target.limits, self._choice)))
        except RuntimeError as error:
            reason = str(error).partition(": ")[2]
            raise GraphNotSupportedError(f"torch_ext.graph: {self._group.main}: {reason}") from None


def pointwise_arguments(
    result: object,
    a: object,
    b: object = None,
    arithmetic: str = "copy",
    activation: tuple[int, float] = (0, 0.0),
    clips: tuple[float, float] = (0.0, 0.0),
) -> list[Any]:
    return [
        a,
        b,
        ARITHMETIC.index(arithmetic),
        activation[0],
        *map(float, (activation[1], *clips)),
        result,
    ]


def copy_into(
    out: Tensor, values: Tensor, activation: int = 0, negative_slope: float = 0.0
) -> None:
    _POINTWISE(*pointwise_arguments(out, values, activation=(activation, negative_slope)))


def _temporary(dtype: torch.dtype, dim: tuple[int, ...], stride: tuple[int, ...]) -> View:
    return View(Memory(_memory.span_bytes(dim, stride, dtype)), dtype, dim, stride)
