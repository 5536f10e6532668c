"""A graph's life: declaring, building, binding, plans, storage and errors."""

import gc
import importlib
import itertools
import json
import re
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import torch_ext.graph as cudnn
from tests.checks import H100, assert_close, message_of
from tests.graphs import Rig
from tests.layouts import channels_last, misaligned_channels_last
from torch_ext.graph import _graph

STORED = Path(__file__).parent / "stored/graph_1.json"
TRAINING = cudnn.norm_forward_phase.TRAINING


def block(device="cpu", shape=(4, 16, 8, 8), **keywords):
    """Convolution, bias, ReLU, then a norm: two steps and a workspace."""
    rig = Rig(device, layout=channels_last, **keywords)
    graph, channels = rig.graph, shape[1]
    x, w = rig.image(*shape).set_name("x"), rig.image(channels, 1, 3, 3).set_name("w")
    bias, scale, shift = (rig.vector(channels).set_name(name) for name in ("b", "scale", "shift"))
    y = graph.relu(graph.bias(graph.conv_fprop(x, w, [1, 1], name="conv"), bias))
    return rig.build(graph.batchnorm(y, scale, shift, name="norm")[0].set_name("y"))


def expected_of(rig):
    x, w, *vectors = rig.exact(*map(rig.graph.find_tensor, ("x", "w", "b", "scale", "shift")))
    bias, scale, shift = (vector.flatten() for vector in vectors)
    y = F.conv2d(x, w, bias, padding=1, groups=len(w)).relu()
    return F.batch_norm(y, None, None, scale, shift, True)


def counting_optimizer(device):
    rig = Rig(device)
    moments = [rig.bind(torch.zeros(7, device=device)) for _ in range(2)]
    rig.graph.adamw(rig.image(7).set_name("p"), rig.image(7), *moments, lr=0.1, betas=(0.5, 0.9))
    return rig.build()


@pytest.mark.parametrize("name", ["batch_norm", "adamw", "pooling", "depthwise"])
def test_example(name, device, capsys):
    if (name, device) == ("depthwise", "cuda"):
        pytest.importorskip("cupy")
    importlib.import_module(f"examples.graph_{name}").main(device)
    assert "match" in capsys.readouterr().out


def test_setters_chain_and_getters_tell():
    one = cudnn.tensor()
    same = one.set_dim((2, 3)).set_stride([1, 2]).set_data_type(np.float16).set_name("t")
    assert same.set_uid(9).set_value(2).set_output(True) is one and {one: 1}[one] == 1
    getters = "dim", "stride", "data_type", "name", "uid", "value", "output"
    found = [getattr(one, f"get_{name}")() for name in getters]
    assert found == [[2, 3], [1, 2], cudnn.data_type.HALF, "t", 9, 2.0, True]


def test_descriptions_are_copied_and_results_inferred():
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, intermediate_data_type=torch.float32)
    original = channels_last(torch.empty(2, 6, 9, 9, dtype=torch.float16))
    x, alive = graph.tensor_like(original), weakref.ref(original)
    del original
    gc.collect()
    assert alive() is None
    y = graph.conv_fprop(x, graph.tensor([12, 1, 3, 3], uid=1), stride=2, name="conv")
    results = graph.batchnorm(y, cudnn.tensor(), cudnn.tensor(), name="norm")[:2]
    gradient = graph.conv_wgrad(x, x, padding=2, dilation=2, name="wgrad")
    for result in results:
        result.set_output(True)
    graph.validate()
    assert x.get_uid() not in (1, None) and y.get_is_virtual()
    assert_expected_inline(
        "\n".join(map(repr, (y, *results, gradient))),
        """\
<tensor 'conv::Y': dim [2, 12, 4, 4], stride [192, 1, 48, 12], FLOAT>
<tensor 'norm::Y': dim [2, 12, 4, 4], stride [192, 1, 48, 12], HALF>
<tensor 'norm::MEAN': dim [1, 12, 1, 1], stride [12, 1, 1, 1], FLOAT>
<tensor 'wgrad::DW': dim [6, 1, 3, 3], stride [9, 1, 3, 1], FLOAT>""",
    )


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def only_interface(tensor):
    if tensor.is_cuda:
        return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    return tensor.numpy()


@pytest.mark.parametrize("by_uid", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [torch.Tensor.data_ptr, lambda t: np.int64(t.data_ptr()), OnlyDLPack, only_interface],
    ids=["address", "numpy_address", "dlpack", "interface"],
)
def test_bindings(wrap, by_uid, device):
    rig = block(device)
    for _ in range(2):  # with new buffers
        tensors = {key: t.clone() for key, t in rig.pack.items()}
        y = tensors[rig.outputs[0]] = rig.poisoned(rig.outputs[0])
        pack = {key.get_uid() if by_uid else key: wrap(t) for key, t in tensors.items()}
        workspace = rig.workspace()
        rig.graph.exec(variant_pack=pack, workspace=wrap(workspace))
        assert_close(y, expected_of(rig))


def test_no_workspace_is_needed_for_none_and_writes_are_versioned(device):
    rig = Rig(device)
    x = rig.image(5, 5)
    rig.build(y := rig.graph.relu(x))
    tensor = rig.pack[x]
    expected, version = tensor.relu(), tensor._version
    assert rig.graph.get_workspace_size() == 0
    rig.graph.exec({x: tensor, y: tensor}, 0)
    assert torch.equal(tensor, expected) and tensor._version > version


def test_misaligned_buffers(device):
    rig = block(device)
    rig.pack = {key: misaligned_channels_last(t) for key, t in rig.pack.items()}
    assert_close(*rig.run(), expected_of(rig))


def test_execution_allocates_no_tensor(device):
    for rig in (block(device), counting_optimizer(device)):
        rig.run()
        workspace = rig.workspace()
        rig.graph.execute(rig.pack, workspace)  # new addresses are wrapped in views
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            rig.graph.execute(rig.pack, workspace)
        names = {event.name for event in profile.events()}
        assert any("torch_ext::" in name for name in names)
        assert not any(name.startswith("aten::") for name in names)


@pytest.mark.cuda
def test_first_execution_can_be_captured_and_counts_its_replays():
    for make in (block, counting_optimizer):
        rig, twin = make("cuda"), make("cuda")
        rig.pack |= {key: rig.poisoned(key) for key in rig.outputs}
        workspace, captured = rig.workspace(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
            rig.graph.execute(rig.pack, workspace)
            assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        for _ in range(3):
            captured.replay(), twin.run()
        torch.testing.assert_close([*rig.pack.values()], [*twin.pack.values()], rtol=0, atol=0)


@pytest.mark.cuda
def test_runs_on_the_handles_stream():
    handle, stream = cudnn.create_handle(), torch.cuda.Stream()
    cudnn.set_stream(handle=handle, stream=stream.cuda_stream)
    assert cudnn.get_stream(handle) == stream.cuda_stream
    rig = block("cuda", handle=handle)
    y = rig.pack[rig.outputs[0]] = rig.poisoned(rig.outputs[0])
    workspace, captured = rig.workspace(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        captured.capture_begin()
    rig.graph.execute(rig.pack, workspace)
    with torch.cuda.stream(stream):
        captured.capture_end()
    assert y.isnan().all()
    captured.replay()
    assert_close(y, expected_of(rig))


@pytest.mark.cuda
def test_memory_of_the_wrong_device_is_refused():
    for device, other in (("cuda", "cpu"), ("cpu", "cuda")):
        rig = block(device)
        x = rig.graph.find_tensor("x")
        stray = rig.pack[x].to(other)
        for binding, message in ((stray, "expected device"), (stray.data_ptr(), f"is on {other}")):
            rig.pack[x] = binding
            with pytest.raises(ValueError, match=message):
                rig.run()


def test_plans(monkeypatch):
    monkeypatch.setattr(_graph, "_limits_of", lambda *_: H100)
    graph = block(shape=(32, 96, 28, 28)).graph
    assert str(graph.plan) == graph.get_plan_name_at_index(0)
    assert_expected_inline(
        "\n\n".join(map(str, graph.plans)),
        """\
conv + bias_1 + relu_2: nhwc_fma, channels 32, across 8, strips 6, slots 17, blocks 255, warps 6, stages 4, shared_bytes 26880, workspace_bytes 0
norm: pixels, channels 32, parts 38, rounds 1, blocks 114, warps 16, stages 11, shared_bytes 109312, workspace_bytes 58368
workspace: 9692160 bytes

conv + bias_1 + relu_2: nhwc_fma, channels 16, across 32, strips 12, slots 4, blocks 240, warps 6, stages 4, shared_bytes 25728, workspace_bytes 0
norm: pixels, channels 24, parts 29, rounds 1, blocks 116, warps 16, stages 11, shared_bytes 109184, workspace_bytes 44544
workspace: 9678336 bytes

conv + bias_1 + relu_2: nhwc_fma, channels 16, across 32, strips 11, slots 4, blocks 264, warps 6, stages 4, shared_bytes 23680, workspace_bytes 0
norm: pixels, channels 16, parts 19, rounds 1, blocks 114, warps 16, stages 11, shared_bytes 108928, workspace_bytes 29184
workspace: 9662976 bytes

conv + bias_1 + relu_2: nhwc_fma, channels 32, across 32, strips 7, slots 5, blocks 255, warps 7, stages 4, shared_bytes 30976, workspace_bytes 0
norm: pixels, channels 48, parts 58, rounds 1, blocks 116, warps 16, stages 11, shared_bytes 109696, workspace_bytes 89088
workspace: 9722880 bytes

conv: nhwc_fma, channels 32, across 8, strips 6, slots 17, blocks 255, warps 6, stages 4, shared_bytes 26880, workspace_bytes 0
bias_1: pointwise, elements 4, blocks 2352, warps 8, workspace_bytes 0
relu_2: pointwise, elements 4, blocks 2352, warps 8, workspace_bytes 0
norm: pixels, channels 32, parts 38, rounds 1, blocks 114, warps 16, stages 11, shared_bytes 109312, workspace_bytes 58368
workspace: 19267584 bytes""",
    )


def test_autotune_chooses_the_fastest_and_leaves_data_alone(device):
    rig = block(device, (8, 32, 40, 40))
    before, random_state = {key: t.clone() for key, t in rig.pack.items()}, torch.get_rng_state()
    times = rig.graph.autotune()
    assert len(times) == rig.graph.get_execution_plan_count() > 2
    assert rig.graph.plan is rig.graph.plans[times.index(min(times))]
    assert all(map(torch.equal, rig.pack.values(), before.values()))
    assert torch.equal(random_state, torch.get_rng_state())
    for (found,) in rig.each_plan():
        assert_close(found, expected_of(rig))


def revived(rig, data):
    twin = Rig(rig.device)
    twin.graph.deserialize(data)
    twin.pack = {twin.graph.find_tensor(key.get_uid()): t.clone() for key, t in rig.pack.items()}
    twin.outputs = [twin.graph.find_tensor(key.get_uid()) for key in rig.outputs]
    return twin


def test_round_trip_keeps_the_chosen_plan(device):
    rig = block(device, (8, 32, 40, 40))
    for (found,) in rig.each_plan():
        twin = revived(rig, data := rig.graph.serialize())
        assert str(twin.graph.plan) == str(rig.graph.plan) and twin.graph.serialize() == data
        assert torch.equal(*twin.run(), found)


def test_round_trip_keeps_the_step_count(device):
    rig = counting_optimizer(device)
    rig.run(), rig.run()
    twin = revived(rig, rig.graph.serialize().encode())
    rig.run(), twin.run()
    assert all(map(torch.equal, rig.pack.values(), twin.pack.values()))


def test_opens_a_graph_stored_in_format_1():
    rig = revived(block(), STORED.read_text())
    assert len(rig.graph.plan.steps) == 4  # it was stored with its unfused plan chosen
    assert_close(*rig.run(), expected_of(rig))


@pytest.mark.parametrize("declares_uids", [False, True])
def test_building_takes_steps_in_proportion_to_the_nodes(declares_uids):
    def lines_run(count):
        lines = itertools.count()

        def trace(frame, event, argument):
            next(lines)
            return trace if "torch_ext" in frame.f_code.co_filename else None

        graph = cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT, device="cpu")
        uids = range(2 * count, count, -1) if declares_uids else [None] * count
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            inputs = [graph.tensor([2, 4], uid=uid) for uid in uids]
            for total in [graph.add(x, x) for x in inputs]:
                graph.relu(total).set_output(True)
            graph.build()
        finally:
            sys.settrace(previous)
        return next(lines)

    assert lines_run(300) < 10.2 * lines_run(30)


def test_bad_graphs():
    def build(make, **keywords):
        graph = cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT, device="cpu", **keywords)
        x = graph.tensor([2, 4, 8, 8], name="x")
        result = make(graph, x, graph.tensor)
        (result[0] if isinstance(result, tuple) else result).set_output(True)
        graph.build()

    cases = [
        lambda g, x, t: g.conv_fprop(x, t([4, 3, 3, 3]), name="ragged"),
        lambda g, x, t: g.conv_fprop(x, t([4, 1, 9, 9])),
        lambda g, x, t: g.conv_fprop(x, t([4, 1, 3, 3]), stride=0),
        lambda g, x, t: g.conv_dgrad(x, t([4, 1, 3, 3]), stride=2),
        lambda g, x, t: g.conv_wgrad(x, x, 1).set_dim([4, 3, 3, 3]),
        lambda g, x, t: g.relu(x.set_data_type(cudnn.data_type.FP8_E4M3)),
        lambda g, x, t: g.swish(x, 2.0),
        lambda g, x, t: g.relu(x).set_dim([2, 4]),
        lambda g, x, t: g.relu(x).set_stride([0, 64, 8, 1]),
        lambda g, x, t: g.relu(torch.ones(2)),
        lambda g, x, t: g.add(x, t([2, 3, 8, 8])),
        lambda g, x, t: g.add(x.set_uid(5), t([1], uid=5)),
        lambda g, x, t: g.sdpa(x, x, x),
        lambda g, x, t: g.matmul(x, t([2, 4, 7, 8])),
        lambda g, x, t: g.matmul(x, x, name="product").set_data_type(cudnn.data_type.INT8),
        lambda g, x, t: g.layernorm(TRAINING, x, t([1, 3, 1, 1])),
        lambda g, x, t: g.layernorm(None, x, t([1, 4, 1, 1])),
        lambda g, x, t: g.rmsnorm(TRAINING, x, t([1, 4, 1, 1]), epsilon=-1),
        lambda g, x, t: g.instancenorm(TRAINING, x, t([1, 4, 1, 1]), t([1, 4, 8, 8])),
        lambda g, x, t: g.layernorm_backward(x, x, t([1, 4, 1, 1]), x, x),
        lambda g, x, t: g.relu(t([2], is_virtual=True, name="ghost")),
        lambda g, x, t: t([2], ragged_offset=x),
        lambda g, x, t: g.avg_pool(x, 9),
        lambda g, x, t: g.batchnorm(x, t([1, 3, 1, 1]), t([1, 4, 1, 1])),
        lambda g, x, t: g.batchnorm(x, t([4]), t([4]), epsilon=t([2])),
        lambda g, x, t: g.batchnorm(x, t([4]), t([4]), epsilon=-1),
        lambda g, x, t: g.adamw([x], [x, x], [x], [x]) or x,
        lambda g, x, t: g.adamw(*(t([3]) for _ in range(4)), lr=torch.inf) or x,
        lambda g, x, t: (g.relu(x), x)[1],
    ]
    messages = [message_of(lambda case=case: build(case)) for case in cases]
    assert_expected_inline(
        "\n".join(messages),
        """\
GraphNotSupportedError: torch_ext.graph: node 'ragged' (conv_fprop): expected a weight of whole groups of the image's channels, got image [2, 4, 8, 8] and weight [4, 3, 3, 3]
ValueError: torch_ext.graph: node 'conv_fprop_0' (conv_fprop): expected a filter that fits the padded image, got image [2, 4, 8, 8] and weight [4, 1, 9, 9]
ValueError: torch_ext.graph: node 'conv_fprop_0' (conv_fprop): expected a positive stride and dilation, and no negative padding, got {'pre_padding': 0, 'post_padding': 0, 'stride': 0, 'dilation': 1}
ValueError: torch_ext.graph: node 'conv_dgrad_0' (conv_dgrad): expected set_dim on its result, since several sizes fit a stride above 1, got none
GraphNotSupportedError: torch_ext.graph: node 'conv_wgrad_0' (conv_wgrad): expected a weight of whole groups of the image's channels, got image [2, 4, 8, 8] and weight [4, 3, 3, 3]
GraphNotSupportedError: torch_ext.graph: node 'relu_0' (relu): expected data_type HALF, BFLOAT16, FLOAT, DOUBLE, BOOLEAN, INT8 or UINT8, got FP8_E4M3
GraphNotSupportedError: torch_ext.graph: node 'swish_0' (swish): expected a swish_beta of 1, got 2.0
ValueError: torch_ext.graph: node 'relu_0' (relu): expected tensor 'relu_0::OUT_0' of dim [2, 4, 8, 8], got [2, 4]
GraphNotSupportedError: torch_ext.graph: node 'relu_0' (relu): expected out not to overlap itself, got shape [2, 4, 8, 8] with strides [0, 64, 8, 1]
TypeError: torch_ext.graph: node 'relu_0' (relu): expected input to be a graph's tensor, got Tensor
ValueError: torch_ext.graph: node 'add_0' (add): expected dims that broadcast, got [[2, 4, 8, 8], [2, 3, 8, 8]]
ValueError: torch_ext.graph: tensor 5: expected a uid of its own, got 5, as tensor 'x' has
_NoSuchNodeError: torch_ext.graph: expected a node or a method that torch_ext has, got 'sdpa'
ValueError: torch_ext.graph: node 'matmul_0' (matmul): expected A of [..., M, K] and B of [..., K, N], got [2, 4, 8, 8] and [2, 4, 7, 8]
GraphNotSupportedError: torch_ext.graph: node 'product' (matmul): expected data_type HALF, BFLOAT16, FLOAT or DOUBLE, got INT8
ValueError: torch_ext.graph: node 'layernorm_0' (layernorm): expected scale of dim [2, 4, 8, 8] with some sizes 1, got [1, 3, 1, 1]
TypeError: torch_ext.graph: layernorm: expected norm_forward_phase.TRAINING or INFERENCE, got None
GraphNotSupportedError: torch_ext.graph: node 'rmsnorm_0' (rmsnorm): expected epsilon of 0 or more, got -1
ValueError: torch_ext.graph: node 'instancenorm_0' (instancenorm): expected bias of dim [1, 4, 1, 1], got [1, 4, 8, 8]
ValueError: torch_ext.graph: node 'layernorm_backward_0' (layernorm_backward): expected mean of dim [2, 1, 8, 8], got [2, 4, 8, 8]
ValueError: torch_ext.graph: node 'relu_0' (relu): expected a node that makes tensor 'ghost', which is virtual, got none
GraphNotSupportedError: torch_ext.graph: tensor '': expected a plain tensor, got a ragged or a reordered one
ValueError: torch_ext.graph: node 'avg_pool_0' (avg_pool): expected a kernel_size that fits the padded input, [8, 8], got [9, 9]
ValueError: torch_ext.graph: node 'batchnorm_0' (batchnorm): expected scale of dim [1, 4, 1, 1], got [1, 3, 1, 1]
ValueError: torch_ext.graph: node 'batchnorm_0' (batchnorm): expected epsilon of one element, got dim [2]
GraphNotSupportedError: torch_ext.graph: node 'batchnorm_0' (batchnorm): expected eps of 0 or more, got -1
ValueError: torch_ext.graph: node 'adamw_0' (adamw): expected 1 tensors in grads, got 2
GraphNotSupportedError: torch_ext.graph: node 'adamw_0' (adamw): expected a finite lr, got inf
ValueError: torch_ext.graph: expected a result with set_output(True), or an adamw node, got neither""",
    )


def test_bad_executions_write_nothing():
    handle = cudnn.create_handle()
    rig = block(handle=handle)
    graph, (result,), workspace = rig.graph, rig.outputs, rig.workspace()
    x, scale, y = graph.find_tensor("x"), graph.find_tensor("scale"), rig.poisoned(result)
    good, data = rig.pack | {result: y}, graph.serialize()
    frozen = y.numpy()
    frozen.flags.writeable = False

    def run(changes, workspace=workspace):
        return lambda: graph.execute(good | changes, workspace)

    calls = [
        lambda: graph.execute(rig.pack, workspace),
        *map(run, [{x: 0}, {x: 64}, {x: -1}, {x: "x"}, {"y": y}, {result: frozen}]),
        *(run({x: t}) for t in (y[:2], y.contiguous(), y.double(), y.to("meta"))),
        run({graph.find_tensor("conv::Y"): y}),
        run({scale: y.data_ptr()}),
        run({x: workspace.data_ptr()}),
        *(run({}, small) for small in (workspace[:-1], workspace[:8].numpy(), 0, None)),
        lambda: graph.execute([y], workspace),
        lambda: graph.select_plan(99),
        lambda: x.set_dim([1]),
        lambda: graph.relu(x),
        lambda: cudnn.pygraph().execute({}, 0),
        lambda: cudnn.pygraph().get_workspace_size(),
        lambda: cudnn.pygraph().deserialize(data[:-9]),
        lambda: cudnn.pygraph().deserialize(json.dumps(json.loads(data) | {"version": 2})),
        lambda: cudnn.pygraph().deserialize(data.replace('"relu"', '"execute"')),
        lambda: cudnn.destroy_handle(handle) or graph.execute(good, workspace),
    ]
    messages = "\n".join(map(message_of, calls))
    assert y.isnan().all() and (workspace == 255).all()
    messages = re.sub(
        r"\(char \d+\)|column \d+|\d+(?= bytes or more| bytes, got a null)|got \d{4,}",
        "...",
        messages,
    )
    assert_expected_inline(
        messages,
        """\
ValueError: torch_ext.graph: tensor 'y': expected a binding in the variant pack, got none
ValueError: torch_ext.graph: tensor 'x': expected the address of ... bytes, got a null one
ValueError: torch_ext.graph: tensor 'x': expected 16384 bytes on cpu, got address 0x40, which is on no device
ValueError: torch_ext.graph: tensor 'x': expected 16384 bytes on cpu, got address -0x1, which is on no device
TypeError: torch_ext.graph: tensor 'x': expected a tensor, or an array with DLPack or an array interface, got str
ValueError: torch_ext.graph: expected keys that are the graph's tensors or uids, got 'y'
ValueError: torch_ext.graph: tensor 'y': expected a writable array, got a read-only one
ValueError: torch_ext.graph: tensor 'x': expected dim [4, 16, 8, 8] as declared, got [2, 16, 8, 8]
ValueError: torch_ext.graph: tensor 'x': expected stride [1024, 1, 128, 16] as declared, got [1024, 64, 8, 1]
ValueError: torch_ext.graph: tensor 'x': expected data_type FLOAT as declared, got DOUBLE
ValueError: torch_ext.graph: tensor 'x': expected device cpu as declared, got meta
ValueError: torch_ext.graph: tensor 'conv::Y': expected set_output(True) on a result that is bound, got a virtual one
RuntimeError: torch_ext.batch_norm: expected out to have memory of its own, got memory that overlaps weight
ValueError: torch_ext.graph: tensor 'x': expected memory of its own, got the workspace's
ValueError: torch_ext.graph: expected a workspace of ... bytes or more, ...
ValueError: torch_ext.graph: expected a workspace of ... bytes or more, got 8
ValueError: torch_ext.graph: workspace: expected the address of ... bytes, got a null one
ValueError: torch_ext.graph: workspace: expected the address of ... bytes, got a null one
TypeError: torch_ext.graph: expected variant_pack to be a dict, got list
IndexError: torch_ext.graph: expected a plan's index below 3, got 99
RuntimeError: torch_ext.graph: tensor 'x': expected changes before the graph is built, got one after
RuntimeError: torch_ext.graph: expected changes before the graph is built, got one after
RuntimeError: torch_ext.graph: expected a graph that is built, got one that is not; call build()
RuntimeError: torch_ext.graph: expected a graph that is built, got one that is not; call build()
ValueError: torch_ext.graph: expected a whole serialized graph, got something else: Unterminated string starting at: line 1 ... ...
ValueError: torch_ext.graph: expected format 'torch_ext.graph' version 1, got 'torch_ext.graph' version 2; a newer torch_ext may read it
ValueError: torch_ext.graph: expected a sound serialized graph, got KeyError('execute')
RuntimeError: torch_ext.graph: expected a live handle, got one that was destroyed""",
    )
