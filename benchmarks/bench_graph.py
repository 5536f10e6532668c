"""One-node graphs beside the functional calls that do the same: device time and host time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_ext.graph as cudnn
from benchmarks import harness, report, timing
from torch_ext import functional

Call = Callable[[], object]
Pair = tuple[dict[Any, Tensor], Call]  # the variant pack, and the functional call


def convolution(graph: cudnn.pygraph, x: Tensor) -> Pair:
    weight = x.new_ones(x.size(1), 1, 3, 3)
    image, filter = map(graph.tensor_like, (x, weight))
    y = graph.conv_fprop(image, filter, 1).set_output(True)
    pack = {image: x, filter: weight, y: torch.empty_like(x)}
    return pack, lambda: functional.depthwise_conv2d(x, weight, padding=1)


def norm(graph: cudnn.pygraph, x: Tensor) -> Pair:
    scale, bias, mean, var, *saved = torch.rand(6, 1, x.size(1), 1, 1, device=x.device)
    pack = {graph.tensor_like(t): t for t in (x, scale, bias, mean, var)}
    keys: list[Any] = list(pack)
    results = [result.set_output(True) for result in graph.batchnorm(*keys)]
    pack |= zip(results, (torch.empty_like(x), *saved, mean, var), strict=True)
    vectors: list[Any] = [t.flatten() for t in (mean, var, scale, bias)]
    return pack, lambda: functional.batch_norm(x, *vectors[:4], training=True)  # type: ignore[misc]


def sample_norm(graph: cudnn.pygraph, x: Tensor, node: Callable[..., Any]) -> Pair:
    scale, bias = (torch.rand(1, x.size(1), 1, 1, device=x.device) for _ in range(2))
    pack = {graph.tensor_like(t): t for t in (x, scale, bias)}
    y, *_ = node(cudnn.norm_forward_phase.INFERENCE, *pack)
    pack[y.set_output(True)] = torch.empty_like(x)
    vectors: dict[str, Any] = {"weight": scale.flatten(), "bias": bias.flatten()}
    if node == graph.instancenorm:
        return pack, lambda: functional.instance_norm(x, **vectors)
    return pack, lambda: functional.layer_norm(x, x.shape[1:2], **vectors, dim=1)


def layer_norm(graph: cudnn.pygraph, x: Tensor) -> Pair:
    return sample_norm(graph, x, graph.layernorm)


def instance_norm(graph: cudnn.pygraph, x: Tensor) -> Pair:
    return sample_norm(graph, x, graph.instancenorm)


def pooling(graph: cudnn.pygraph, x: Tensor) -> Pair:
    image = graph.tensor_like(x)
    pack = {image: x, graph.avg_pool(image, 3, 1, 1).set_output(True): torch.empty_like(x)}
    return pack, lambda: functional.avg_pool2d(x, 3, 1, 1)


def adamw(graph: cudnn.pygraph, x: Tensor) -> Pair:
    tensors = [torch.rand_like(x, dtype=torch.float32) for _ in range(4)]
    keys: list[Any] = [graph.tensor_like(t) for t in tensors]
    graph.adamw(*keys)
    lists = [[t] for t in (*tensors, torch.zeros((), device=x.device))]
    return dict(zip(keys, tensors, strict=True)), lambda: functional.adamw_(*lists)


def contenders(make: Callable[..., Pair], shape: tuple[int, ...], device: str) -> dict[str, Call]:
    graph = cudnn.pygraph()
    pack, call = make(graph, harness.random_image(shape, torch.bfloat16, "last", device).detach())
    graph.build()
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    addresses = {key: tensor.data_ptr() for key, tensor in pack.items()}
    return {
        "functional": call,
        "graph": functools.partial(graph.exec, pack, workspace),
        "graph, addresses": functools.partial(graph.exec, addresses, workspace.data_ptr()),
    }


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    device, on_device, on_host = arguments.device, [], []
    shape = (256 if device == "cuda" else 16, 144, 56, 56)
    for make in (convolution, norm, layer_norm, instance_norm, pooling, adamw):
        calls = contenders(make, shape, device)
        names = "functional", "graph"
        rounds = [[timing.device_time([calls[n]] * 2, device) for n in names] for _ in range(3)]
        times = dict(zip(names, map(min, zip(*rounds, strict=True)), strict=True))
        row = {"node": make.__name__, "row": harness.describe(shape, torch.bfloat16, "last")}
        on_device.append(row | times | {"vs functional": times["functional"] / times["graph"]})

        calls = contenders(make, (2, 32, 8, 8), device)
        times = dict(zip(calls, timing.host_times(list(calls.values()), device), strict=True))
        ratio = {"vs functional": times["functional"] / times["graph"]}
        on_host.append(report.show_progress({"node": make.__name__} | times | ratio))
    tables = {"Device time, microseconds": on_device, "Host time, microseconds": on_host}
    report.publish("graph", arguments, tables)


if __name__ == "__main__":
    main()
