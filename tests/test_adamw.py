"""What an AdamW step computes, in every dtype and layout, and the operator behind it."""

import functools
import math
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from tests.cases.adamw import (
    TransformersByDefinition,
    assert_follows,
    assert_same,
    give_gradients,
    make_params,
    snapshot,
    stock_adamw,
    train,
)
from tests.checks import DTYPES, assert_close, message_of, noise, poisoned_allocations, short
from tests.layouts import LAYOUTS, channels_last, misaligned, reversed_axes
from torch_ext._ops import adamw_step
from torch_ext.functional import adamw_
from torch_ext.optim import AdamW, TransformersAdamW

BF16, FP16, FP32, FP64 = DTYPES


@pytest.fixture(params=["kernels", "uncovered device"])
def either_route(request, monkeypatch):
    if request.param != "kernels":
        monkeypatch.setattr(adamw_step, "covers", lambda tensor: False)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "weight_decay": 0.5, "eps": 0.01, "betas": (0.5, 0.75)},
        {"lr": 0.05, "amsgrad": True, "betas": (0.9, 0.25)},
        {"lr": 0.05, "maximize": True, "betas": (0.0, 0.5), "weight_decay": 0},
    ],
    ids=["defaults", "large", "amsgrad", "maximize"],
)
def test_pytorchs_formula(options, dtype, device, either_route):
    options = {"betas": (0.9, 0.9), **options} if dtype is FP16 else options  # or v underflows
    with poisoned_allocations():
        ours = train(AdamW(make_params(device, dtype), **options), 4)
    assert_follows(ours, train(stock_adamw(make_params(dtype=FP64), **options), 4, like=ours))


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=short)
@pytest.mark.parametrize("correct_bias", [True, False])
def test_transformers_formula(correct_bias, dtype, device, either_route):
    def run(kind, device, dtype, like=None, **options):
        optimizer = kind(make_params(device, dtype), lr=0.25, weight_decay=1.0, **options)
        return train(optimizer, 3, like=like, scale=2.0**-17)

    ours = run(TransformersAdamW, device, dtype, correct_bias=correct_bias)
    exact = run(TransformersByDefinition, "cpu", FP64, ours, correct_bias=correct_bias)
    assert_follows(ours, exact)
    with pytest.raises(AssertionError, match="param"):
        assert_follows(run(AdamW, device, dtype, eps=1e-6), exact)


@pytest.mark.parametrize("state_dtype", [BF16, FP16, FP32], ids=short)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short)
def test_state_dtype(dtype, state_dtype, device):
    options = {"lr": 0.05, "betas": (0.5, 0.75), "amsgrad": True}
    ours = train(AdamW(make_params(device, dtype), state_dtype=state_dtype, **options), 1)
    assert_follows(ours, train(stock_adamw(make_params(dtype=FP64), **options), 1, like=ours))
    assert {t.dtype for s in ours.state.values() for n, t in s.items() if n != "step"} == {
        state_dtype
    }


@pytest.mark.parametrize("limit", [0.5, 1e4, math.inf])
def test_clipping_over_groups_and_dtypes(limit, device, either_route):
    def groups(device, dtypes):
        return [
            {"params": make_params(device, dtype), "lr": 0.1 / (i + 1), "eps": 1e-3}
            for i, dtype in enumerate(dtypes)
        ]

    with poisoned_allocations():
        ours = train(AdamW(groups(device, [FP32, BF16, FP32]), max_grad_norm=limit), 2)
    assert_follows(ours, train(stock_adamw(groups("cpu", [FP64] * 3)), 2, limit, like=ours))

    expected = make_params(dtype=FP64)
    give_gradients(expected := expected + make_params(dtype=FP64) + make_params(dtype=FP64), 1)
    assert_close(ours.grad_norm, torch.nn.utils.get_total_norm([p.grad for p in expected]))
    assert_same(ours.param_groups[0]["params"][0].grad, expected[0].grad.float())


def test_a_nan_gradient_reaches_its_element_or_through_the_norm_all(device):
    for options, poisoned in [({}, 1), ({"compensation": "kahan"}, 1), ({"max_grad_norm": 1}, 35)]:
        (param,) = make_params(device, BF16, [(5, 7)])
        give_gradients([param], 0)
        param.grad[1, 2] = torch.nan
        AdamW([param], amsgrad=True, **options).step()
        assert param.isnan().sum() == poisoned and param[1, 2].isnan()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_parameters_and_gradients_in_any_layout(layout, dtype, device):
    shapes, other = [(3, 4, 5, 6), (2, 8, 33, 17)], LAYOUTS[layout]
    options = {"lr": 0.05, "eps": 1e-3, "amsgrad": True}
    for of_params, of_grads in [(other, other), (other, torch.clone), (channels_last, other)]:
        params = make_params(device, dtype, shapes, of_params)
        gaps = [p.untyped_storage() for p in params]
        gaps = [torch.empty(0, dtype=dtype, device=device).set_(storage) for storage in gaps]
        before = [gap.isnan().sum() for gap in gaps]
        ours = train(AdamW(params, max_grad_norm=1, **options), 2, layout=of_grads)
        exact = stock_adamw(make_params("cpu", FP64, shapes), **options)
        assert_follows(ours, train(exact, 2, clip=1, like=ours))
        assert [gap.isnan().sum() for gap in gaps] == before


@pytest.mark.parametrize("decay", [0, 0.01, 0.5])
@pytest.mark.parametrize("kind", [AdamW, TransformersAdamW])
@pytest.mark.parametrize(
    "dtype, compensation",
    [
        *((one, None) for one in DTYPES),
        (BF16, "kahan"),
        (FP16, "kahan"),
        (BF16, "stochastic"),
        (FP16, "stochastic"),
    ],
)
def test_infinite_parameters_stay_infinite(dtype, compensation, kind, decay, device):
    mask = torch.tensor([0, -math.inf, math.inf] * 23, dtype=dtype, device=device)
    expected, mask.grad = mask.clone(), torch.zeros_like(mask)
    optimizer = kind([mask], weight_decay=decay, compensation=compensation)
    for _ in range(3):
        optimizer.step()
    assert torch.equal(mask, expected)
    assert all(value.isfinite().all() for value in optimizer.state[mask].values())


def test_transposed_and_expanded_gradients(device):
    rows = torch.tensor([[1.0], [-1.0]], device=device).expand(2, 3)
    for gradient in (rows, reversed_axes(rows)):
        param = torch.zeros(2, 3, device=device, requires_grad=True)
        param.grad = gradient
        AdamW([param], lr=0.1).step()
        assert_close(param, -0.1 * rows)


def test_complex_parameters(device):
    found = []
    for kind, where in ((AdamW, device), (stock_adamw, "cpu")):
        param, gradient = torch.view_as_complex(noise(2, 9, 2, seed=0)).to(where).clone().unbind()
        param.grad = gradient
        kind([param], lr=0.1).step()
        found.append(param.cpu())
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("groups", [1, 40])
def test_many_tensors_with_empty_ones_at_every_launch_boundary(groups, device):
    empty = {0, 15, 16, 255, 256, 257, 259, 260, 261, 511, 512, 599}
    shapes = [(0,) if i in empty else (i % 11 + 1,) for i in range(600)]

    def split(params):
        return [{"params": params[g::groups], "lr": 0.1 / (g + 1)} for g in range(groups)]

    exact = train(stock_adamw(split(make_params("cpu", FP64, shapes))), 2, clip=1)
    assert_follows(
        train(AdamW(split(make_params(device, FP32, shapes)), max_grad_norm=1), 2), exact
    )


def test_only_empty_tensors(device):
    optimizer = train(AdamW(make_params(device, FP32, [(0, 3)]), max_grad_norm=1), 2)
    assert optimizer.grad_norm == 0 and snapshot(optimizer)[0]["step"] == 2


@pytest.mark.cuda
def test_two_billion_elements():
    param = torch.ones(2**31 + 9, dtype=BF16, device="cuda")
    param.grad = torch.zeros_like(param)
    param.grad[-9:] = -1
    optimizer = AdamW([param], lr=0.5, weight_decay=0, max_grad_norm=10)
    optimizer.step()
    assert optimizer.grad_norm == 3
    assert param[-9:].eq(1.5).all() and param[:-9].eq(1).all()


@given(
    shapes=st.lists(st.lists(st.integers(0, 23), max_size=3), min_size=1, max_size=4),
    dtype=st.sampled_from([BF16, FP32, FP64]),
    layouts=st.tuples(*[st.sampled_from([torch.clone, misaligned, reversed_axes])] * 2),
    options=st.fixed_dictionaries(
        {
            "lr": st.floats(0, 0.5),
            "betas": st.tuples(st.floats(0, 0.99), st.floats(0, 0.9999)),
            "eps": st.floats(1e-8, 1),
            "weight_decay": st.floats(0, 1),
            "amsgrad": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
    clip=st.none() | st.floats(0.1, 100),
)
def test_any_step(shapes, dtype, layouts, options, clip, device):
    steps = 1 if dtype is BF16 else 3
    ours = AdamW(make_params(device, dtype, shapes, layouts[0]), max_grad_norm=clip, **options)
    exact = stock_adamw(make_params("cpu", FP64, shapes), **options)
    assert_follows(train(ours, steps, layout=layouts[1]), train(exact, steps, clip, like=ours))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short)
@pytest.mark.parametrize("compensation", [None, "kahan", "stochastic"])
def test_updates_below_the_last_place(compensation, dtype, device):
    param = torch.ones(4096, dtype=dtype, device=device)
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], lr=1e-4, weight_decay=0, compensation=compensation)
    for _ in range(1000):
        optimizer.step()
    if compensation is None:
        assert param.eq(1).all()
        return
    assert param.double().mean().item() == pytest.approx(0.9, abs=1e-3)
    second_moment = optimizer.state[param]["exp_avg_sq"].double().mean().item()
    assert second_moment == pytest.approx(1 - 0.999**1000, abs=2e-3)
    if compensation == "kahan":
        assert (param.double() - 0.9).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short)
def test_kahan_with_wide_moments_follows_each_element(dtype, device):
    ours = AdamW(make_params(device, dtype), lr=1e-4, compensation="kahan", state_dtype=FP32)
    exact = train(stock_adamw(make_params(dtype=FP64), lr=1e-4), 20)
    for mine, wanted in zip(snapshot(train(ours, 20)), snapshot(exact), strict=True):
        total = mine["param"].double() + mine["residual"].double()
        torch.testing.assert_close(total.cpu(), wanted["param"], rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize(
    "dtype, start", [(BF16, 1.0), (BF16, -1e-20), (FP16, -3.0), (FP16, 3e-6), (FP16, 2.0**-14)]
)
def test_stochastic_rounding_is_unbiased_and_takes_a_neighbour(dtype, start, device):
    param = torch.full((200_000,), start, dtype=dtype, device=device)
    first = param[0].clone()
    below = torch.nextafter(first.cpu(), torch.zeros((), dtype=dtype)).item()
    param.grad = torch.zeros_like(param)
    decay = 0.3 * (1 - below / first.item())
    AdamW([param], lr=1, weight_decay=decay, compensation="stochastic").step()
    moved = param == below
    assert (moved | (param == first)).all()
    assert moved.double().mean().item() == pytest.approx(0.3, abs=0.005)
    assert (moved[1:] & moved[:-1]).double().mean().item() == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize("compensation", ["kahan", "stochastic"])
def test_noise_follows_from_the_seed_and_the_parameter_alone(compensation, device):
    def run(seed=7, layout=torch.clone, skips_first=False):
        params = [torch.ones(40, 300, dtype=BF16, device=device) for _ in range(2)]
        optimizer = AdamW(params, compensation=compensation, seed=seed)
        for _ in range(3):
            for param in params[skips_first:]:
                param.grad = layout(torch.ones_like(param))
            torch.seed()
            optimizer.step()
        return snapshot(optimizer)

    first, second = run()
    for other in (run(layout=misaligned), run(layout=reversed_axes), run(skips_first=True)):
        assert_same(other[1], second)
    for other in (first, run(seed=8)[1]):
        assert not torch.equal(other["exp_avg_sq"], second["exp_avg_sq"])


def test_results_do_not_depend_on_the_thread_count():
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            params = make_params("cpu", BF16, [(500_000,), (77,)])
            runs.append(snapshot(train(AdamW(params, max_grad_norm=1, compensation="kahan"), 2)))
    finally:
        torch.set_num_threads(threads)
    assert_same(*runs)


def lists(device, dtype=FP32, sizes=(5, 12), amsgrad=False):
    """The positional arguments of the ops, part-way through training."""
    params, grads, means, squares, peaks = (
        [noise(size, seed=seed).to(device, dtype) for size in sizes] for seed in range(5)
    )
    steps = [torch.tensor(3.0, device=device) for _ in sizes]
    squares, peaks = ([tensor.abs() + 0.1 for tensor in tensors] for tensors in (squares, peaks))
    return [params, grads, means, squares, steps, peaks if amsgrad else [], []]


@pytest.mark.parametrize("name", ["adamw_", "adamw"])
def test_opcheck(name, device):
    op = getattr(torch.ops.torch_ext, name).default
    scalars = [torch.tensor(value, device=device) for value in (0.1, 2.0, 0.0)]
    for arguments, options in [
        (lists(device), {}),
        (
            lists(device, BF16, amsgrad=True) + scalars,
            {"max_grad_norm": 1.0, "compensation": "stochastic"},
        ),
    ]:
        assert set(torch.library.opcheck(op, tuple(arguments), options).values()) == {"SUCCESS"}


def test_functional_form_leaves_its_arguments_alone(device):
    arguments, in_place = lists(device, amsgrad=True), lists(device, amsgrad=True)
    found = torch.ops.torch_ext.adamw(*arguments, lr=0.1, formula="transformers")
    adamw_(*in_place, lr=0.1, formula="transformers")
    assert_same(arguments, lists(device, amsgrad=True))
    assert_same(list(found), in_place[:1] + in_place[2:])


def test_functional_form_has_derivatives(device):
    def next_param(param, grad, mean, square, lr):
        step = torch.tensor(3.0, device=device)
        arguments = [param], [grad], [mean], [square], [step], [], []
        return torch.ops.torch_ext.adamw(*arguments, lr, max_grad_norm=1.0)[0][0]

    leaves = [tensors[0] for tensors in lists(device, FP64)[:4]]
    leaves = [t.requires_grad_() for t in (*leaves, torch.tensor(0.1, dtype=FP64, device=device))]
    assert torch.autograd.gradcheck(next_param, leaves)
    assert torch.autograd.gradgradcheck(next_param, leaves)


def test_function_compiles_once_for_all_sizes_and_rates(device):
    function = functools.partial(adamw_, max_grad_norm=1.0)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for sizes, lr, stance in [((5, 12), 0.1, "default"), ((33, 8), 0.01, "fail_on_recompile")]:
        found, expected = lists(device, sizes=sizes), lists(device, sizes=sizes)
        with torch.compiler.set_stance(stance):
            compiled(*found, lr=torch.tensor(lr, device=device))
        function(*expected, lr=torch.tensor(lr, device=device))
        assert_same(found, expected)


def test_a_step_keeps_no_gradient_alive(device):
    optimizer = train(AdamW(make_params(device), max_grad_norm=1), 1)
    storages = [weakref.ref(p.grad.untyped_storage()) for p in optimizer.param_groups[0]["params"]]
    optimizer.zero_grad()
    assert not any(storage() is not None for storage in storages)


def test_bad_lists_raise_before_anything_is_written(device):
    def attempt(role=None, replace=None, **options):
        arguments = lists(device)
        if role is not None:
            arguments[role][1:] = replace(arguments)
        before = [[t.clone() for t in tensors] for tensors in arguments]
        message = message_of(lambda: adamw_(*arguments, **options))
        assert_same(arguments, before)
        return message

    def zeros(*shape, dtype=FP32):
        return lambda _: [torch.zeros(shape, dtype=dtype, device=device)]

    messages = [
        attempt(1, lambda _: []),
        attempt(1, zeros(11)),
        attempt(1, zeros(12, dtype=BF16)),
        attempt(0, zeros(12, dtype=torch.int64)),
        attempt(2, zeros(12, dtype=FP64)),
        attempt(3, zeros(12, dtype=BF16)),
        attempt(3, zeros(3, 4)),
        attempt(3, lambda given: [given[2][1]]),
        attempt(2, lambda given: [given[2][1][:1].expand(12)]),
        attempt(4, lambda given: [given[4][0]]),
        attempt(4, zeros(2)),
        attempt(4, zeros(dtype=FP64)),
        attempt(lr=math.inf),
        attempt(lr=torch.ones(2)),
        attempt(beta2=1.0),
        attempt(eps=math.nan),
        attempt(max_grad_norm=-1.0),
        attempt(formula="adam"),
        attempt(compensation="exact"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: torch_ext.adamw: expected 2 tensors in grads, got 1
RuntimeError: torch_ext.adamw: expected grad of parameter 1 of shape [12], got [11]
RuntimeError: torch_ext.adamw: expected grad of parameter 1 to be float32 like parameter 1, got bfloat16
RuntimeError: torch_ext.adamw: expected parameter 1 to be float16, bfloat16, float32 or float64, got int64
RuntimeError: torch_ext.adamw: expected exp_avg of parameter 1 to be float64 only if the parameter is, got float64 beside float32
RuntimeError: torch_ext.adamw: expected exp_avg_sq of parameter 1 to be float32 like exp_avg of parameter 1, got bfloat16
RuntimeError: torch_ext.adamw: expected exp_avg_sq of parameter 1 of shape [12], got [3, 4]
RuntimeError: torch_ext.adamw: expected exp_avg of parameter 1 to have memory of its own, got memory that overlaps exp_avg_sq of parameter 1
RuntimeError: torch_ext.adamw: expected exp_avg of parameter 1 not to overlap itself, got shape [12] with strides [0]
RuntimeError: torch_ext.adamw: expected step of parameter 0 to have memory of its own, got memory that overlaps step of parameter 1
RuntimeError: torch_ext.adamw: expected step of parameter 1 of shape [], got [2]
RuntimeError: torch_ext.adamw: expected step of parameter 1 to be float32, got float64
RuntimeError: torch_ext.adamw: expected a finite lr, got inf
RuntimeError: torch_ext.adamw: expected lr to hold one number, got shape [2]
RuntimeError: torch_ext.adamw: expected beta2 in [0, 1), got 1
RuntimeError: torch_ext.adamw: expected eps in [0, inf), got nan
RuntimeError: torch_ext.adamw: expected max_grad_norm of 0 or more, got -1
ValueError: torch_ext.adamw: expected formula to be one of 'torch', 'transformers', 'transformers_uncorrected', got 'adam'
ValueError: torch_ext.adamw: expected compensation to be one of None, 'stochastic', 'kahan', got 'exact'""",
    )


def test_private_op_rejects_records_that_do_not_fit(device):
    params, grads, means, squares, steps, *_ = lists(device)

    def attempt(options, numbers=(0.1, 0.9, 0.9, 0.1, 0.0)):
        tensors = params, grads, means, squares, [], [], steps
        others = None, None, None, 0.0, True, True
        op = torch.ops.torch_ext._adamw_step
        return message_of(lambda: op(*tensors, [], [], numbers, options, *others))

    good = [2, 0, 0, 0, 0, -1, -1, -1]
    changes = [(0, 3), (0, 1), (1, 7), (2, 1), (3, 1), (5, 0)]
    messages = [attempt([*good[:i], value, *good[i + 1 :]]) for i, value in changes]
    assert_expected_inline(
        "\n".join([*messages, attempt(good[1:]), attempt(good, [0.1])]),
        """\
RuntimeError: torch_ext.adamw: expected param for parameter 2, got a list of only 2
RuntimeError: torch_ext.adamw: expected a list of 1 for param, got one of 2
RuntimeError: torch_ext.adamw: expected a formula and a compensation from 0 to 2, got 7 and 0
RuntimeError: torch_ext.adamw: expected seed for parameter 0, got a list of only 0
RuntimeError: torch_ext.adamw: expected max_exp_avg_sq for parameter 0, got a list of only 0
RuntimeError: torch_ext.adamw: expected a tensor for lr, got none
RuntimeError: torch_ext.adamw: expected 8 options, got 7
RuntimeError: torch_ext.adamw: expected 0 numbers, got 1""",
    )


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none):
    params = [torch.ones(3, requires_grad=True) for _ in range(3)]
    optimizer = AdamW([{"params": params[:1]}, {"params": params[1:]}])
    (params[0] + params[2]).sum().backward()
    optimizer.zero_grad(set_to_none)
    zeros = None if set_to_none else torch.zeros(3)
    torch.testing.assert_close([param.grad for param in params], [zeros, None, zeros])
