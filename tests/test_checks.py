"""The checkers themselves: each must refuse a result that is a little wrong."""

import pytest
import torch

from benchmarks import bench_models, harness
from tests import test_chain
from tests.cases import TYPICAL
from tests.cases.adamw import assert_follows, make_params, params_of, stock_adamw, train
from tests.checks import DTYPES, assert_close, check, noise, references, short
from tests.layouts import channels_last
from tests.test_models import assert_errs_as_stock
from torch_ext.optim import AdamW

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=short)


def spoiled(tensor):
    """2% too large, 2% too small, unwritten, and with each border's row wrong in two ways."""
    yield from (tensor * 1.02, tensor * 0.98, torch.zeros_like(tensor))
    for axis in range(2, tensor.dim()):
        for edge, neighbour in [(0, 1), (-1, -2)] * (tensor.size(axis) > 1):
            row = tensor.select(axis, edge)
            for wrong in (torch.zeros_like(row), tensor.select(axis, neighbour)):
                if not torch.equal(wrong, row):
                    yield tensor.select_scatter(wrong, axis, edge % tensor.size(axis))


@dtypes
@pytest.mark.parametrize("case", [*TYPICAL, *test_chain.TYPICAL], ids=str)
def test_an_operators_wrong_results_fail(case, dtype):
    roundings = 3 if case.name == "chain" else 1
    found = check(case, "cpu", dtype, channels_last, roundings=roundings)
    _, exact, stock = references(case, case.arguments("cpu", dtype), dtype)
    for name, result in found.items():
        for wrong in spoiled(result.double()):
            for yardstick in (stock[name], None):
                with pytest.raises(AssertionError):
                    assert_close(wrong, exact[name], yardstick, name, roundings, dtype)


@dtypes
@pytest.mark.parametrize("size", [1e-3, 0.02, 1, 1000])
def test_the_tolerance_follows_the_size_of_the_values(size, dtype):
    exact = noise(2, 3, 5, 5, seed=0) * size
    for stock in (None, exact.to(dtype)):
        assert_close(exact.to(dtype), exact, stock)
        for wrong in [*spoiled(exact), exact.where(exact < exact.max(), torch.nan)]:
            with pytest.raises(AssertionError):
                assert_close(wrong.to(dtype), exact, stock)


@dtypes
@pytest.mark.parametrize("share", [0, 0.98, 1.02])
def test_a_wrong_update_fails(share, dtype):
    options = {"lr": 0.05, "eps": 1e-3, "betas": (0.9, 0.9)}
    ours = train(AdamW(make_params(dtype=dtype), **options), 2)
    exact = train(stock_adamw(make_params(dtype=torch.float64), **options), 2, like=ours)
    assert_follows(ours, exact)
    wrong = train(AdamW(make_params(dtype=dtype), **options | {"lr": 0.05 * share}), 2)
    assert params_of(wrong)[0].dtype == dtype
    with pytest.raises(AssertionError, match="change of param"):
        assert_follows(wrong, exact)


def test_one_wrong_gradient_of_a_model_fails():
    exact = {str(i): noise(64, seed=i) * 10.0**i for i in range(6)}
    stock = {name: value.bfloat16() for name, value in exact.items()}
    assert_errs_as_stock(stock, stock, exact)
    with pytest.raises(AssertionError):
        assert_errs_as_stock(stock | {"0": stock["0"] * 1.02}, stock, exact)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short)
@pytest.mark.parametrize("has_kink", [False, True])
def test_the_benchmarks_refuse_wrong_results(has_kink, dtype):
    x = noise(2, 4, 400, 400, seed=0).to(dtype)

    def verify(result):
        row = harness.Row("", "", lambda: [x], lambda x: result, torch.tanh, 0, has_kink=has_kink)
        harness.verify(row, [x], x)

    verify(x.tanh())
    one_wrong = x.tanh().index_put(tuple(torch.zeros(4, 1, dtype=torch.long)), x.new_tensor(5))
    for wrong in [*spoiled(x.tanh()), one_wrong]:
        with pytest.raises(AssertionError):
            verify(wrong)


def test_the_model_benchmark_refuses_wrong_logits():
    exact = noise(8, 1000, seed=0) / 100
    bench_models.verify("ours", exact.bfloat16(), exact.bfloat16(), exact)
    for wrong in spoiled(exact):
        with pytest.raises(AssertionError):
            bench_models.verify("ours", wrong, exact.bfloat16(), exact)
