"""The passes without autograd, for libraries such as mamba_ssm that have their own Function."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext._ops import causal, layout
from torch_ext.causal_conv1d._interface import causal_conv1d_fn, causal_conv1d_update

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update_function",
]


class _Gradients(NamedTuple):
    dx: Tensor
    dweight: Tensor
    dbias: Tensor | None
    dinitial_states: Tensor | None


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """`causal_conv1d_fn`, which fills `final_states_out` if that is given."""
    has_final, activation = final_states_out is not None, "silu" if silu_activation else None
    result = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, has_final, final_states_out, activation
    )
    output: Tensor = result[0] if has_final else result
    return output


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> _Gradients:
    """The gradients of x, weight, bias and `initial_states`. The first goes into `dx` if given."""
    step = causal.Causal(weight, bias, seq_idx, initial_states)
    step.cast(step.check(x))
    expected = [*x.shape[:2], weight.size(-1) - 1]
    if dfinal_states is not None and list(dfinal_states.shape) != expected:
        got = list(dfinal_states.shape)
        raise RuntimeError(
            f"torch_ext.{step.name}: expected dfinal_states of shape {expected}, got {got}"
        )
    dx = layout.empty_in_format_of(x, x.shape) if dx is None else dx
    arguments = x, step.weight, step.bias, seq_idx, step.initial_states, bool(silu_activation)
    dweight, dbias, dinitial = causal.backward(
        *arguments, dout, dx, True, bool(return_dinitial_states)
    )
    torch.autograd.graph.increment_version(dx)
    if dfinal_states is not None:
        passed = causal.of_last_sequence(dfinal_states, seq_idx)
        older = max(passed.size(2) - x.size(2), 0)  # than x
        dx[..., x.size(2) - passed.size(2) + older :] += passed[..., older:]
        if dinitial is not None:
            dinitial[..., x.size(2) :] += passed[..., :older]
    return _Gradients(dx, dweight.to(weight), None if bias is None else dbias.to(bias), dinitial)


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """`causal_conv1d_update`."""
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )
