"""What each node computes, alone and fused, under every candidate plan."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ext
from tests.checks import DTYPES, assert_close, short
from tests.graphs import Rig
from tests.layouts import DENSE, LAYOUTS, channels_last

FLOAT = torch_ext.graph.data_type.FLOAT
ACTIVATIONS = {
    "relu": ("relu", {}, F.relu),
    "relu6": ("relu", {"lower_clip": 0, "upper_clip": 6}, F.relu6),
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    "silu": ("swish", {}, F.silu),
    "gelu": ("gelu", {}, F.gelu),
    "hardswish": ("hardswish", {}, F.hardswish),
}
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=short)
dense = pytest.mark.parametrize("layout", DENSE)


def check(rig, expected):
    for found in rig.each_plan():
        for one, exact in zip(found, expected, strict=True):
            exact = exact.reshape(one.shape)
            # Nodes that run apart round between them, as stock's do.
            assert_close(one, exact, None if one.itemsize == 2 else exact.to(one.dtype))


def normalized(x, eps=1e-5):
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    return mean, (variance + eps).rsqrt()


@dense
@dtypes
@pytest.mark.parametrize("shape", [(4, 16, 9, 9), (3, 5, 20)], ids=str)
def test_batchnorm(shape, dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    keys = rig.image(*shape), *(rig.vector(shape[1], len(shape)) for _ in range(4))
    rig.build(*rig.graph.batchnorm(*keys, 0.01, 0.25))
    x, *vectors = rig.exact(*keys)
    scale, bias, mean, var = (vector.flatten() for vector in vectors)
    check(
        rig,
        [
            F.batch_norm(x, mean, var, scale, bias, True, 0.25, 0.01),
            *normalized(x, 0.01),
            mean,
            var,
        ],
    )


@pytest.mark.parametrize("source", ["host", "device", "value"])
def test_epsilon_and_momentum_are_read_at_each_execution(source, device):
    rig = Rig(device)
    keys = rig.image(4, 3, 5, 5), *(rig.vector(3) for _ in range(4))
    place = "cpu" if source == "host" else device
    numbers = [rig.bind(torch.full((1, 1, 1, 1), 0.5, device=place)) for _ in range(2)]
    for number in numbers if source == "value" else ():
        number.set_value(0.125)
    _, _, inv_variance, next_mean, _ = rig.graph.batchnorm(*keys, *numbers)
    rig.build(inv_variance, next_mean)
    x, _, _, old, _ = rig.exact(*keys)
    for value in (0.5, 0.75):
        for number in numbers:
            rig.pack[number].fill_(value)
        value = 0.125 if source == "value" else value
        mean, spread = normalized(x, value)
        check(rig, [spread, old.lerp(mean, value)])


@dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("training", [False, True])
def test_norm_add_activation(training, layout, dtype, device):
    rig = Rig(device, dtype, LAYOUTS[layout])
    image, scale, bias, mean, spread = keys = (
        rig.image(3, 8, 6, 5),
        *(rig.vector(8) for _ in range(4)),
    )
    residual, graph = rig.image(3, 8, 6, 5), rig.graph
    x, gamma, beta, *statistics, addend = rig.exact(*keys, residual)
    if training:
        y, statistics = graph.batchnorm(image, scale, bias)[0], normalized(x)
    else:
        y = graph.batchnorm_inference(image, mean, spread, scale, bias)
    rig.build(graph.relu(graph.add(residual, y)))
    assert sum("+ add_1 + relu_2" in label for label in rig.labels()) == 1
    assert len(rig.labels()) == 1 or layout not in DENSE
    check(rig, [((x - statistics[0]) * statistics[1] * gamma + beta + addend).relu()])


@dense
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short)
@pytest.mark.parametrize("gate", ["none", "given", "recomputed", "recomputed with a residual"])
def test_norm_backward(gate, dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    image, loss, other = (rig.image(4, 8, 6, 6) for _ in range(3))
    scale, bias, graph = rig.vector(8), rig.vector(8), rig.graph
    x, dy, z, gamma, beta = (t.requires_grad_() for t in rig.exact(image, loss, other, scale, bias))
    saved = [rig.bind(t.detach().to(device, dtype)) for t in normalized(x)]
    y = F.batch_norm(x, None, None, gamma.flatten(), beta.flatten(), True)
    if gate.startswith("recomputed"):
        again = graph.batchnorm_inference(image, *saved, scale, bias)
        other, z = (graph.add(again, other), y + z) if "residual" in gate else (again, y)
    if gate != "none":
        loss, dy = graph.relu_backward(loss, other), dy * (z > 0)
    passed = [loss] * ("residual" in gate)
    rig.build(*graph.batchnorm_backward(loss, image, scale, *saved), *passed)
    assert len(rig.labels()) == 1
    check(rig, [*torch.autograd.grad(y, [x, gamma, beta], dy), *[dy] * len(passed)])


@dense
@dtypes
@pytest.mark.parametrize(
    "shape, weight, window",
    [
        ((4, 32, 14, 14), (32, 1, 3, 3), (1, 1, 1)),
        ((2, 16, 12, 11), (16, 1, 5, 5), (2, 2, 1)),
        ((2, 16, 20, 20), (16, 1, 7, 7), (3, 1, 1)),
        ((2, 4, 15, 15), (4, 1, 11, 11), (5, 1, 1)),
        ((2, 3, 9, 9), (6, 1, 2, 3), (0, 1, 2)),
        ((2, 6, 200), (6, 1, 4), (2, 1, 1)),
        ((2, 8, 200), (8, 1, 15), (7, 1, 1)),
    ],
    ids=str,
)
def test_convolution_and_its_gradients(shape, weight, window, dtype, layout, device):
    rig = Rig(device, dtype, DENSE[layout])
    image, filter, graph = rig.image(*shape), rig.image(*weight), rig.graph
    result = graph.conv_fprop(image, filter, *window)
    loss = rig.image(*result.get_dim())
    of_image = graph.conv_dgrad(loss, filter, *window).set_dim(shape)
    rig.build(result, of_image, graph.conv_wgrad(image, loss, *window).set_dim(weight))
    x, w, dy = (t.requires_grad_() for t in rig.exact(image, filter, loss))
    convolve = F.conv1d if len(shape) == 3 else F.conv2d
    y = convolve(x, w, None, window[1], window[0], window[2], shape[1])
    check(rig, [y, *torch.autograd.grad(y, [x, w], dy)])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_convolution_bias_activation(name, device):
    method, options, function = ACTIVATIONS[name]
    rig = Rig(
        device,
        torch.float16,
        channels_last,
        io_data_type=torch.float16,
        intermediate_data_type=FLOAT,
    )
    keys, graph = (rig.image(2, 8, 7, 7), rig.image(8, 1, 3, 3), rig.image(1, 8, 1, 1)), rig.graph
    y = graph.bias(graph.conv_fprop(*keys[:2], pre_padding=[1, 0], post_padding=[1, 2]), keys[2])
    rig.build(getattr(graph, method)(y, **options))
    assert len(rig.labels()) == 1 and graph.get_workspace_size() == 0
    x, w, b = rig.exact(*keys)
    check(rig, [function(F.conv2d(F.pad(x, (0, 2, 1, 1)), w, groups=8) + b)])


@dtypes
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_its_gradient(name, dtype, device):
    method, options, function = ACTIVATIONS[name]
    rig = Rig(device, dtype)
    input, loss = rig.image(3, 700), rig.image(3, 700)
    rig.pack[input] *= 4
    forward = getattr(rig.graph, method)(input, **options)
    rig.build(forward, getattr(rig.graph, f"{method}_backward")(loss, input, **options))
    x, dy = (t.requires_grad_() for t in rig.exact(input, loss))
    check(rig, [function(x), *torch.autograd.grad(function(x), x, dy)])


@settings(max_examples=40)
@given(st.data())
def test_pointwise_broadcasts_any_layouts_and_dtypes(device, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=1, max_size=4))
    rig, keys = Rig(device), []
    for _ in range(2):
        rig.layout = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))]
        own = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
        keys.append(rig.image(*own, dtype=data.draw(st.sampled_from(DTYPES))))
    kind, dtype = data.draw(st.sampled_from(["add", "mul"])), data.draw(st.sampled_from(DTYPES[:3]))
    rig.build(getattr(rig.graph, kind)(*keys).set_data_type(dtype))
    check(rig, [getattr(torch, kind)(*rig.exact(*keys))])


@dense
@pytest.mark.parametrize(
    "shape, window",
    [
        ((2, 3, 50), (5, 3, 2, True, False)),
        ((2, 8, 9, 9), (3, 2, 1)),
        ((2, 4, 90, 90), (31, 1, 15)),
    ],
    ids=str,
)
def test_pooling(shape, window, layout, device):
    rig = Rig(device, layout=DENSE[layout])
    image = rig.image(*shape)
    rig.build(rig.graph.avg_pool(image, *window))
    check(rig, [(F.avg_pool1d if len(shape) == 3 else F.avg_pool2d)(*rig.exact(image), *window)])


@pytest.mark.parametrize("step", ["counted", "tensor"])
@pytest.mark.parametrize(
    "formula, options",
    [
        (False, {}),
        (
            False,
            {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.3, "maximize": True},
        ),
        (True, {}),
        (True, {"lr": 0.1, "weight_decay": 0.3, "correct_bias": False}),
    ],
)
def test_adamw(formula, options, step, device):
    rig, shapes = Rig(device), [(5, 3), (1000,), ()]
    params, grads = ([rig.image(*shape) for shape in shapes] for _ in range(2))
    moments = [[rig.bind(torch.zeros(shape, device=device)) for shape in shapes] for _ in range(2)]
    counter = torch.zeros(1, device=device)
    given = {"step": rig.bind(counter)} if step == "tensor" else {}
    rig.graph.adamw(params, grads, *moments, formula, **options, **given)
    rig.build().graph.autotune()
    exact = rig.exact(*params)
    for param, grad in zip(exact, rig.exact(*grads), strict=True):
        param.grad = grad
    optimizer = (torch_ext.optim.TransformersAdamW if formula else torch.optim.AdamW)(
        exact, **options
    )
    for _ in range(3):
        counter += 1
        rig.run(), optimizer.step()
    for key, expected in zip(params, exact, strict=True):
        assert_close(rig.pack[key], expected, expected.float())


def test_a_weight_is_read_before_the_update_that_follows(device):
    rig = Rig(device)
    image, weight, loss = rig.image(2, 4, 5, 5), rig.image(4, 1, 3, 3), rig.image(2, 4, 3, 3)
    graph, moments = rig.graph, [rig.bind(torch.zeros(4, 1, 3, 3, device=device)) for _ in range(2)]
    x, w, dy = rig.exact(image, weight, loss)
    y = graph.conv_fprop(image, weight)
    graph.adamw(weight, graph.conv_wgrad(image, loss), *moments, lr=0.5, weight_decay=0, step=1)
    assert_close(*rig.build(graph.relu(y)).run(), F.conv2d(x, w, groups=4).relu())
    gradient = torch.nn.grad.conv2d_weight(x, w.shape, dy, groups=4)
    assert_close(rig.pack[weight], w - 0.5 * gradient.sign())


@pytest.mark.parametrize("reads_it", [True, False])
def test_nothing_is_fused_past_a_write_to_its_input(reads_it, device):
    rig = Rig(device)
    image, weight, other = rig.image(2, 4, 5, 5), rig.image(4, 1, 3, 3), rig.image(2, 4, 5, 5)
    graph, (x, w), kept = rig.graph, rig.exact(image, weight), rig.pack[image].clone()
    convolved = graph.conv_fprop(image, weight)
    doubled = graph.add(*[image if reads_it else other] * 2)
    y = rig.build(doubled, graph.relu(convolved)).outputs[1]
    for index in range(graph.get_execution_plan_count()):
        graph.select_plan(index)
        rig.pack |= {doubled: rig.pack[image].copy_(kept), y: rig.poisoned(y)}
        graph.execute(rig.pack, rig.workspace())
        assert_close(rig.pack[y], F.conv2d(x, w, groups=4).relu())


def test_running_statistics_are_written_before_a_later_reader(device):
    rig = Rig(device)
    image, (scale, shift, mean, var) = rig.image(2, 4, 5, 5), map(rig.vector, [4] * 4)
    graph = rig.graph
    y, _, _, next_mean, _ = graph.batchnorm(image, scale, shift, mean, var)
    hidden = graph.identity(mean)
    rig.build(next_mean, graph.relu(y), seen := graph.identity(hidden)).run()
    for index in range(graph.get_execution_plan_count()):
        graph.select_plan(index)
        graph.execute(rig.pack | {next_mean: rig.pack[mean]}, rig.workspace())
        assert torch.equal(rig.pack[seen], rig.pack[mean])


def test_other_chains_run_through_the_workspace(device):
    rig = Rig(
        device,
        torch.bfloat16,
        channels_last,
        io_data_type=torch.bfloat16,
        intermediate_data_type=FLOAT,
    )
    keys = rig.image(2, 8, 8, 8), rig.image(8, 1, 3, 3), rig.vector(8), rig.vector(8)
    graph = rig.graph
    convolved = graph.conv_fprop(*keys[:2], 1, name="conv")
    y, mean, *_ = graph.batchnorm(convolved, *keys[2:], name="norm")
    gated = graph.mul(graph.swish(y, name="swish"), convolved, name="gate")
    halved = graph.mul(gated, graph.tensor([1]).set_value(0.5), name="halve")
    graph.gelu(halved, name="unused")
    rig.build(graph.avg_pool(halved, 2, name="pool"), mean)
    assert_expected_inline(
        ", ".join(rig.labels()),
        """copy in for conv, copy in for conv, conv, norm + swish, gate, halve, pool, copy out for pool""",
    )
    assert graph.get_workspace_size() < 3.5 * 4 * rig.pack[keys[0]].numel()  # of 6 in all
    x, w, gamma, beta = rig.exact(*keys)
    z = F.conv2d(x, w, padding=1, groups=8)
    normed = F.batch_norm(z, None, None, gamma.flatten(), beta.flatten(), True)
    check(rig, [F.avg_pool2d(F.silu(normed) * z / 2, 2), normalized(z)[0]])
