"""The nodes that normalise each sample by its own statistics: layer, RMS and instance norm."""

import enum
import math
from typing import Any

import torch

from torch_ext import dtypes
from torch_ext.dtypes import DataType
from torch_ext.graph._errors import expected
from torch_ext.graph._groups import Group, activation_of
from torch_ext.graph._inference import accumulator_of, expect_dim, per_channel
from torch_ext.graph._lowering import Lowering
from torch_ext.graph._memory import View
from torch_ext.graph._node import Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor


class norm_forward_phase(enum.Enum):
    """Only in training does a norm give its statistics."""

    NOT_SET = enum.auto()
    INFERENCE = enum.auto()
    TRAINING = enum.auto()


Phase = norm_forward_phase | str  # or its name


class SampleNormNodes(Nodes):
    def layernorm(
        self,
        norm_forward_phase: Phase,
        input: tensor,
        scale: tensor,
        bias: tensor | None = None,
        epsilon: tensor | float = 1e-5,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        """Over the dimensions that `scale` has. Returns y, the mean and 1 / sqrt(var + epsilon)."""
        call = Call("layernorm", compute_data_type, name)
        return self._normalize(_LAYER, call, norm_forward_phase, input, scale, bias, epsilon)

    def adalayernorm(
        self,
        norm_forward_phase: Phase,
        input: tensor,
        scale: tensor,
        bias: tensor | None = None,
        epsilon: tensor | float = 1e-5,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        """As `layernorm`, with a scale and a bias for each element of the first dimension."""
        call = Call("adalayernorm", compute_data_type, name)
        return self._normalize(_LAYER, call, norm_forward_phase, input, scale, bias, epsilon)

    def rmsnorm(
        self,
        norm_forward_phase: Phase,
        input: tensor,
        scale: tensor,
        bias: tensor | None = None,
        epsilon: tensor | float = 1e-5,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        """As `layernorm`, with no mean."""
        call = Call("rmsnorm", compute_data_type, name)
        return self._normalize(_LAYER, call, norm_forward_phase, input, scale, bias, epsilon)

    def instancenorm(
        self,
        norm_forward_phase: Phase,
        input: tensor,
        scale: tensor,
        bias: tensor | None = None,
        epsilon: tensor | float = 1e-5,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        """As `layernorm`, over each channel of each image, with a scale of [1, C, 1, ...]."""
        call = Call("instancenorm", compute_data_type, name)
        return self._normalize(_INSTANCE, call, norm_forward_phase, input, scale, bias, epsilon)

    def layernorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[tensor, ...]:
        """Returns the gradients of the input, the scale and the bias, as do the others."""
        inputs = dict(grad=grad, input=input, scale=scale, mean=mean, inv_variance=inv_variance)
        call = Call("layernorm_backward", compute_data_type, name)
        return self._add(_LAYER_BACKWARD, call, inputs, results=["DX", "DSCALE", "DBIAS"])

    def adalayernorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[tensor, ...]:
        inputs = dict(grad=grad, input=input, scale=scale, mean=mean, inv_variance=inv_variance)
        call = Call("adalayernorm_backward", compute_data_type, name)
        return self._add(_LAYER_BACKWARD, call, inputs, results=["DX", "DSCALE", "DBIAS"])

    def instancenorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[tensor, ...]:
        inputs = dict(grad=grad, input=input, scale=scale, mean=mean, inv_variance=inv_variance)
        call = Call("instancenorm_backward", compute_data_type, name)
        return self._add(_INSTANCE_BACKWARD, call, inputs, results=["DX", "DSCALE", "DBIAS"])

    def rmsnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        inv_variance: tensor,
        has_dbias: bool = False,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        inputs = dict(grad=grad, input=input, scale=scale, inv_variance=inv_variance)
        call, options = (
            Call("rmsnorm_backward", compute_data_type, name),
            {"has_dbias": bool(has_dbias)},
        )
        results = ["DX", "Dscale", "Dbias"][: 2 + bool(has_dbias)]
        return (*self._add(_LAYER_BACKWARD, call, inputs, None, options, results), None)[:3]

    def _normalize(
        self,
        operator: Operator,
        call: Call,
        phase: Phase,
        input: tensor,
        scale: tensor,
        bias: tensor | None,
        epsilon: tensor | float,
    ) -> tuple[Any, ...]:
        phase_name = getattr(phase, "name", phase)
        if phase_name not in ("TRAINING", "INFERENCE"):
            what = "norm_forward_phase.TRAINING or INFERENCE"
            raise TypeError(expected(what, repr(phase), call.name or call.kind))
        inputs = {"input": input, "scale": scale} | ({} if bias is None else {"bias": bias})
        names = ["Y", "INV_VARIANCE"] if call.kind == "rmsnorm" else ["Y", "MEAN", "INV_VARIANCE"]
        given = names if phase_name == "TRAINING" else names[:1]
        options = {"norm_forward_phase": phase_name}
        return (
            *self._add(operator, call, inputs, {"epsilon": epsilon}, options, given),
            None,
            None,
        )[: len(names)]


def _normalized(node: Node) -> list[int]:
    """The dimensions that the statistics are taken over."""
    image, scale = node.inputs["input"], node.inputs["scale"]
    dim, own = image.get_dim(), scale.get_dim()
    if node.kind.startswith("instancenorm"):
        if len(dim) < 3:
            raise ValueError(expected("input of dim [N, C, L, ...]", dim, node))
        expect_dim(node, "scale", scale, per_channel(image))
        return [*range(2, len(dim))]
    if len(own) != len(dim) or any(
        size not in (1, whole) for size, whole in zip(own, dim, strict=True)
    ):
        raise ValueError(expected(f"scale of dim {dim} with some sizes 1", own, node))
    return [d for d in range(node.kind.startswith("ada"), len(dim)) if own[d] != 1]


def _infer(node: Node) -> list[Result]:
    image, scale, normalized = node.inputs["input"], node.inputs["scale"], _normalized(node)
    dim, vector = tuple(image.get_dim()), tuple(scale.get_dim())
    statistics = tuple(1 if d in normalized else size for d, size in enumerate(dim))
    dims = {"grad": dim, "bias": vector, "mean": statistics, "inv_variance": statistics}
    for key, wanted in dims.items():
        if key in node.inputs:
            expect_dim(node, key, node.inputs[key], wanted)
    if "grad" in node.inputs:
        first = Result(dim, image, is_last_in_cudnn=not node.kind.startswith("ada"))
        other = Result(vector, scale, fallback=scale.get_data_type())
    else:
        first, other = Result(dim, image), Result(statistics, image, accumulator_of(image))
    return [first, *[other] * (len(node.outputs) - 1)]


class _Sets:
    """A layer norm's tensors as its ops take them: [set][row][width], in the input's order."""

    def __init__(self, lowering: Lowering, node: Node) -> None:
        self._lowering, image, width = lowering, node.inputs["input"], _normalized(node)
        dim, stride = image.get_dim(), image.get_stride()
        sets = [0] if node.inputs["scale"].get_dim()[:1] != [1] and 0 not in width else []
        rows = [d for d in range(len(dim)) if d not in sets + width]
        self._parts = [sorted(part, key=lambda d: -stride[d]) for part in (sets, rows, width)]

    def of(
        self,
        one: tensor | None,
        dtype: torch.dtype,
        without: int | None = None,
        written: bool = False,
    ) -> View | None:
        """Parameters are `without` part 1, and statistics without part 2."""
        if one is None:
            return None
        view = self._lowering.view(one)
        order = [d for part in self._parts for d in part]
        view = self._lowering.staged(view, dtype, dtypes._dense_strides(view.dim, order), written)
        parts = (part for index, part in enumerate(self._parts) if index != without)
        return view.reshaped([math.prod(view.dim[d] for d in part) for part in parts])

    def parameter(self, one: tensor | None, written: bool = False) -> View | None:
        if one is None:
            return None
        return self.of(one, self._lowering.parameter_dtype(self._lowering.view(one)), 1, written)

    def statistic(self, one: tensor | None, written: bool = False) -> View | None:
        return self.of(one, self._lowering.accumulator, 2, written)

    def output(self, one: tensor, written: bool = False) -> View | None:
        """Or its gradient. The kernels can have fp32 on one side and 16 bits on the other."""
        dtype, own = self._lowering.dtype, dtypes.torch_type(one.get_data_type())
        mixes = own.is_floating_point and own.itemsize + dtype.itemsize == 6
        return self.of(one, own if mixes else dtype, None, written)


def _statistics_of(lowering: Lowering, node: Node) -> list[tensor | None]:
    """The mean and the inverse deviation that are wanted of a forward."""
    return [None, None, *lowering.needed(node.outputs[1:])][-2:]


def _lower_layer(lowering: Lowering, group: Group) -> None:
    node, sets = group.main, _Sets(lowering, group.main)
    image, scale, bias, y = *map(node.inputs.get, ("input", "scale", "bias")), node.outputs[0]
    lowering.compute_in([image], [scale, bias, y])
    lowering.call(
        "_layer_norm_out",
        sets.of(image, lowering.dtype),
        sets.parameter(scale),
        node.kind != "rmsnorm",
        *(sets.statistic(one, written=True) for one in _statistics_of(lowering, node)),
        sets.parameter(bias),
        lowering.host_number(node, "epsilon"),
        sets.output(y, written=True),
    )


def _lower_layer_backward(lowering: Lowering, group: Group) -> None:
    inputs, sets = group.main.inputs, _Sets(lowering, group.main)
    of_input, of_scale, of_bias = [*lowering.needed(group.main.outputs), None][:3]
    lowering.compute_in([inputs["input"], of_input], [inputs["scale"], inputs["grad"]])
    lowering.call(
        "_layer_norm_backward_out",
        sets.of(inputs["input"], lowering.dtype),
        sets.parameter(inputs["scale"]),
        "mean" in inputs,
        *(sets.statistic(inputs.get(key)) for key in ("mean", "inv_variance")),
        sets.output(inputs["grad"]),
        sets.of(of_input, lowering.dtype, written=True),
        *(sets.parameter(one, written=True) for one in (of_scale, of_bias)),
    )


def _table(lowering: Lowering, one: tensor | None, written: bool = False) -> View | None:
    """An instance norm's statistic, as [image][channel]."""
    if one is None:
        return None
    view = lowering.view(one)
    dense = dtypes._dense_strides(view.dim, range(len(view.dim)))
    return lowering.staged(view, lowering.accumulator, dense, written).reshaped(view.dim[:2])


def _lower_instance(lowering: Lowering, group: Group) -> None:
    node = group.main
    image, scale, bias = node.inputs["input"], node.inputs["scale"], node.inputs.get("bias")
    lowering.compute_in([image, group.addend, group.result], [scale, bias])
    lowering.hold_images_like(image)
    lowering.call(
        "_instance_norm_out",
        lowering.image(image),
        lowering.vector(scale),
        *(_table(lowering, one, written=True) for one in _statistics_of(lowering, node)),
        lowering.vector(bias),
        lowering.image(group.addend),
        *activation_of(group.activation),
        lowering.host_number(node, "epsilon"),
        lowering.image(group.result, written=True),
    )


def _lower_instance_backward(lowering: Lowering, group: Group) -> None:
    inputs, (of_input, *of_parameters) = group.main.inputs, lowering.needed(group.main.outputs)
    lowering.compute_in([inputs["input"], inputs["grad"], of_input], [inputs["scale"]])
    lowering.hold_images_like(inputs["input"])
    lowering.call(
        "_instance_norm_backward_out",
        lowering.image(inputs["input"]),
        lowering.vector(inputs["scale"]),
        *(_table(lowering, inputs[key]) for key in ("mean", "inv_variance")),
        lowering.image(inputs["grad"]),
        lowering.image(of_input, written=True),
        *(lowering.vector(one, written=True) for one in of_parameters),
    )


_LAYER = Operator(_infer, _lower_layer, packs_booleans=True)
_LAYER_BACKWARD = Operator(_infer, _lower_layer_backward, packs_booleans=True)
_INSTANCE = Operator(_infer, _lower_instance, "image", takes_activation=True)
_INSTANCE_BACKWARD = Operator(_infer, _lower_instance_backward)
