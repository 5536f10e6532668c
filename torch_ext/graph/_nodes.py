"""The methods that add nodes to a graph."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_ext._ops.arguments import Size
from torch_ext.dtypes import DataType, library_type
from torch_ext.graph._errors import GraphNotSupportedError, expected
from torch_ext.graph._tensor import tensor

Tensors = tensor | Sequence[tensor]


class convolution_mode(enum.Enum):
    CROSS_CORRELATION = enum.auto()
    CONVOLUTION = enum.auto()


@dataclass(eq=False)
class Node:
    """A recorded call: `kind` names the method, and `inputs` and `options` are its arguments."""

    kind: str
    name: str
    inputs: dict[str, Any]  # tensors, and lists of them
    options: dict[str, Any]
    compute: DataType
    outputs: list[tensor]

    def operands(self) -> Iterator[tensor]:
        for value in self.inputs.values():
            yield from value if isinstance(value, list) else [value]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.kind})"


class Nodes:
    """Every method also takes `compute_data_type` and `name` as keywords."""

    def _append(self, node: Node) -> None:
        raise NotImplementedError

    def _name_for(self, kind: str) -> str:
        raise NotImplementedError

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
        **common: Any,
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
        return (*self._add("batchnorm", inputs, common, numbers, results=results), None, None)[:5]

    def batchnorm_inference(
        self,
        input: tensor,
        mean: tensor,
        inv_variance: tensor,
        scale: tensor,
        bias: tensor,
        **common: Any,
    ) -> tensor:
        """`(input - mean) * inv_variance * scale + bias`."""
        inputs = dict(input=input, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
        return self._add("batchnorm_inference", inputs, common, results=["Y"])[0]

    def batchnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        peer_stats: Sequence[tensor] = (),
        **common: Any,
    ) -> tuple[tensor, ...]:
        """Returns the gradients of a training norm's input, scale and bias."""
        _refuse_peers("batchnorm_backward", peer_stats)
        inputs = dict(input=input, grad=grad, scale=scale, mean=mean, inv_variance=inv_variance)
        return self._add("batchnorm_backward", inputs, common, results=["DX", "DSCALE", "DBIAS"])

    def conv_fprop(
        self,
        image: tensor,
        weight: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        **others: Any,
    ) -> tensor:
        """A depthwise convolution in 1d or 2d. The keywords `pre_padding` and `post_padding` pad
        the two sides differently."""
        inputs = {"image": image, "weight": weight}
        return self._convolution("conv_fprop", "Y", inputs, padding, stride, dilation, **others)

    def conv_dgrad(
        self,
        loss: tensor,
        filter: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        **others: Any,
    ) -> tensor:
        """The image's gradient. At a stride above 1, or with a multiplier, declare its `dim`."""
        inputs = {"loss": loss, "filter": filter}
        return self._convolution("conv_dgrad", "DX", inputs, padding, stride, dilation, **others)

    def conv_wgrad(
        self,
        image: tensor,
        loss: tensor,
        padding: Size = 0,
        stride: Size = 1,
        dilation: Size = 1,
        **others: Any,
    ) -> tensor:
        """The weight's gradient. At a stride above 1, declare its `dim`."""
        inputs = {"image": image, "loss": loss}
        return self._convolution("conv_wgrad", "DW", inputs, padding, stride, dilation, **others)

    def avg_pool(
        self,
        input: tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        **common: Any,
    ) -> tensor:
        """`avg_pool1d` of (N, C, L) or `avg_pool2d` of (N, C, H, W)."""
        options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        options |= {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        options["divisor_override"] = divisor_override
        return self._add("avg_pool", {"input": input}, common, options=options, results=["Y"])[0]

    def adamw(
        self,
        params: Tensors,
        grads: Tensors,
        exp_avgs: Tensors,
        exp_avg_sqs: Tensors,
        is_transformeradamw: bool = False,
        *,
        max_exp_avg_sqs: Tensors | None = None,
        step: tensor | int | None = None,
        lr: tensor | float = 1e-3,
        betas: tuple[tensor | float, tensor | float] = (0.9, 0.999),
        beta1: tensor | float | None = None,
        beta2: tensor | float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        correct_bias: bool = True,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        """Updates the parameters and their moments in place.

        Args:
            max_exp_avg_sqs: turns amsgrad on.
            step: the number of this step, from 1. Without it, the graph counts its executions.
            eps, weight_decay: 1e-8 and 0.01 if not given, or 1e-6 and 0 for transformers' formula.
        """
        lists = dict(params=params, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs)
        if max_exp_avg_sqs is not None:
            lists["max_exp_avg_sqs"] = max_exp_avg_sqs
        inputs = {
            key: list(value) if isinstance(value, (list, tuple)) else [value]
            for key, value in lists.items()
        }
        usual_eps, usual_decay = (1e-6, 0.0) if is_transformeradamw else (1e-8, 1e-2)
        numbers: dict[str, Any] = {
            "lr": lr,
            "beta1": betas[0] if beta1 is None else beta1,
            "beta2": betas[1] if beta2 is None else beta2,
            **({} if step is None else {"step": step}),
        }
        options = {
            "is_transformeradamw": bool(is_transformeradamw),
            "eps": usual_eps if eps is None else eps,
            "weight_decay": usual_decay if weight_decay is None else weight_decay,
            "correct_bias": bool(correct_bias),
            "maximize": bool(maximize),
        }
        self._add("adamw", inputs, common, numbers, options, results=())

    def add(self, a: tensor, b: tensor, **common: Any) -> tensor:
        """The operands have the same rank and broadcast, or one is a single number."""
        return self._add("add", {"a": a, "b": b}, common)[0]

    def mul(self, a: tensor, b: tensor, **common: Any) -> tensor:
        return self._add("mul", {"a": a, "b": b}, common)[0]

    def bias(self, input: tensor, bias: tensor, **common: Any) -> tensor:
        """As `add`, and a bias of one dimension lies along the channels."""
        return self._add("bias", {"input": input, "bias": bias}, common)[0]

    def identity(self, input: tensor, **common: Any) -> tensor:
        """A copy, in the result's dtype and strides."""
        return self._add("identity", {"input": input}, common)[0]

    def relu(
        self,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **common: Any,
    ) -> tensor:
        """Plain, with a slope, or with an `upper_clip` of 6."""
        options = dict(negative_slope=negative_slope, lower_clip=lower_clip, upper_clip=upper_clip)
        return self._add("relu", {"input": input}, common, options=options)[0]

    def leaky_relu(self, input: tensor, negative_slope: float = 0.01, **common: Any) -> tensor:
        return self.relu(input, negative_slope, **common)

    def swish(self, input: tensor, swish_beta: float | None = None, **common: Any) -> tensor:
        return self._add("swish", {"input": input}, common, options={"swish_beta": swish_beta})[0]

    def gelu(self, input: tensor, **common: Any) -> tensor:
        return self._add("gelu", {"input": input}, common)[0]

    def hardswish(self, input: tensor, **common: Any) -> tensor:
        return self._add("hardswish", {"input": input}, common)[0]

    def relu_backward(
        self,
        loss: tensor,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **common: Any,
    ) -> tensor:
        """`loss` times the activation's slope at `input`, as are the other `_backward` nodes."""
        options = dict(negative_slope=negative_slope, lower_clip=lower_clip, upper_clip=upper_clip)
        return self._gradient("relu", loss, input, options, common)

    def leaky_relu_backward(
        self, loss: tensor, input: tensor, negative_slope: float = 0.01, **common: Any
    ) -> tensor:
        return self.relu_backward(loss, input, negative_slope, **common)

    def swish_backward(
        self, loss: tensor, input: tensor, swish_beta: float | None = None, **common: Any
    ) -> tensor:
        return self._gradient("swish", loss, input, {"swish_beta": swish_beta}, common)

    def gelu_backward(self, loss: tensor, input: tensor, **common: Any) -> tensor:
        return self._gradient("gelu", loss, input, {}, common)

    def hardswish_backward(self, loss: tensor, input: tensor, **common: Any) -> tensor:
        return self._gradient("hardswish", loss, input, {}, common)

    def _gradient(
        self, of: str, loss: tensor, input: tensor, options: dict[str, Any], common: dict[str, Any]
    ) -> tensor:
        inputs = {"loss": loss, "input": input}
        return self._add(f"{of}_backward", inputs, common, options=options)[0]

    def _convolution(
        self,
        kind: str,
        result: str,
        inputs: dict[str, tensor],
        padding: Size,
        stride: Size,
        dilation: Size,
        pre_padding: Size | None = None,
        post_padding: Size | None = None,
        **common: Any,
    ) -> tensor:
        mode = common.pop("convolution_mode", convolution_mode.CROSS_CORRELATION)
        if mode is not convolution_mode.CROSS_CORRELATION:
            raise GraphNotSupportedError(expected("a cross-correlation", mode, kind))
        options = {
            "pre_padding": padding if pre_padding is None else pre_padding,
            "post_padding": padding if post_padding is None else post_padding,
            "stride": stride,
            "dilation": dilation,
        }
        return self._add(kind, inputs, common, options=options, results=[result])[0]

    def _add(
        self,
        kind: str,
        inputs: dict[str, Any],
        common: dict[str, Any],
        numbers: dict[str, Any] | None = None,
        options: dict[str, Any] | None = None,
        results: Sequence[str] = ("OUT_0",),
    ) -> tuple[tensor, ...]:
        """`numbers` are the arguments that may be tensors of one element."""
        name = str(common.pop("name", "") or self._name_for(kind))
        compute = library_type(common.pop("compute_data_type", None) or DataType.NOT_SET)
        outputs = [tensor().set_name(f"{name}::{result}") for result in results]
        node = Node(kind, name, dict(inputs), {}, compute, outputs)
        if common:
            raise TypeError(expected("one of its arguments", repr(next(iter(common))), node))
        for key, value in inputs.items():
            for one in value if kind == "adamw" else [value]:
                if not isinstance(one, tensor):
                    got = type(one).__name__
                    raise TypeError(expected(f"{key} to be a graph's tensor", got, node))
        for key, value in (numbers or {}).items():
            if isinstance(value, tensor):
                node.inputs[key] = value
            elif hasattr(value, "__float__"):
                node.options[key] = float(value)
            else:
                raise TypeError(expected(f"{key} to be a number or a tensor", repr(value), node))
        node.options |= {key: _plain(node, key, value) for key, value in (options or {}).items()}
        for output in outputs:
            output._is_result = True
        self._append(node)
        return tuple(outputs)


def _plain(node: Node, key: str, value: Any) -> Any:
    """A copy in the types that JSON has."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(node, key, one) for one in value]
    if not hasattr(value, "item"):
        raise TypeError(expected(f"{key} in plain numbers", repr(value), node))
    return _plain(node, key, value.tolist())


def _refuse_peers(kind: str, peer_stats: Sequence[tensor] | None) -> None:
    if peer_stats:
        raise GraphNotSupportedError(expected("no peer_stats", len(peer_stats), kind))
