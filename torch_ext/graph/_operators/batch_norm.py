"""Batch norm's nodes, and the sums that it starts from."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch_ext.dtypes import DataType
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._groups import Group, activation_of
from torch_ext.graph._inference import accumulator_of, expect_dim, per_channel
from torch_ext.graph._lowering import Lowering
from torch_ext.graph._node import Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor

_VECTORS = "scale", "bias", "mean", "inv_variance", "in_running_mean", "in_running_var"


class BatchNormNodes(Nodes):
    def batchnorm(
        self,
        input: tensor,
        scale: tensor,
        bias: tensor,
        in_running_mean: tensor | None = None,
        in_running_var: tensor | None = None,
        epsilon: tensor | float = 1e-5,
        momentum: tensor | float | None = 0.1,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[Any, ...]:
        """Returns y, the mean, 1 / sqrt(variance + epsilon), and the next running mean and
        variance, which are None if there are no running ones."""
        _refuse_peers("batchnorm", peer_stats)
        inputs = {"input": input, "scale": scale, "bias": bias}
        results = ["Y", "MEAN", "INV_VARIANCE"]
        if in_running_mean is not None or in_running_var is not None:
            inputs |= {"in_running_mean": in_running_mean, "in_running_var": in_running_var}  # type: ignore[dict-item]
            results += ["NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR"]
        numbers = {"epsilon": epsilon, "momentum": 0.1 if momentum is None else momentum}
        return (
            *self._add(
                _TRAINING,
                Call("batchnorm", compute_data_type, name),
                inputs,
                numbers,
                results=results,
            ),
            None,
            None,
        )[:5]

    def batchnorm_inference(
        self,
        input: tensor,
        mean: tensor,
        inv_variance: tensor,
        scale: tensor,
        bias: tensor,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tensor:
        """`(input - mean) * inv_variance * scale + bias`."""
        inputs = dict(input=input, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
        return self._add(
            _INFERENCE, Call("batchnorm_inference", compute_data_type, name), inputs, results=["Y"]
        )[0]

    def batchnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> tuple[tensor, ...]:
        """Returns the gradients of a training norm's input, scale and bias."""
        _refuse_peers("batchnorm_backward", peer_stats)
        inputs = dict(input=input, grad=grad, scale=scale, mean=mean, inv_variance=inv_variance)
        return self._add(
            _BACKWARD,
            Call("batchnorm_backward", compute_data_type, name),
            inputs,
            results=["DX", "DSCALE", "DBIAS"],
        )

    def genstats(
        self, input: tensor, compute_data_type: Any = DataType.NOT_SET, name: str = ""
    ) -> tuple[tensor, ...]:
        """Returns each channel's sum, and its sum of squares."""
        call = Call("genstats", compute_data_type, name)
        return self._add(_SUMS, call, {"input": input}, results=["SUM", "SQ_SUM"])


def _refuse_peers(kind: str, peer_stats: Sequence[tensor] | None) -> None:
    if peer_stats:
        raise GraphNotSupportedError(expected("no peer_stats", len(peer_stats), kind))


def _infer(node: Node) -> list[Result]:
    image, scale = node.inputs["input"], node.inputs["scale"]
    dim, vector = tuple(image.get_dim()), per_channel(image)
    if len(dim) < 2:
        raise ValueError(expected("input of dim [N, C, ...]", list(dim), node))
    for key, operand in node.inputs.items():
        if key in _VECTORS and operand.get_dim() != [dim[1]]:
            expect_dim(node, key, operand, vector)
    results = [Result(dim, image)]
    if node.kind == "batchnorm_backward":
        expect_dim(node, "grad", node.inputs["grad"], dim)
        return [Result(dim, image, is_last_in_cudnn=True)] + [
            Result(vector, scale, scale.get_data_type())
        ] * 2
    if node.kind == "batchnorm":
        if math.prod(dim) <= dim[1]:
            raise ValueError(expected("more than 1 value a channel", f"dim {list(dim)}", node))
        running = [node.inputs[key] for key in _VECTORS[-2:] if key in node.inputs]
        results += [Result(vector, scale, accumulator_of(image))] * 2
        results += [Result(vector, old, old.get_data_type()) for old in running]
    return results


def _infer_sums(node: Node) -> list[Result]:
    image = node.inputs["input"]
    if len(image.get_dim()) < 2:
        raise ValueError(expected("input of dim [N, C, ...]", image.get_dim(), node))
    return [Result(per_channel(image), image, accumulator_of(image))] * 2


def _lower_training(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    running = inputs.get("in_running_mean"), inputs.get("in_running_var")
    statistics = [*lowering.needed(group.main.outputs[1:]), None, None][:4]
    _lower(
        lowering,
        "_batch_norm_train_out",
        group,
        inputs["bias"],
        [group.result],
        [*running, *statistics],
        lambda: [
            *map(lowering.vector, running),
            lowering.number(group.main, "momentum"),
            lowering.number(group.main, "epsilon"),
            lowering.image(group.result, written=True),
            *(lowering.vector(one, written=True) for one in statistics),
        ],
    )


def _lower_inference(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    saved = inputs["mean"], inputs["inv_variance"]
    _lower(
        lowering,
        "_batch_norm_infer_out",
        group,
        inputs["bias"],
        [group.result],
        saved,
        lambda: [*map(lowering.vector, saved), lowering.image(group.result, written=True)],
    )


def _lower_backward(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    saved, gradient, passed = (inputs["mean"], inputs["inv_variance"]), inputs["grad"], None
    if group.activation is not None:
        gradient, passed = group.activation.inputs["loss"], gradient
        passed = passed if passed._is_output else None
    of_input, *of_parameters = lowering.needed(group.main.outputs)
    _lower(
        lowering,
        "_batch_norm_backward_out",
        group,
        group.recomputed.inputs["bias"] if group.recomputed else None,
        [gradient, of_input, passed],
        [*saved, *of_parameters],
        lambda: [
            group.recomputed is None,
            lowering.image(gradient),
            *map(lowering.vector, saved),
            *(lowering.image(one, written=True) for one in (of_input, passed)),
            *(lowering.vector(one, written=True) for one in of_parameters),
        ],
    )


def _lower(
    lowering: Lowering,
    op: str,
    group: Group,
    bias: tensor | None,
    images: Sequence[tensor | None],
    vectors: Sequence[tensor | None],
    own_arguments: Callable[[], list[Any]],
) -> None:
    input, scale = group.main.inputs["input"], group.main.inputs.get("scale")

    def attempt() -> None:
        lowering.compute_in([input, group.addend, *images], [scale, bias, *vectors])
        common = (
            lowering.image(input),
            lowering.image(group.addend),
            *map(lowering.vector, (scale, bias)),
        )
        lowering.call(op, *common, *activation_of(group.activation), *own_arguments())

    # The op knows best which strides it can take. If it refuses these, all become dense.
    before = len(lowering.steps)
    try:
        attempt()
    except GraphNotSupportedError:
        del lowering.steps[before:]
        lowering.begin(group)
        lowering.hold_images_like(input)
        attempt()


def _lower_sums(lowering: Lowering, group: Group) -> None:
    """They are the parameters' gradients of a norm that changes nothing, if the gradient is x."""
    image, (sums, squares) = group.main.inputs["input"], lowering.needed(group.main.outputs)
    zero, one = (
        tensor().set_value(value).set_dim(image.get_dim()[1:2]).set_stride([0]) for value in (0, 1)
    )
    _lower(
        lowering,
        "_batch_norm_backward_out",
        group,
        None,
        [],
        [sums, squares],
        lambda: [
            False,
            lowering.image(image),
            *map(lowering.vector, (zero, one)),
            None,
            None,
            *(lowering.vector(total, written=True) for total in (squares, sums)),
        ],
    )


_TRAINING = Operator(_infer, _lower_training, "image", takes_activation=True, vectors=_VECTORS)
_INFERENCE = Operator(_infer, _lower_inference, "image", takes_activation=True, vectors=_VECTORS)
_BACKWARD = Operator(_infer, _lower_backward, vectors=_VECTORS)
_SUMS = Operator(_infer_sums, _lower_sums)
