"""cuDNN's fused graphs, as peers. They need nvidia-cudnn-frontend."""

from collections.abc import Callable, Sequence
from typing import Any

import cudnn
import torch
from torch import Tensor

Build = Callable[..., Sequence[Any]]
_EPS = torch.full((1, 1, 1, 1), 1e-5)
_WINDOW = {"padding": [0, 0], "stride": [1, 1], "dilation": [1, 1]}
_HANDLE = cudnn.create_handle()
_GRAPHS: dict[object, tuple[Any, Sequence[Any]]] = {}


def _forward(graph: Any, x: Any, weight: Any, bias: Any, eps: Any) -> Any:
    phase = cudnn.norm_forward_phase.TRAINING
    return graph.layernorm(norm_forward_phase=phase, input=x, scale=weight, bias=bias, epsilon=eps)


def _backward(graph: Any, *inputs: Any) -> Any:
    return graph.layernorm_backward(*inputs)


def _widen(graph: Any, x: Any, weight: Any) -> Any:
    y = graph.conv_fprop(x, weight, **_WINDOW)
    return y, *graph.genstats(y)


def _narrow(graph: Any, x: Any, weight: Any, scale: Any, bias: Any) -> Any:
    activated = graph.relu(graph.bias(graph.scale(x, scale), bias)).set_data_type(x.get_data_type())
    return [graph.conv_fprop(activated, weight, **_WINDOW)]


def _execute(build: Build, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    cudnn.set_stream(_HANDLE, torch.cuda.current_stream().cuda_stream)
    key = build, inputs[0].dtype, *(one.shape for one in inputs)
    if key not in _GRAPHS:
        wide = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=_HANDLE)
        declared = [graph.tensor_like(one.detach()) for one in inputs]
        results = build(graph, *declared)
        for result, output in zip(results, outputs, strict=True):
            result.set_output(True).set_data_type(output.dtype)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        _GRAPHS[key] = graph, [*declared, *results]
    graph, tensors = _GRAPHS[key]
    workspace = inputs[0].new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
    arrays = (one.detach() for one in (*inputs, *outputs))
    graph.execute(dict(zip(tensors, arrays, strict=True)), workspace, handle=_HANDLE)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y, moments = torch.empty_like(x), x.new_empty((2, len(x), 1, 1, 1), dtype=torch.float32)
        _execute(_forward, (x, weight, bias, _EPS), (y, *moments))
        ctx.save_for_backward(x, weight, moments)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, weight, moments = ctx.saved_tensors
        results = tuple(map(torch.empty_like, (x, weight, weight)))
        _execute(_backward, (gradient, x, weight, *moments), results)
        return results


def cudnn_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y: Tensor = _LayerNorm.apply(*(one.view(-1, len(weight), 1, 1) for one in (x, weight, bias)))
    return y.view(x.shape)


def cudnn_pointwise(x: Tensor, weight: Tensor, *scale_and_bias: Tensor) -> Tensor:
    """It applies the two and a ReLU to its input. Without them, it sums its output's moments."""
    y = x.new_empty(len(x), *x.shape[2:], len(weight)).movedim(-1, 1)
    if scale_and_bias:
        _execute(_narrow, (x, weight, *(_as_pixel(one) for one in scale_and_bias)), [y])
    else:
        sums = x.new_empty(2, len(weight), dtype=torch.float32)
        _execute(_widen, (x, weight), (y, *map(_as_pixel, sums)))
    return y


def _as_pixel(vector: Tensor) -> Tensor:
    return vector.view(1, 1, 1, -1).movedim(-1, 1)
