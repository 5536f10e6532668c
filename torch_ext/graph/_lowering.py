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
from torch_ext._ops.activation import ARITHMETIC
from torch_ext._ops.adamw_step import group_records
from torch_ext.dtypes import DataType, Layout
from torch_ext.graph import _inference, _memory
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._groups import Group, Grouping, activation_of
from torch_ext.graph._memory import Memory, View
from torch_ext.graph._nodes import Node
from torch_ext.graph._tensor import tensor

_KERNEL_TYPES = DataType.HALF, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE


@dataclass
class Step:
    label: str
    op: str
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
    """`steps` run the nodes. A tensor that a kernel cannot take as it is goes through a copy."""

    _dense: tuple[int, ...] | None

    def __init__(self, nodes: Sequence[Node], target: Target, fuses: bool, choice: int) -> None:
        self.steps: list[Step] = []
        self._target, self._choice = target, choice
        self._views: dict[tensor, View] = {}
        self._grouping = Grouping(nodes, fuses)
        for group in self._grouping.groups:
            self._begin(group)
            getattr(self, f"_{group.main.kind}", self._pointwise)(group, group.main.inputs)

    def _conv_fprop(self, group: Group, inputs: dict[str, Any]) -> None:
        image, weight, bias = inputs["image"], inputs["weight"], group.addend
        self._compute_in([image, group.result], [weight, bias])
        self._call(
            "_depthwise_forward_out",
            self._image(image),
            self._parameter(self._view(weight)),
            self._vector(bias),
            _inference.window_of(group.main),
            *activation_of(group.activation),
            self._image(group.result, written=True),
        )

    def _conv_dgrad(self, group: Group, inputs: dict[str, Any]) -> None:
        self._compute_in([inputs["loss"], group.result], [inputs["filter"]])
        loss, result = self._image(inputs["loss"]), self._image(group.result, written=True)
        weight, window = (
            self._parameter(self._view(inputs["filter"])),
            _inference.window_of(group.main),
        )
        self._call("_depthwise_backward_out", loss, result, weight, window, result, None, None)

    def _conv_wgrad(self, group: Group, inputs: dict[str, Any]) -> None:
        self._compute_in([inputs["loss"], inputs["image"]], [group.result])
        images, window = (
            map(self._image, (inputs["loss"], inputs["image"])),
            _inference.window_of(group.main),
        )
        result = self._parameter(self._view(group.main.outputs[0]), written=True)
        self._call("_depthwise_backward_out", *images, result, window, None, result, None)

    def _avg_pool(self, group: Group, inputs: dict[str, Any]) -> None:
        self._compute_in([inputs["input"], group.result], [])
        images = self._image(inputs["input"]), self._image(group.result, written=True)
        self._call("_pool", *images, _inference.pooling_of(group.main).window, False)

    def _batchnorm(self, group: Group, inputs: dict[str, Any]) -> None:
        running = inputs.get("in_running_mean"), inputs.get("in_running_var")
        statistics = [*self._needed(group.main.outputs[1:]), None, None][:4]
        self._norm(
            "_batch_norm_train_out",
            group,
            inputs["bias"],
            [group.result],
            [*running, *statistics],
            lambda: [
                *map(self._vector, running),
                self._number(group.main, "momentum"),
                self._number(group.main, "epsilon"),
                self._image(group.result, written=True),
                *(self._vector(one, written=True) for one in statistics),
            ],
        )

    def _batchnorm_inference(self, group: Group, inputs: dict[str, Any]) -> None:
        saved = inputs["mean"], inputs["inv_variance"]
        self._norm(
            "_batch_norm_infer_out",
            group,
            inputs["bias"],
            [group.result],
            saved,
            lambda: [*map(self._vector, saved), self._image(group.result, written=True)],
        )

    def _batchnorm_backward(self, group: Group, inputs: dict[str, Any]) -> None:
        saved, gradient, passed = (inputs["mean"], inputs["inv_variance"]), inputs["grad"], None
        if group.activation is not None:
            gradient, passed = group.activation.inputs["loss"], gradient
            passed = passed if passed._is_output else None
        of_input, *of_parameters = self._needed(group.main.outputs)
        self._norm(
            "_batch_norm_backward_out",
            group,
            group.recomputed.inputs["bias"] if group.recomputed else None,
            [gradient, of_input, passed],
            [*saved, *of_parameters],
            lambda: [
                group.recomputed is None,
                self._image(gradient),
                *map(self._vector, saved),
                *(self._image(one, written=True) for one in (of_input, passed)),
                *(self._vector(one, written=True) for one in of_parameters),
            ],
        )

    def _norm(
        self,
        op: str,
        group: Group,
        bias: tensor | None,
        images: Sequence[tensor | None],
        vectors: Sequence[tensor | None],
        own_arguments: Callable[[], list[Any]],
    ) -> None:
        input, scale = group.main.inputs["input"], group.main.inputs["scale"]

        def attempt() -> None:
            self._compute_in([input, group.addend, *images], [scale, bias, *vectors])
            common = (
                self._image(input),
                self._image(group.addend),
                *map(self._vector, (scale, bias)),
            )
            self._call(op, *common, *activation_of(group.activation), *own_arguments())

        # The op knows best which strides it can take. If it refuses these, all become dense.
        before = len(self.steps)
        try:
            attempt()
        except GraphNotSupportedError:
            del self.steps[before:]
            self._begin(group)
            dim, stride = input.get_dim(), input.get_stride()
            is_last = len(dim) > 2 and stride[1] < stride[-1]
            order = dtypes._order(Layout.CHANNELS_LAST if is_last else Layout.ROW_MAJOR, len(dim))
            self._dense = dtypes._dense_strides(dim, order)
            attempt()

    def _adamw(self, group: Group, inputs: dict[str, Any]) -> None:
        node, count = group.main, len(inputs["params"])
        options = node.options
        params, *moments = (
            [self._view(one) for one in inputs.get(key, ())]
            for key in ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
        )
        pairs = zip(inputs["grads"], params, strict=True)
        grads = [self._staged(self._view(grad), param.dtype) for grad, param in pairs]
        self._writes += _memory.views_in([params, moments])

        # The kernel raises each parameter's counter before it reads it.
        held = self._target.counters.get(node)
        counters = View(Memory(4 * count, held=held), torch.float32, (count,), (1,))
        if held is None:
            operands = self._number(node, "step"), self._constant(-1)
            label = f"step of {node.name}"
            self._emit(label, "_pointwise", [*operands, ARITHMETIC.index("add"), 0, 0.0, counters])
        steps = [counters._replace(dim=(), stride=(), start=i) for i in range(count)]

        formula = "transformers" if options["correct_bias"] else "transformers_uncorrected"
        formula = formula if options["is_transformeradamw"] else "torch"
        lr, *betas = (self._number(node, key) for key in ("lr", "beta1", "beta2"))
        settings = {
            "lr": lr,
            "betas": betas,
            "amsgrad": moments[2],
            "maximize": options["maximize"],
        }
        settings |= {key: float(options[key]) for key in ("eps", "weight_decay")}
        scalars: list[View] = []
        records = group_records(settings, formula, count, scalars, View)
        tensors: list[Any] = [params, grads, *moments, (), steps, (), scalars]
        self._call("_adamw_step", *tensors, *records, *[None] * 3, 0.0, False, True)

    def _pointwise(self, group: Group, inputs: dict[str, Any]) -> None:
        node = group.main
        result = self._view(group.result or node.outputs[0])
        operands: list[View | None] = []
        for operand in node.operands():
            view, dim = self._view(operand), _inference.aligned_dim(node, operand, len(result.dim))
            stride = view.stride if dim == view.dim else (sum(view.stride),) * len(dim)
            operands.append(view._replace(dim=dim, stride=stride))
        kinds = {"add": "add", "bias": "add", "mul": "multiply"}
        arithmetic = "gradient" if node.kind.endswith("_backward") else kinds.get(node.kind, "copy")
        activation = activation_of(group.activation or node)
        self._writes.append(result)
        self._call(
            "_pointwise", *[*operands, None][:2], ARITHMETIC.index(arithmetic), *activation, result
        )

    def _begin(self, group: Group) -> None:
        self._group = group
        self._dtype = torch.float32  # of the step's images
        self._dense = None  # the strides that they must have
        self._writes: list[View] = []
        self._copies_after: list[tuple[View, View]] = []
        for node in group.nodes:
            activation_of(node)
            types = [one.get_data_type() for one in node.operands() if one._value is None]
            for found in (
                *types,
                *(one.get_data_type() for one in node.outputs),
                self._compute(node),
            ):
                if found not in (*_KERNEL_TYPES, DataType.NOT_SET):
                    what = "data_type HALF, BFLOAT16, FLOAT or DOUBLE"
                    raise GraphNotSupportedError(expected(what, found.name, node))

    def _compute(self, node: Node) -> DataType:
        return self._target.compute if node.compute is DataType.NOT_SET else node.compute

    def _compute_in(
        self, images: Sequence[tensor | None], parameters: Sequence[tensor | None]
    ) -> None:
        """Kernels take images of one dtype, so the widest wins."""
        types = [one.get_data_type() for one in images if one is not None]
        others = [one.get_data_type() for one in parameters if one and one._value is None]
        if DataType.DOUBLE in (*others, *map(self._compute, self._group.nodes)):
            types.append(DataType.DOUBLE)
        self._dtype = functools.reduce(torch.promote_types, map(dtypes.torch_type, types))

    def _needed(self, results: Sequence[tensor]) -> list[tensor | None]:
        return [one if self._grouping.is_needed(one) else None for one in results]

    def _view(self, one: tensor) -> View:
        if one not in self._views:
            dim, stride = tuple(one.get_dim()), tuple(one.get_stride())
            if one._value is not None:
                view = self._constant(one._value)._replace(dim=dim, stride=stride)
            elif one.get_is_virtual():
                dtype = dtypes.torch_type(one.get_data_type())
                view = _temporary(dtype, dim, _inference.dense_like(one, dim))
            else:
                dtype = dtypes.torch_type(one.get_data_type())
                on_host = one._is_host_number and not one._is_result and self._is_on_gpu
                memory = Memory(_memory.span_bytes(dim, stride, dtype), on_host, port=one)
                view = View(memory, dtype, dim, stride)
            self._views[one] = view
        return self._views[one]

    @property
    def _is_on_gpu(self) -> bool:
        return self._target.device.type == "cuda"

    def _constant(self, value: float) -> View:
        held = torch.tensor([value], dtype=torch.float64, device="cpu")
        return View(Memory(8, self._is_on_gpu, held=held), held.dtype, (), ())

    def _number(self, node: Node, key: str) -> View:
        if key in node.options:
            return self._constant(node.options[key])
        return self._view(node.inputs[key])._replace(dim=(), stride=())

    def _image(self, one: tensor | None, written: bool = False) -> View | None:
        return self._staged(self._view(one), self._dtype, self._dense, written) if one else None

    def _vector(self, one: tensor | None, written: bool = False) -> View | None:
        if one is None:
            return None
        view = self._view(one)
        stride = view.stride[len(view.dim) > 1 :][:1] or (1,)
        return self._parameter(view._replace(dim=(math.prod(view.dim),), stride=stride), written)

    def _parameter(self, view: View, written: bool = False) -> View:
        wide = torch.promote_types(self._dtype, torch.float32)
        return self._staged(view, view.dtype if view.dtype is self._dtype else wide, None, written)

    def _staged(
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
            self._writes.append(staged)
        return staged

    def _copy(self, source: View, target: View, way: str) -> None:
        if source.memory.on_host:
            source = source._replace(dim=(), stride=())
        label = f"copy {way} for {self._group.main.name}"
        self._emit(label, "_pointwise", [source, None, ARITHMETIC.index("copy"), 0, 0.0, target])

    def _call(self, op: str, *arguments: Any) -> None:
        label = " + ".join(node.name for node in self._grouping.in_order(self._group))
        self._emit(label, op, list(arguments), self._writes)
        for source, target in self._copies_after:
            self._copy(source, target, "out")

    def _emit(self, label: str, op: str, arguments: list[Any], writes: Sequence[View] = ()) -> None:
        stand_in = functools.cache(_memory.stand_in)

        def tensor_of(view: View) -> Tensor:
            held = view.memory.held
            is_known = held is not None and held.is_cpu
            return view.of(held if is_known else stand_in(view.memory))  # type: ignore[arg-type]

        describe = getattr(torch.ops.torch_ext, f"{op}_plan")
        try:
            tensors = _memory.with_tensors(arguments, tensor_of)
            plan = json.loads(describe(*tensors, self._target.limits, self._choice))
        except RuntimeError as error:
            reason = str(error).partition(": ")[2]
            raise GraphNotSupportedError(f"torch_ext.graph: {self._group.main}: {reason}") from None
        written = list(writes or arguments[-1:])
        self.steps.append(
            Step(label, op, arguments, written, plan, Memory(plan["workspace_bytes"]))
        )


def _temporary(dtype: torch.dtype, dim: tuple[int, ...], stride: tuple[int, ...]) -> View:
    return View(Memory(_memory.span_bytes(dim, stride, dtype)), dtype, dim, stride)
