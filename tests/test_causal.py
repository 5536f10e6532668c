"""What is peculiar to the causal convolution: packing, states and decoding."""

import inspect
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases.causal import causal, stock_causal
from tests.checks import DTYPES, assert_close, check, message_of, noise, poisoned_allocations, short
from tests.layouts import DENSE
from tests.test_integration import as_function_of_leaves
from torch_ext._ops import causal_states
from torch_ext.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
    cpp_functions,
)

every_layout = pytest.mark.parametrize("layout", DENSE)


def call_every_other_op(device):
    x, weight = torch.randn(2, 4, 8, device=device), torch.randn(4, 3, device=device)
    indices = torch.arange(2, device=device)
    causal_conv1d_update(x, torch.randn_like(x), weight, None, "silu", indices, indices)
    causal_conv1d_varlen_states(x[0], indices, 3)
    seq_idx = indices[:, None].repeat(1, 8)
    causal_conv1d_fn(x, weight.requires_grad_(), None, seq_idx).sum().backward()


@settings(max_examples=40)
@given(st.tuples(*(st.integers(1, most) for most in (3, 12, 70))), st.integers(2, 6), st.data())
def test_any_packing(device, shape, width, data):
    lengths = data.draw(st.lists(st.integers(-3, 30).filter(bool), min_size=1, max_size=4))
    case = causal(shape, width, lengths=lengths, states=data.draw(st.booleans()))
    dtype, layout = (data.draw(st.sampled_from(some)) for some in (DTYPES, [*DENSE.values()]))
    check(case, device, dtype, layout)


@every_layout
def test_a_tap_counts_wherever_the_index_is_the_same(layout, device):
    x = DENSE[layout](torch.tensor([1.0, 2, 4, 8, 16, 32, 64, 128]).repeat(1, 4, 1)).to(device)
    seq_idx = torch.tensor([[0, 1, 0, 1, -1, 1, 0, 0]], device=device)
    found = causal_conv1d_fn(x, torch.ones(4, 4, device=device), None, seq_idx)
    assert found[0].tolist() == [[1, 2, 5, 10, 0, 40, 64, 192]] * 4


@every_layout
@pytest.mark.parametrize("width", [2, 4, 5])
def test_a_nan_stays_in_its_sequence_and_window(width, layout, device):
    case = causal((1, 8, 32), width, lengths=(10, -2, 20))
    arguments = case.arguments(device, torch.bfloat16, DENSE[layout])
    arguments["input"].data[0, 3, [9, 11, 20]] = torch.nan
    output = case.ours(**arguments, **case.keywords())
    assert output.isnan().nonzero()[:, 2].tolist() == [9, *range(20, 20 + width)]
    (gradient,) = torch.autograd.grad(output, arguments["input"], torch.ones_like(output))
    reached = [*range(10 - width, 10), *range(21 - width, 20 + width)]
    assert gradient.isnan().nonzero()[:, 2].tolist() == reached


@pytest.mark.parametrize("x_dtype", DTYPES, ids=short)
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=short)
def test_each_argument_has_its_own_dtype(x_dtype, weight_dtype, device):
    x = noise(2, 8, 16, seed=1).to(device, x_dtype).requires_grad_()
    weight = noise(8, 4, seed=2).to(device, weight_dtype).requires_grad_()
    bias = noise(8, seed=3).to(device, torch.float16).requires_grad_()
    found = causal_conv1d_fn(x, weight, bias, activation="silu")
    exact = stock_causal(x.double(), weight.double(), bias.double(), activation="silu")
    assert found.dtype == x_dtype
    assert_close(found, exact)
    mine, theirs = (torch.autograd.grad(y.sum(), (x, weight, bias)) for y in (found, exact))
    torch.testing.assert_close(mine, theirs, rtol=2e-2, atol=2e-2)


@every_layout
@pytest.mark.parametrize("cuts", [(16, 24), (1, 2, 3, 0, 34), (39, 1)])
def test_states_carry_a_sequence_on_both_ways(cuts, layout, device):
    case = causal((2, 8, 40), 4, states=True)
    arguments = case.arguments(device, torch.float64, DENSE[layout])
    input, weight, bias, states = arguments.values()
    outputs = []
    for part in input.split(cuts, 2):
        output, states = causal_conv1d_fn(part, weight, bias, None, states, True, None, "silu")
        outputs.append(output)
    found, whole = torch.cat(outputs, 2), case.stock(**arguments, **case.keywords())
    torch.testing.assert_close((found, states), (whole, input[..., -3:]))
    mine, theirs = (
        torch.autograd.grad(y.sin().sum(), [*arguments.values()]) for y in (found, whole)
    )
    torch.testing.assert_close(mine, theirs)


def test_final_states_hold_only_the_last_sequence(device):
    x, out = (
        torch.arange(1.0, 6, device=device).repeat(2, 2, 1),
        torch.empty(2, 2, 3, device=device),
    )
    seq_idx = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, -1]], device=device)
    _, states = causal_conv1d_fn(x, x[0, :, :4], None, seq_idx, None, True, out)
    assert states is out and out[:, 0].tolist() == [[0, 4, 5], [0, 0, 0]]


def test_packed_derivatives_and_compilation(device):
    case = causal((2, 4, 9), 3, lengths=(2, 4, -1, 5), states=True)
    call, leaves = as_function_of_leaves(case, case.arguments(device), case.ours)
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)
    x, weight, bias, states = leaves
    arguments = x, weight, bias, case.seq_idx(device), states
    torch.library.opcheck(torch.ops.torch_ext.causal_conv1d.default, arguments)
    compiled = torch.compile(causal_conv1d_fn, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*arguments, True), causal_conv1d_fn(*arguments, True))


@pytest.fixture(params=["kernel", "with_gradients", "uncovered"])
def way(request, monkeypatch):
    if request.param == "uncovered":
        monkeypatch.setattr(causal_states, "covers", lambda _: False)
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=short)
@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("width, size", [(4, 3), (4, 4), (2, 7), (9, 8), (1, 0)])
def test_decoding_equals_the_whole_sequence(width, size, is_ring, dtype, way, device):
    x, weight, bias = causal((4, 10, 24), width).arguments(device, dtype).values()
    exact = stock_causal(x.double(), weight.double(), bias.double(), activation="silu")
    rows, served = torch.tensor([5, -1, 0, 2**40], device=device), [0, 2]
    state = torch.zeros(6, size, 10, device=device, dtype=dtype).transpose(1, 2)
    state[1:5] = 7
    positions = torch.tensor([0, 1, -5, 3], dtype=torch.int32, device=device) if is_ring else None
    outputs = []
    with torch.set_grad_enabled(way == "with_gradients"), poisoned_allocations():
        for part in x.split([1, 1, 3, 11, 1, 0, 7], 2):
            output = causal_conv1d_update(
                part.squeeze(2), state, weight, bias, "silu", positions, rows
            )
            outputs.append(output.view(part.shape))
            positions = positions + part.size(2) if is_ring else None
    found = torch.cat(outputs, 2)
    assert_close(found[served], exact[served])
    assert not found[[1, 3]].any() and (state[1:5] == 7).all()
    assert found.requires_grad == (way == "with_gradients")
    turn = -int(positions[0]) if is_ring else 0
    assert torch.equal(state[5].roll(turn, 1), x[0, :, 24 - size :])


def test_decoding_is_an_op(device):
    x, weight, bias, state = causal((3, 4, 2), 4, states=True).arguments(device).values()
    state, op = state.detach(), torch.ops.torch_ext.causal_conv1d_update.default
    assert torch.autograd.gradcheck(
        lambda a, *b: op(a, state.clone(), *b, "silu"), (x, weight, bias)
    )
    x, weight, bias = (one.detach() for one in (x, weight, bias))
    torch.library.opcheck(op, (x, state.clone(), weight, bias, "silu"))
    twin, version = state.clone(), state._version
    compiled = torch.compile(causal_conv1d_update, fullgraph=True, dynamic=True)
    found, expected = compiled(x, twin, weight), causal_conv1d_update(x, state, weight)
    torch.testing.assert_close((found, twin), (expected, state))
    assert state._version > version


@pytest.mark.cuda
def test_decoding_replays():
    x, weight, bias, state = causal((3, 64, 1), 4, states=True).arguments("cuda").values()
    graph, twin = torch.cuda.CUDAGraph(), state.detach().clone()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            found = causal_conv1d_update(x, state, weight, bias, "silu")
        for _ in range(5):
            x.add_(1)
            graph.replay()
            expected = causal_conv1d_update(x, twin, weight, bias, "silu")
            assert torch.equal(found, expected) and torch.equal(state, twin)


@pytest.mark.parametrize("is_covered", [True, False])
def test_varlen_states(is_covered, device, monkeypatch):
    monkeypatch.setattr(causal_states, "covers", lambda _: is_covered)
    x = torch.arange(1.0, 9, device=device)[:, None] * torch.tensor([1, -1], device=device)
    bounds = torch.tensor([0, 1, 1, 3, 8], dtype=torch.int32, device=device)
    found = causal_conv1d_varlen_states(x, bounds, 3)
    assert found[:, 0].tolist() == [[0, 0, 1], [0, 0, 0], [0, 2, 3], [6, 7, 8]]
    assert torch.equal(found[:, 1], -found[:, 0])
    if is_covered:
        torch.library.opcheck(
            torch.ops.torch_ext.causal_conv1d_varlen_states.default, (x, bounds, 3)
        )
        compiled = torch.compile(causal_conv1d_varlen_states, fullgraph=True, dynamic=True)
        assert torch.equal(compiled(x, bounds, 3), found)
        assert not causal_conv1d_varlen_states(x, bounds + 2**30, 3).any()


@every_layout
@pytest.mark.parametrize("length", [2, 16])
def test_the_passes_without_autograd(length, layout, device):
    case = causal((2, 8, length), 4, states=True, lengths=(length - 1, 1, length))
    leaves = x, weight, bias, states = [
        *case.arguments(device, torch.float32, DENSE[layout]).values()
    ]
    seq_idx, final = case.seq_idx(device), torch.empty_like(states).detach()
    expected = causal_conv1d_fn(x, weight, bias, seq_idx, states, True, None, "silu")
    output = cpp_functions.causal_conv1d_fwd_function(x, weight, bias, seq_idx, states, final, True)
    torch.testing.assert_close((output, final), expected)

    dout, dfinal = map(torch.randn_like, expected)
    wider = DENSE[layout](torch.zeros(2, 16, length, device=device))
    found = cpp_functions.causal_conv1d_bwd_function(
        x, weight, bias, dout, seq_idx, states, dfinal, wider[:, 4:12], True, True
    )
    torch.testing.assert_close(tuple(found), torch.autograd.grad(expected, leaves, (dout, dfinal)))
    assert torch.equal(wider[:, 4:12], found[0]) and not (wider[:, :4].any() or wider[:, 12:].any())
    again = cpp_functions.causal_conv1d_update_function(
        x, states.detach(), weight, bias, True, None, None
    )
    torch.testing.assert_close(again[1], output[1])


def test_install_serves_other_libraries():
    program = """
import importlib.util, torch_ext
assert importlib.util.find_spec("causal_conv1d") is None
torch_ext.causal_conv1d.install(), torch_ext.causal_conv1d.install()
from causal_conv1d import causal_conv1d_fn, __version__
from causal_conv1d.causal_conv1d_interface import causal_conv1d_update
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from causal_conv1d.cpp_functions import causal_conv1d_bwd_function
print(causal_conv1d_fn is torch_ext.causal_conv1d.causal_conv1d_fn, __version__)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert printed.stdout == "True 1.7.0\n", printed.stderr
    assert "seq_idx" in inspect.signature(causal_conv1d_fn).parameters


def test_messages():
    x, weight, state = torch.zeros(2, 4, 6), torch.zeros(4, 3), torch.zeros(2, 4, 2)
    calls = [
        lambda: causal_conv1d_fn(x[0], weight),
        lambda: causal_conv1d_fn(x.long(), weight),
        lambda: causal_conv1d_fn(x, weight[:, None]),
        lambda: causal_conv1d_fn(x, weight.T),
        lambda: causal_conv1d_fn(x, weight, weight[0]),
        lambda: causal_conv1d_fn(x, weight, activation="relu"),
        lambda: causal_conv1d_fn(x, weight, seq_idx=x[:, 0]),
        lambda: causal_conv1d_fn(x, weight, seq_idx=x[:1, 0].int()),
        lambda: causal_conv1d_fn(x, weight, seq_idx=[0] * 6),
        lambda: causal_conv1d_fn(x, weight, initial_states=x),
        lambda: causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=x),
        lambda: causal_conv1d_update(x, state[..., :1], weight),
        lambda: causal_conv1d_update(x, state[:1], weight),
        lambda: causal_conv1d_update(x, state[:1], weight.clone().requires_grad_()),
        lambda: causal_conv1d_update(x, x, weight),
        lambda: causal_conv1d_update(x, state, weight, cache_seqlens=3),
        lambda: causal_conv1d_update(x, state, weight, conv_state_indices=torch.arange(3)),
        lambda: causal_conv1d_varlen_states(x, torch.arange(3), 2),
        lambda: causal_conv1d_varlen_states(x[0], torch.arange(3), -1),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
RuntimeError: torch_ext.causal_conv1d_fn: expected x of shape [batch, dim, seqlen], each below 2^29, got [4, 6]
RuntimeError: torch_ext.causal_conv1d_fn: expected x to be float16, bfloat16, float32 or float64, got int64
RuntimeError: torch_ext.causal_conv1d_fn: expected weight of shape [4, width], with a width from 1 to 2^29, got [4, 1, 3]
RuntimeError: torch_ext.causal_conv1d_fn: expected weight of shape [4, width], with a width from 1 to 2^29, got [3, 4]
RuntimeError: torch_ext.causal_conv1d_fn: expected bias of shape [4], got [3]
ValueError: torch_ext.causal_conv1d_fn: expected activation to be None, 'silu' or 'swish', got 'relu'
RuntimeError: torch_ext.causal_conv1d_fn: expected seq_idx to be int32, got float32
RuntimeError: torch_ext.causal_conv1d_fn: expected seq_idx of shape [2, 6], got [1, 6]
TypeError: torch_ext.causal_conv1d_fn: expected seq_idx to be a tensor, got list
RuntimeError: torch_ext.causal_conv1d_fn: expected initial_states of shape [2, 4, 2], got [2, 4, 6]
RuntimeError: torch_ext.causal_conv1d_fn: expected final_states_out of shape [2, 4, 2], got [2, 4, 6]
RuntimeError: torch_ext.causal_conv1d_update: expected conv_state to hold at least width - 1 = 2 tokens, got shape [2, 4, 1]
RuntimeError: torch_ext.causal_conv1d_update: expected conv_state of shape [2, 4, 2], got [1, 4, 2]
RuntimeError: torch_ext.causal_conv1d_update: expected conv_state of shape [2, 4, 2], got [1, 4, 2]
RuntimeError: torch_ext.causal_conv1d_update: expected conv_state to have memory of its own, got memory that overlaps x
TypeError: torch_ext.causal_conv1d_update: expected cache_seqlens to be a tensor, got int
RuntimeError: torch_ext.causal_conv1d_update: expected conv_state_indices of shape [2], got [3]
RuntimeError: torch_ext.causal_conv1d_varlen_states: expected x of shape [total_tokens, dim], each below 2^29, got [2, 4, 6]
RuntimeError: torch_ext.causal_conv1d_varlen_states: expected state_len from 0 to 2^29, got -1""",
    )
