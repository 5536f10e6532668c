"""The nodes of layer, RMS and instance norm, dense products, and masks."""

import operator

import pytest
import torch
import torch.nn.functional as F

import torch_ext.graph as cudnn
from tests.checks import assert_close, noise
from tests.graphs import Rig
from tests.layouts import DENSE, LAYOUTS
from tests.test_graph import revived
from tests.test_graph_nodes import check, dense, dtypes

TRAINING, INFERENCE = cudnn.norm_forward_phase.TRAINING, cudnn.norm_forward_phase.INFERENCE
BOOLEAN = cudnn.data_type.BOOLEAN

# The node, its input's and its scale's dim, and the dimensions of its statistics.
NORMS = [
    ("layernorm", (37, 96, 1, 1), (1, 96, 1, 1), (1,)),
    ("layernorm", (3, 7, 41), (1, 1, 41), (2,)),
    ("layernorm", (3, 8, 4, 5), (1, 8, 4, 5), (1, 2, 3)),
    ("layernorm", (3, 16, 4, 5), (1, 16, 1, 1), (1,)),
    ("adalayernorm", (3, 7, 40), (3, 1, 40), (2,)),
    ("adalayernorm", (3, 5, 13), (3, 1, 13), (2,)),
    ("rmsnorm", (37, 96, 1, 1), (1, 96, 1, 1), (1,)),
    ("instancenorm", (3, 8, 6, 8), (1, 8, 1, 1), (2, 3)),
    ("instancenorm", (2, 5, 3, 4, 5), (1, 5, 1, 1, 1), (2, 3, 4)),
]
every_norm = pytest.mark.parametrize("kind, shape, vector, over", NORMS, ids=str)


def norm_of(kind, over, x, scale, bias):
    mean = 0 if kind == "rmsnorm" else x.mean(over, keepdim=True)
    spread = ((x - mean).square().mean(over, keepdim=True) + 0.01).rsqrt()
    return (x - mean) * spread * scale + bias, *[mean] * (kind != "rmsnorm"), spread


@dense
@dtypes
@every_norm
def test_norm_and_its_gradients(kind, shape, vector, over, dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    image, scale, bias, gradient = keys = [
        rig.image(*dim) for dim in (shape, vector, vector, shape)
    ]
    y, *statistics = getattr(rig.graph, kind)(TRAINING, image, scale, bias, 0.01)
    others = [True] * (kind == "rmsnorm")
    gradients = getattr(rig.graph, f"{kind}_backward")(gradient, image, scale, *statistics, *others)
    rig.build(y, *statistics, *gradients)
    *leaves, upstream = (one.requires_grad_() for one in rig.exact(*keys))
    expected = norm_of(kind, over, *leaves)
    check(rig, [*expected, *torch.autograd.grad(expected[0], leaves, upstream)])
    assert all("allocates" not in step for step in rig.graph.plan.steps)
    assert all(map(torch.equal, revived(rig, rig.graph.serialize()).run(), rig.run()))


@every_norm
@pytest.mark.parametrize("layout", [*DENSE, "sliced", "cropped", "reversed_axes"])
def test_inference_in_any_layout_into_fp32(kind, shape, vector, over, layout, device):
    rig = Rig(device, torch.bfloat16, LAYOUTS[layout])
    keys = rig.image(*shape), rig.image(*vector, dtype=torch.float32)
    y, *statistics = getattr(rig.graph, kind)(INFERENCE, *keys, epsilon=0.01)
    assert set(statistics) == {None}
    check(rig.build(y.set_data_type(torch.float32)), norm_of(kind, over, *rig.exact(*keys), 0)[:1])


@dense
def test_usual_norms_take_one_step(layout, device):
    rig = Rig(device, torch.float16, DENSE[layout], intermediate_data_type=torch.float32)
    graph, (image, residual), vector = (
        rig.graph,
        [rig.image(3, 8, 6, 8) for _ in "ab"],
        rig.vector(8),
    )
    y = graph.instancenorm(INFERENCE, image, vector, vector, 0.01, name="norm")[0]
    y = graph.relu(graph.add(y, residual, name="add"), name="relu").set_data_type(torch.float16)
    rows = rig.image(9, 8, 1, 1)
    results = graph.layernorm(TRAINING, rows, vector, vector, 0.01, name="rows")
    rig.build(y, results[0].set_data_type(torch.float16), *results[1:])
    assert rig.labels() == ["norm + add + relu", "rows"]
    x, scale, addend, z = rig.exact(image, vector, residual, rows)
    fused = (norm_of("", (2, 3), x, scale, scale)[0] + addend).relu()
    check(rig, [fused, *norm_of("", 1, z, scale, scale)])


@dense
@dtypes
def test_genstats(dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    image = rig.image(3, 8, 6, 5)
    (x,) = rig.exact(image)
    check(rig.build(*rig.graph.genstats(image)), [x.sum((0, 2, 3)), x.square().sum((0, 2, 3))])


@dense
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape, weight, before, after, stride",
    [
        ((2, 8, 7, 9), (6, 8, 3, 2), [1, 0], [1, 0], [1, 2]),
        ((2, 8, 7, 9), (6, 4, 3, 3), [2, 0], [1, 1], [2, 1]),
        ((2, 4, 11), (6, 4, 3), [1], [1], [1]),
        ((2, 4, 5, 6, 7), (8, 4, 3, 3, 3), [0, 1, 2], [0, 1, 2], [2, 1, 1]),
        ((2, 4, 5, 6, 7), (4, 1, 3, 3, 3), [1, 1, 1], [1, 0, 1], [1, 1, 1]),
    ],
    ids=str,
)
def test_other_convolutions(shape, weight, before, after, stride, dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    graph, window = rig.graph, {"pre_padding": before, "post_padding": after, "stride": stride}
    image, filter, bias = keys = (
        rig.image(*shape),
        rig.image(*weight),
        rig.image(1, weight[0], *[1] * len(stride)),
    )
    y = graph.gelu(graph.bias(graph.conv_fprop(image, filter, **window), bias))
    loss = rig.image(*y.get_dim())
    of_image = graph.conv_dgrad(loss, filter, **window).set_dim(shape)
    rig.build(y, of_image, graph.conv_wgrad(image, loss, **window).set_dim(weight))
    x, w, b, upstream = (one.requires_grad_() for one in rig.exact(*keys, loss))
    padded = F.pad(x, [side for pair in [*zip(before, after, strict=True)][::-1] for side in pair])
    z = getattr(F, f"conv{len(stride)}d")(padded, w, None, stride, groups=shape[1] // weight[1])
    for found, exact in zip(
        rig.run(), (F.gelu(z + b), *torch.autograd.grad(z, (x, w), upstream)), strict=True
    ):
        assert_close(found, exact, roundings=3)
    kernel = "depthwise_conv3d" if weight[1] == 1 else "PyTorch's convolution"
    assert [(one["kernel"], one["allocates"]) for one in graph.plan.steps] == [(kernel, True)] * 3


@pytest.mark.parametrize("result", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "reversed_axes"])
@pytest.mark.parametrize("a, b", [((5, 8), (8, 3)), ((2, 1, 5, 8), (1, 3, 8, 8))], ids=str)
def test_matmul(a, b, layout, result, device):
    rig = Rig(device, torch.float16, LAYOUTS[layout])
    keys = rig.image(*a), rig.image(*b)
    rig.build(rig.graph.matmul(*keys).set_data_type(result))
    with torch.autocast(device, torch.bfloat16):
        (found,) = rig.run()
    assert found.is_contiguous() and "PyTorch's matmul" in str(rig.graph.plan)
    assert_close(found, torch.matmul(*rig.exact(*keys)))


def test_a_product_may_replace_an_operand(device):
    rig = Rig(device)
    a, b = rig.image(70, 70), rig.image(70, 70)
    exact = torch.matmul(*rig.exact(a, b))
    rig.build(c := rig.graph.matmul(a, b)).graph.execute(rig.pack | {c: rig.pack[a]})
    assert_close(rig.pack[a], exact)


BINARY = {"sub": operator.sub, "div": operator.truediv, "scale": operator.mul}
BINARY |= {"min": torch.minimum, "max": torch.maximum, "cmp_neq": operator.ne}
BINARY |= {f"cmp_{name}": getattr(operator, name) for name in ("eq", "gt", "ge", "lt", "le")}
BINARY |= {"logical_and": torch.logical_and, "logical_or": torch.logical_or}


@pytest.mark.parametrize("kind", BINARY)
@pytest.mark.parametrize(
    "other", [torch.bfloat16, torch.float64, torch.bool, torch.int8, torch.uint8], ids=str
)
def test_arithmetic_and_comparisons(kind, other, device):
    rig = Rig(device)
    values = noise(3, 70, seed=0).round().float()
    values[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    row = noise(1, 70, seed=1).round()
    keys = (
        rig.bind(values.to(device)),
        rig.bind((row.abs() if other is torch.uint8 else row).to(device, other)),
    )
    exact = BINARY[kind](*rig.exact(*keys))
    result = getattr(rig.graph, kind)(*keys)
    (found,) = rig.build(result.set_data_type(exact.dtype)).run()
    torch.testing.assert_close(found.cpu(), exact, rtol=1e-6, atol=0, equal_nan=True)


def test_a_mask_does_not_make_a_product_boolean(device):
    rig = Rig(device)
    x = rig.image(4, 9)
    mask = rig.graph.cmp_gt(x, rig.bind(torch.zeros(1, 1))).set_data_type(BOOLEAN)
    found = rig.build(rig.graph.mul(rig.graph.logical_not(mask, BOOLEAN), x)).run()
    assert torch.equal(*found, rig.pack[x].clamp(max=0))


@dtypes
@pytest.mark.parametrize(
    "slope, low, high", [(None, -0.5, 0.25), (0.1, 0.25, None), (0.5, None, 1)]
)
def test_relu_with_any_clips(slope, low, high, dtype, device):
    rig = Rig(device, dtype)
    image, loss, filter = (
        rig.image(2, 4, 5, 5),
        rig.image(2, 4, 5, 5),
        rig.bind(torch.ones(4, 1, 1, 1, device=device)),
    )
    graph, (x, upstream) = rig.graph, rig.exact(image, loss)
    y = graph.relu(graph.conv_fprop(image, filter), slope, low, high)
    rig.build(y, graph.relu_backward(loss, image, slope, low, high))
    exact = F.leaky_relu(x.requires_grad_() - (low or 0), slope or 0) + (low or 0)
    exact = exact if high is None else exact.where(x < high, high)
    check(rig, [exact, *torch.autograd.grad(exact, x, upstream)])


@pytest.mark.cuda
def test_a_norms_epsilon_must_be_on_the_host():
    rig = Rig("cuda")
    keys = rig.image(4, 8), rig.image(1, 8), None, rig.image(1, 1)
    with pytest.raises(cudnn.GraphNotSupportedError, match="passed by value"):
        rig.build(rig.graph.layernorm(INFERENCE, *keys)[0])


@pytest.mark.parametrize("kind", ["layernorm", "instancenorm"])
def test_a_misaligned_buffer_is_refused_before_anything_is_written(kind, device):
    rig = Rig(device, layout=LAYOUTS["misaligned"])
    image = rig.image(4, 8, 1, 1) if kind == "layernorm" else rig.image(2, 8, 3, 3)
    first = rig.graph.relu(image)
    rig.build(first, getattr(rig.graph, kind)(INFERENCE, image, rig.vector(8))[0])
    with pytest.raises(RuntimeError, match="aligned to 16 bytes"):
        rig.run()
    assert rig.pack[first].isnan().all()
