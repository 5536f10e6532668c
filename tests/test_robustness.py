"""Absurd arguments, long runs, and calls from several threads."""

import contextlib
import functools
import gc
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_ext
from tests import (
    pointwise_stand_in,
    test_causal,
    test_chain,
    test_convnext,
    test_graph,
    test_pointwise,
)
from tests.cases import TINY, TYPICAL
from tests.checks import results, upstream_gradient
from tests.graphs import Rig
from tests.layouts import channels_last
from tests.recording import Calls, forward_and_backward
from tests.test_blocks import two_blocks
from torch_ext._ops import batch_norm, depthwise

OPS = sorted(
    name.removeprefix("torch_ext::")
    for name in torch._C._dispatch_get_all_op_names()
    # The collectives need a process group, any switches are sound, and the driver takes nothing.
    if name.startswith("torch_ext::") and not re.search("::_all_|switches|driver|last_kernel", name)
)
INTEGERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 7, 64, 2**30, 2**31 - 1, 2**32 + 1, 2**63 - 1]
NUMBERS = [-1.0, 0.0, 1.0, 1e300, float("inf"), float("nan")]


def op_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.torch_ext, packet), overload or "default")


@functools.cache
def sound_calls(device):
    """For each kernel op, the arguments of calls that work."""
    with Calls() as recorded:
        for case in [*TINY, *test_chain.TYPICAL]:
            forward_and_backward(case, device, torch.float32, channels_last)
        for case in test_pointwise.TYPICAL * (device == "cuda"):
            forward_and_backward(case, device, torch.bfloat16, channels_last)
        if device == "cuda":
            test_pointwise.call_every_other_op(device)
        block = torch_ext.accelerate(test_convnext.FORMS["timm"](0.5).to(device))
        block(test_convnext.images().float().to(device)).sum().backward()
        test_causal.call_every_other_op(device)
        x = channels_last(torch.randn(2, 4, 6, 6, device=device))
        with torch.no_grad():
            torch_ext.accelerate(two_blocks().to(device).eval())(x)
        rig = Rig(device)
        image, weight, *vectors = (
            rig.image(2, 4, 5, 5),
            rig.image(4, 1, 3, 3),
            *map(rig.vector, [4] * 3),
        )
        graph = rig.graph
        rig.build(
            graph.conv_dgrad(image, weight),
            graph.conv_wgrad(image, image, 1),
            graph.add(image, vectors[0]),
            graph.avg_pool(image, 2),
            graph.batchnorm_inference(image, *vectors, vectors[0]),
            *graph.batchnorm_backward(image, image, *vectors),
            *(layer := graph.layernorm("TRAINING", image, *vectors[:2])),
            *graph.layernorm_backward(image, image, vectors[0], *layer[1:]),
            *(instance := graph.instancenorm("TRAINING", image, *vectors[:2])),
            *graph.instancenorm_backward(image, image, vectors[0], *instance[1:]),
        ).run()
        test_graph.block(device).run(), test_graph.counting_optimizer(device).run()
        (
            batch_norm.plan(x),
            depthwise.plan(x, x[0, :, None]),
            torch.ops.torch_ext._batch_norm_moments(x),
        )
    found = {}
    for op, arguments in recorded.calls:
        # Copies, since a graph's tensors only borrow their memory.
        arguments = tree_map_only(
            torch.Tensor, lambda t: t.detach().to(device, copy=True), arguments
        )
        if re.search("(layer|instance)_norm_out", op.name()):
            arguments["eps"] = arguments["eps"].cpu()
        found.setdefault(op, []).append(arguments)
    return found


def guessed_call(op, device):
    """For the ops that are Python, and those that take only numbers."""
    kinds = {"Tensor": lambda: torch.rand(2, 2, 3, 3, device=device), "int": int, "bool": bool}
    kinds |= {"float": lambda: 0.5, "List[int]": lambda: [1], "str": lambda: "same"}
    kinds["List[Tensor]"] = lambda: [torch.rand(3, device=device)]
    required = [one for one in op._schema.arguments if not one.has_default_value()]
    arguments = {one.name: kinds.get(str(one.type), type(None))() for one in required}
    if "depthwise_conv" in op.name():
        arguments["weight"] = torch.rand(2, 1, 3, 3, device=device)
    if "result" in arguments and ("conv" in op.name() or "adaptive" in op.name()):
        arguments["result"] = torch.rand(2, 2, 1, 1, device=device)
    if "1d" in op.name():
        arguments = tree_map_only(torch.Tensor, lambda t: t[..., 0], arguments)
    if "3d" in op.name():
        arguments = tree_map_only(torch.Tensor, lambda t: t[:, :, None], arguments)
    if "hosts" in op.name():
        arguments |= {
            "sizes": [2, 4, 9, 9],
            "element_bytes": 2,
            "filter": [3, 3],
            "window": [1] * 8,
        }
    if "batch_norm" in op.name():
        arguments |= {"training": True, "momentum": 0.1}
    if "squeeze_excite" in op.name():
        arguments |= {
            f"{one}_weight": torch.rand(2, 2, device=device) for one in ("reduce", "expand")
        }
    if "::causal" in op.name():
        sizes = {"input": (2, 2, 3), "x": (2, 2), "conv_state": (2, 2, 3), "weight": (2, 3)}
        arguments = {k: torch.rand(sizes[k], device=device) for k in arguments if k in sizes}
        if "varlen" in op.name():
            arguments |= {"cu_seqlens": torch.arange(3, device=device), "state_len": 2}
    if "num_groups" in arguments:
        arguments["num_groups"] = 2
    if "normalized_shape" in arguments:
        arguments["normalized_shape"] = [3]
    if "response" in op.name():
        arguments |= {name: torch.rand(2, device=device) for name in ("weight", "bias")}
    if "adamw" in op.name():
        arguments |= {
            "steps": [torch.ones((), device=device)],
            "max_exp_avg_sqs": [],
            "residuals": [],
        }
    return arguments


def absurd(kind, value, draw, device):
    kind = kind.removeprefix("Optional[")
    if kind.startswith("List["):
        items = list(value or [])
        changed = absurd(kind[5:], items[0] if items else None, draw, device)
        place = draw.randrange(len(items) + 1)
        return draw.choice(
            [[], items[1:], items * 2, [*items[:place], changed, *items[place + 1 :]]]
        )
    if not kind.startswith("Tensor"):
        choices = {
            "int": INTEGERS,
            "flo": NUMBERS,
            "boo": [False, True],
            "str": ["", "causal", "?"],
        }
        return draw.choice(choices[kind[:3]])
    tensor = torch.rand(4, device=device) if value is None or value.is_sparse else value
    changes = [
        lambda: None,
        lambda: tensor.to(
            draw.choice([torch.half, torch.double, torch.long, torch.bool, torch.cfloat])
        ),
        lambda: tensor.to(draw.choice(["cpu", "meta"])),
        lambda: tensor.new_zeros([draw.choice([0, 1, 2, 5]) for _ in range(draw.randrange(7))]),
        lambda: tensor.new_zeros([max(size + draw.choice([-1, 0, 1]), 0) for size in tensor.shape]),
        lambda: tensor.new_zeros(()).expand(tensor.shape),
        lambda: tensor.new_zeros(()).expand(2**40, *tensor.shape[1:]),
        lambda: tensor.new_zeros(0).view(0, *[2**20] * 3),
        lambda: tensor.permute(draw.sample(range(tensor.dim()), tensor.dim())),
        lambda: torch.zeros(tensor.shape, device=device).to_sparse(),
    ]
    try:
        return draw.choice(changes)()
    except RuntimeError:  # an earlier change left too many elements
        return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPS)
def test_absurd_arguments_give_a_clear_error_or_a_result(name, device):
    op, draw = op_named(name), random.Random(name)
    if name in pointwise_stand_in.OPS and device == "cpu":
        pytest.skip("has kernels only for a GPU")
    if name.startswith("_cuda_") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    starts = sound_calls(device).get(op) or [guessed_call(op, device)]
    for start in starts:
        op(**tree_map_only(torch.Tensor, torch.clone, start))
    refusals = 0
    for _ in range(150):
        arguments = tree_map_only(torch.Tensor, torch.clone, draw.choice(starts))
        for one in draw.choices(op._schema.arguments, k=draw.choice([1, 1, 2])):
            arguments[one.name] = absurd(str(one.type), arguments.get(one.name), draw, device)
        try:
            op(**arguments)
        except (RuntimeError, ValueError, TypeError) as error:
            refusals += 1
            # The dispatcher's own errors name the op as "torch_ext::".
            is_clear = "torch_ext" in str(error) or "memory" in str(error)
            assert is_clear, f"{error!r} for {tree_map_only(torch.Tensor, describe, arguments)}"
    assert refusals or name == "_gpu_at"
    if device == "cuda":
        torch.cuda.synchronize()


def describe(tensor):
    return f"{tensor.dtype} {list(tensor.shape)} {tensor.device} {tensor.layout}"


def memory_in_use():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return torch.tensor([resident, sys.getallocatedblocks(), on_gpu])


def test_memory_stays_flat_over_10000_steps(device):
    layers = torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 3, groups=4)
    model = torch.nn.Sequential(*layers, torch.nn.BatchNorm2d(4), torch.nn.AvgPool2d(2))
    model = torch_ext.accelerate(model).to(device)
    optimizer = torch_ext.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    x, rig = channels_last(torch.randn(2, 4, 6, 6, device=device)), test_graph.block(device)
    rig.run()
    workspace = rig.workspace()  # a graph remembers calls for new addresses, up to a limit
    for step in range(10_500):
        if step == 500:
            before = memory_in_use()
        model(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        if step % 10 == 0:
            rig.graph.execute(rig.pack, workspace)
    # A leak of 200 bytes, or of one object, at every step would show.
    assert (memory_in_use() - before < torch.tensor([2_000_000, 10_000, 1])).all()


def test_a_graph_remembers_only_so_many_addresses(monkeypatch):
    monkeypatch.setattr("torch_ext.graph._execution._MOST_REMEMBERED", 8)
    rig = test_graph.block()
    rig.run()
    size = rig.graph.get_workspace_size()
    pool = torch.empty(size + 1000 * 256, dtype=torch.uint8)
    for step in range(1000):
        if step == 100:
            before = memory_in_use()
        rig.graph.execute(rig.pack, pool[step * 256 :][:size])
    assert (memory_in_use() - before)[1] < 900


def test_threads_and_streams_agree_with_serial_calls(device):
    def run(case, stream=None):
        arguments = case.arguments("cpu", torch.float32)
        gradient = channels_last(upstream_gradient(case, arguments).float())
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            arguments = case.arguments(device, torch.float32, channels_last)
            found = results(case, case.ours, arguments, gradient.to(device))
            return {name: tensor.cpu() for name, tensor in found.items()}

    cases = [
        type(case)((32, *case.shape[1:]), case.options) for case in TYPICAL + test_chain.TYPICAL
    ] * 3
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in cases]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(run, cases, streams))
    torch.testing.assert_close(found, list(map(run, cases)), rtol=0, atol=0)
