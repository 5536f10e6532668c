"""What programs written for cuDNN-frontend expect: its front ends, and its ways to bind."""

import inspect
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import torch_ext.graph as cudnn
from tests.cases.causal import Causal
from tests.checks import assert_close, message_of, noise
from tests.graphs import Rig
from tests.layouts import DENSE, channels_last
from tests.test_graph import block, expected_of, revived
from torch_ext.graph._operators import KINDS

FLOAT, BOOLEAN = cudnn.data_type.FLOAT, cudnn.data_type.BOOLEAN


def operands(device):
    return [
        noise(*dim, seed=len(dim) + dim[0]).float().to(device)
        for dim in ((2, 4, 6, 6), (4, 1, 3, 3))
    ]


def convolution(x, weight, **keywords):
    with cudnn.Graph(**keywords) as graph:
        y = graph.conv_fprop(x, weight=weight, padding=[1, 1])
        graph.relu(y, name="last").set_output(True).set_name("y")
    return graph


def exact(x, weight):
    return F.conv2d(x.double(), weight.double(), padding=1, groups=4).relu()


def test_graph_is_called_with_arrays_in_order(device):
    x, weight = operands(device)
    graph = convolution(
        x.requires_grad_(), weight, inputs=["conv_fprop.0::0", weight], outputs=["y"], handle="auto"
    )
    assert_close(graph(x, weight), exact(x, weight))
    graph.set_io_tuples(["conv_fprop.0::weight", "conv_fprop.0::image"], ["last::OUT_0"])
    assert_close(graph(weight, -x, handle=cudnn.create_handle()), exact(-x, weight))


def test_graph_is_called_with_a_dict(device):
    x, weight = operands(device)
    graph, given = convolution(x, weight), {"conv_fprop.0::0": x, "conv_fprop.0::weight": weight}
    y = torch.full_like(x, torch.nan)
    graph(given | {"y": y})
    assert_close(y, exact(x, weight))
    assert graph(given) is given and torch.equal(given["last::OUT_0"], y)


def test_graph_takes_numpy_and_gives_several_results():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    with cudnn.Graph(inputs=[a], outputs=["add.0::OUT_0", "mul.0::OUT_0"]) as graph:
        graph.add(a, a).set_output(True), graph.mul(a, a).set_output(True)
    assert [one.tolist() for one in graph(a)] == [(a + a).tolist(), (a * a).tolist()]


def test_graph_messages():
    x, weight = operands("cpu")
    graph = convolution(x, weight)

    def twice():
        with cudnn.Graph() as other:
            other.relu(other.relu(x, name="same"), name="same")

    calls = [
        lambda: graph(x, weight),
        lambda: graph({"nobody": x}),
        lambda: graph({"conv_fprop.0::0": x}),
        lambda: convolution(x, weight, inputs=[x], outputs=["y"]),
        lambda: convolution(x, weight, inputs=[x, weight], outputs=["y"])(x),
        lambda: convolution(x, weight, inputs="x"),
        lambda: cudnn.Graph()({}),
        twice,
        lambda: cudnn.ops.causal_conv1d(x[0], weight[:, 0, 0], activation="relu"),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
ValueError: torch_ext.graph: expected a dict, or set_io_tuples before this call, got neither
ValueError: torch_ext.graph: expected one of the graph's tensors, such as ['conv_fprop.0::image', 'conv_fprop.0::0', 'conv_fprop.0::weight', 'conv_fprop.0::Y', 'last::input', 'last::0', 'last::OUT_0'], got 'nobody'
ValueError: torch_ext.graph: tensor 'conv_fprop.0::weight': expected a binding in the variant pack, got none
ValueError: torch_ext.graph: tensor 'conv_fprop.0::weight': expected one place among inputs and outputs, got 0
ValueError: torch_ext.graph: expected 2 inputs, got 1
ValueError: torch_ext.graph: expected inputs to be a list, got str
RuntimeError: torch_ext.graph: expected a graph that is built, got one that is not; call build()
ValueError: torch_ext.graph: expected a name of its own for each node, got 'same' again
ValueError: torch_ext.graph.ops.causal_conv1d: expected activation to be 'identity' or 'silu', got 'relu'""",
    )


def test_jit_builds_what_the_cache_remembers(device):
    made = []

    @cudnn.jit(heur_modes=cudnn.heur_mode.A)
    @cudnn.graph_cache(key_fn=lambda x: x.shape, maxsize=1)
    def make(x):
        with cudnn.graph(cudnn.create_handle()) as (graph, tensors):
            tensors += (key := graph.tensor_like(x)), graph.relu(key).set_output(True)
        made.append(graph)
        return graph, tensors

    for size in (5, 5, 6, 5):
        x = noise(size, seed=0).to(device, torch.float16)
        graph, uids = make(x)
        graph.execute(dict(zip(uids, (x, y := torch.empty_like(x)), strict=True)))
        assert torch.equal(y, x.relu())
    assert len(made) == 3


def test_the_versions_agree():
    major, minor, patch = map(int, cudnn.backend_version_string().split("."))
    assert cudnn.backend_version() == 10000 * major + 100 * minor + patch >= 91400


@pytest.mark.parametrize("activation", ["identity", "silu"])
def test_causal_conv1d_rounds_its_gradients_once(activation, device):
    values = [noise(*dim, seed=len(dim)).half() for dim in ((2, 6, 900), (6, 5), (6,))]
    found = []
    for convolve, dtype in (
        (cudnn.ops.causal_conv1d, torch.float16),
        (Causal.stock, torch.float64),
    ):
        leaves = [one.to(device, dtype).requires_grad_() for one in values]
        y = convolve(
            *leaves,
            activation=None if (activation, dtype) == ("identity", torch.float64) else activation,
        )
        found.append([y, *torch.autograd.grad(y, leaves, values[0].to(y))])
    for ours, exact in zip(*found, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-3, atol=1e-4)


def test_every_node_names_its_parameters():
    for kind in KINDS:
        parameters = inspect.signature(getattr(cudnn.pygraph, kind)).parameters
        assert {"compute_data_type", "name"} <= parameters.keys()
        assert all(one.kind is not one.VAR_KEYWORD for one in parameters.values())


def test_calls_that_cudnn_accepts():
    graph = cudnn.pygraph(
        "g", FLOAT, FLOAT, FLOAT, None, 8, kernel_cache=cudnn.create_kernel_cache(), device="cpu"
    )
    a = graph.tensor([3], [1], FLOAT, False, False, None, None, "a", -1)
    b = graph.tensor([3], [1], ragged_offset=None, uid=a.get_uid()).clear_uid()
    assert graph.tensor([3], is_virtual=True).get_is_virtual()
    y = graph.swish_backward(graph.add(a, b, FLOAT, "sum"), b, FLOAT).set_output(True)
    graph.build()
    assert len({a.get_uid(), b.get_uid(), y.get_uid()} - {None, -1}) == 3
    stranger, result = graph.tensor_like(torch.ones(3)), torch.empty(3)
    pack = {a: torch.ones(3), b: torch.zeros(3), y: result, None: None, 999: 0, stranger: result}
    graph.execute(tensor_to_device_buffer=pack, workspace=np.empty(16, np.uint8))
    assert result.tolist() == [0.5] * 3


def test_flat_buffers_and_vectors(device):
    rig = block(device)
    exact, (key,) = expected_of(rig), rig.outputs
    y = rig.poisoned(key)
    pack = {one: value.permute(0, 2, 3, 1).flatten() for one, value in rig.pack.items()}
    pack[key] = y.permute(0, 2, 3, 1).view(-1).view(torch.uint8)
    rig.graph.execute(pack, rig.workspace())
    assert_close(y, exact)
    with pytest.raises(ValueError, match="expected dim"):
        rig.graph.execute(pack | {key: pack[key][:-4]}, rig.workspace())


def undeclared_result(device, layout):
    rig = Rig(device, layout=DENSE[layout])
    keys = rig.image(2, 4, 6, 6), rig.image(4, 1, 3, 3)
    return rig.build(rig.graph.relu(rig.graph.conv_fprop(*keys, 1))), exact(*rig.exact(*keys))


@pytest.mark.parametrize("bound", DENSE)
@pytest.mark.parametrize("layout", DENSE)
def test_an_undeclared_result_takes_either_layout(layout, bound, device):
    first, expected = undeclared_result(device, layout)
    for rig in (first, revived(first, first.graph.serialize())):
        y = DENSE[bound](rig.poisoned(*rig.outputs))
        rig.graph.execute(rig.pack | {rig.outputs[0]: y}, rig.workspace())
        assert_close(y, expected)


@pytest.mark.parametrize("layout", DENSE)
def test_an_address_warns_once_where_cudnn_differs(layout, device):
    rig, expected = undeclared_result(device, layout)
    y = rig.poisoned(*rig.outputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            rig.graph.execute(rig.pack | {rig.outputs[0]: y.data_ptr()}, rig.workspace())
    assert_close(y, expected)
    told = [("set_stride" in str(one.message), one.filename) for one in caught]
    assert told == [(True, __file__)] * (layout == "contiguous")


def test_a_declared_stride_is_kept_to():
    rig = Rig()
    y = rig.graph.conv_fprop(rig.image(2, 4, 6, 6), rig.image(4, 1, 3, 3), 1).set_stride(
        [144, 36, 6, 1]
    )
    with pytest.raises(ValueError, match="expected stride"):
        rig.build(y).graph.execute(rig.pack | {y: channels_last(rig.poisoned(y))})


@pytest.mark.parametrize(
    "bind", [lambda tensor: tensor, torch.Tensor.data_ptr], ids=["array", "address"]
)
def test_booleans_beside_a_layer_norm_may_be_packed(bind, device):
    rig = Rig(device)
    graph, x, scale, zero = (
        rig.graph,
        rig.image(5, 16),
        rig.image(1, 16),
        rig.bind(torch.zeros(1, 1)),
    )
    y = graph.layernorm(cudnn.norm_forward_phase.INFERENCE, x, scale)[0]
    mask, given = graph.cmp_gt(y, zero).set_data_type(BOOLEAN), graph.tensor([5, 16], None, BOOLEAN)
    rig.build(y, mask, masked := graph.mul(x, given))
    written, read = (
        torch.arange(10, dtype=torch.uint8, device=device).view(5, 2) * 25 for _ in "ab"
    )
    results = {key: rig.poisoned(key) for key in (y, masked)}
    graph.execute(rig.pack | results | {mask: bind(written), given: bind(read)}, rig.workspace())

    def unpacked(bits):
        return (bits[..., None] >> torch.arange(8, device=device) & 1).flatten(1).bool()

    assert torch.equal(unpacked(written), results[y] > 0)
    assert torch.equal(results[masked], rig.pack[x] * unpacked(read))
