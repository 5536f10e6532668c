"""Convolution's nodes. Those that are not depthwise go to PyTorch's kernels."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_ext._ops.arguments import Size, integers
from torch_ext.dtypes import DataType
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._groups import Group, activation_of
from torch_ext.graph._inference import expect_dim
from torch_ext.graph._lowering import Lowering, copy_into
from torch_ext.graph._node import Call, Dim, Node, Nodes, Operator, Result
from torch_ext.graph._operators import whole_convolution
from torch_ext.graph._tensor import tensor


class convolution_mode(enum.Enum):
    CROSS_CORRELATION = enum.auto()
    CONVOLUTION = enum.auto()


Mode = convolution_mode


class ConvolutionNodes(Nodes):
    def conv_fprop(
        self,
        image: tensor,
        weight: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
        *,
        pre_padding: Size | None = None,
        post_padding: Size | None = None,
        convolution_mode: Mode = Mode.CROSS_CORRELATION,
    ) -> tensor:
        """In 1d to 3d, with as many groups as the weight implies."""
        call, inputs = (
            Call("conv_fprop", compute_data_type, name),
            {"image": image, "weight": weight},
        )
        options = _options(
            call, padding, stride, dilation, pre_padding, post_padding, convolution_mode
        )
        return self._add(_FPROP, call, inputs, options=options, results=["Y"])[0]

    def conv_dgrad(
        self,
        loss: tensor,
        filter: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
        *,
        pre_padding: Size | None = None,
        post_padding: Size | None = None,
        convolution_mode: Mode = Mode.CROSS_CORRELATION,
    ) -> tensor:
        """The image's gradient. Declare its `dim` at a stride above 1, or with other groups than
        one or one a filter."""
        call, inputs = Call("conv_dgrad", compute_data_type, name), {"loss": loss, "filter": filter}
        options = _options(
            call, padding, stride, dilation, pre_padding, post_padding, convolution_mode
        )
        return self._add(_DGRAD, call, inputs, options=options, results=["DX"])[0]

    def conv_wgrad(
        self,
        image: tensor,
        loss: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
        *,
        pre_padding: Size | None = None,
        post_padding: Size | None = None,
        convolution_mode: Mode = Mode.CROSS_CORRELATION,
    ) -> tensor:
        """The weight's gradient. Declare its `dim` unless it is depthwise, at stride 1."""
        call, inputs = Call("conv_wgrad", compute_data_type, name), {"image": image, "loss": loss}
        options = _options(
            call, padding, stride, dilation, pre_padding, post_padding, convolution_mode
        )
        return self._add(_WGRAD, call, inputs, options=options, results=["DW"])[0]


def _options(
    call: Call,
    padding: Size,
    stride: Size,
    dilation: Size,
    before: Size | None,
    after: Size | None,
    mode: Mode,
) -> dict[str, Size]:
    if mode is not Mode.CROSS_CORRELATION:
        raise GraphNotSupportedError(expected("a cross-correlation", mode, call.name or call.kind))
    return {
        "pre_padding": padding if before is None else before,
        "post_padding": padding if after is None else after,
        "stride": stride,
        "dilation": dilation,
    }


def _window_of(node: Node) -> Dim:
    """A convolution's options, as the kernel ops take them."""
    rank = len(next(node.operands()).get_dim())
    if rank not in (3, 4, 5):
        raise GraphNotSupportedError(expected("tensors of 3 to 5 dimensions", rank, node))
    before, after, stride, dilation = (
        integers(f"graph: {node}", key, node.options[key], rank - 2)
        for key in ("pre_padding", "post_padding", "stride", "dilation")
    )
    if min(*stride, *dilation) < 1 or min(*before, *after) < 0:
        what = "a positive stride and dilation, and no negative padding"
        raise ValueError(expected(what, node.options, node))
    pads = (pad for pair in zip(before, after, strict=True) for pad in pair)
    return (*stride, *pads, *dilation)


def _axes(node: Node) -> list[tuple[int, int, int, int]]:
    """Each axis's dimension, stride, padding of both sides together, and dilation."""
    window = _window_of(node)
    count = len(window) // 4
    if len({len(operand.get_dim()) for operand in node.operands()}) > 1:
        got = [operand.get_dim() for operand in node.operands()]
        raise ValueError(expected("tensors of one rank", got, node))
    return [
        (2 + d, window[d], sum(window[count + 2 * d :][:2]), window[3 * count + d])
        for d in range(count)
    ]


def _convolved(node: Node, image: Sequence[int], weight: Sequence[int]) -> Dim:
    got = f"image {list(image)} and weight {list(weight)}"
    if len(image) != len(weight):
        raise ValueError(expected("tensors of one rank", got, node))
    groups = image[1] // max(weight[1], 1)
    if groups == 0 or groups * weight[1] != image[1] or weight[0] % groups:
        what = "a weight of whole groups of the image's channels"
        raise GraphNotSupportedError(expected(what, got, node))
    sizes = [
        (image[d] + pad - dilation * (weight[d] - 1) - 1) // stride + 1
        for d, stride, pad, dilation in _axes(node)
    ]
    if min(sizes) < 1:
        raise ValueError(expected("a filter that fits the padded image", got, node))
    return (image[0], weight[0], *sizes)


def _declared_or(node: Node, guess: Dim) -> Dim:
    if (declared := node.outputs[0]._declared.dim) is not None:
        return declared
    if any(stride > 1 for _, stride, _, _ in _axes(node)):
        what = "set_dim on its result, since several sizes fit a stride above 1"
        raise ValueError(expected(what, "none", node))
    if min(guess[1:]) < 1:
        raise ValueError(expected("sizes that leave a result", f"dim {list(guess)}", node))
    return guess


def _infer_fprop(node: Node) -> list[Result]:
    image, weight = node.operands()
    _axes(node)
    return [
        Result(_convolved(node, image.get_dim(), weight.get_dim()), image, is_last_in_cudnn=True)
    ]


def _infer_dgrad(node: Node) -> list[Result]:
    loss, weight = (operand.get_dim() for operand in node.operands())
    sizes = (loss[d] - pad + dilation * (weight[d] - 1) for d, _, pad, dilation in _axes(node))
    image = _declared_or(node, (loss[0], loss[1] if weight[1] == 1 else weight[1], *sizes))
    expect_dim(node, "loss", node.inputs["loss"], _convolved(node, image, weight))
    return [Result(image, node.inputs["loss"], is_last_in_cudnn=True)]


def _infer_wgrad(node: Node) -> list[Result]:
    image, loss = (operand.get_dim() for operand in node.operands())
    sizes = [(image[d] + pad - loss[d]) // dilation + 1 for d, _, pad, dilation in _axes(node)]
    weight = _declared_or(node, (loss[1], 1, *sizes))
    expect_dim(node, "loss", node.inputs["loss"], _convolved(node, image, weight))
    return [Result(weight, node.inputs["image"], is_last_in_cudnn=True)]


def _is_depthwise_image(weight: tensor) -> bool:
    return weight.get_dim()[1] == 1 and len(weight.get_dim()) < 5


def _lower_fprop(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    image, weight, bias = inputs["image"], inputs["weight"], group.addend
    if not _is_depthwise_image(weight):
        return _lower_allocating(
            lowering, group, whole_convolution.convolve, [image, weight, group.result], weight
        )
    lowering.compute_in([image, group.result], [weight, bias])
    lowering.call(
        "_depthwise_forward_out",
        lowering.image(image),
        lowering.parameter(lowering.view(weight)),
        lowering.vector(bias),
        _window_of(group.main),
        *activation_of(group.activation),
        lowering.image(group.result, written=True),
    )


def _lower_dgrad(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    if not _is_depthwise_image(inputs["filter"]):
        tensors = inputs["loss"], inputs["filter"], group.result
        return _lower_allocating(
            lowering, group, whole_convolution.input_gradient, tensors, inputs["filter"]
        )
    lowering.compute_in([inputs["loss"], group.result], [inputs["filter"]])
    loss, result = lowering.image(inputs["loss"]), lowering.image(group.result, written=True)
    weight, window = (
        lowering.parameter(lowering.view(inputs["filter"])),
        _window_of(group.main),
    )
    lowering.call("_depthwise_backward_out", loss, result, weight, window, result, None, None)


def _lower_wgrad(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    if not _is_depthwise_image(weight := group.main.outputs[0]):
        tensors = inputs["loss"], inputs["image"], weight
        return _lower_allocating(
            lowering, group, whole_convolution.weight_gradient, tensors, weight
        )
    lowering.compute_in([inputs["loss"], inputs["image"]], [group.result])
    images, window = (
        map(lowering.image, (inputs["loss"], inputs["image"])),
        _window_of(group.main),
    )
    result = lowering.parameter(lowering.view(group.main.outputs[0]), written=True)
    lowering.call("_depthwise_backward_out", *images, result, window, None, result, None)


def _lower_allocating(
    lowering: Lowering,
    group: Group,
    work_out: Callable[..., Tensor],
    tensors: Sequence[Any],
    weight: tensor,
) -> None:
    """`tensors` are the two operands and the result."""
    lowering.compute_in([*tensors, group.addend], [])
    window = _window_of(group.main)
    code, slope = activation_of(group.activation)

    def run(first: Tensor, second: Tensor, bias: Tensor | None, out: Tensor) -> None:
        copy_into(out, work_out(window, first, second, bias, out.shape), code, slope)

    operands = *map(lowering.image, tensors[:2]), lowering.vector(group.addend, is_like_images=True)
    kernel = "depthwise_conv3d" if weight.get_dim()[1] == 1 else "PyTorch's convolution"
    lowering.call_allocating(kernel, run, *operands, lowering.written(tensors[2]))


_FPROP = Operator(_infer_fprop, _lower_fprop, "channels", takes_activation=True)
_DGRAD = Operator(_infer_dgrad, _lower_dgrad)
_WGRAD = Operator(_infer_wgrad, _lower_wgrad)
