"""transformers passes only the keywords that a signature names, so each is named."""

from typing import Any

from torch import Tensor

from torch_ext._ops import causal, causal_states, dispatch
from torch_ext._ops.run import call


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """A depthwise convolution in which each token reads itself and those before it.

    Args:
        x: (batch, dim, seqlen), with any strides. The result has its dtype and memory format.
        weight, bias: (dim, width) and (dim,), in any floating dtype.
        seq_idx: (batch, seqlen), int32 or int64. A tap counts only if its token has the output's
            index. A negative index is padding, and gives 0.
        initial_states: (batch, dim, width - 1): the tokens before the first, oldest first.
        return_final_states: returns the output and the next call's `initial_states`.
        final_states_out: receives those.
        activation: None, "silu" or "swish".
    """
    step = causal.Causal(weight, bias, seq_idx, initial_states, activation)
    dispatch.expect_tensors(step.name, x=x)
    output = call(x, step)
    if not return_final_states:
        return output
    states = causal.final_states(x, weight.size(1), seq_idx, initial_states)
    if final_states_out is None:
        return output, states
    dispatch.expect_tensors(step.name, final_states_out=final_states_out)
    dispatch.expect_out(step.name, final_states_out, states.shape, states, "final_states_out")
    return output, final_states_out.copy_(states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_fn` of one or a few new tokens, which it also puts into `conv_state`.

    Args:
        x: (batch, dim) or (batch, dim, seqlen).
        conv_state: (batch, dim, state_len), with `state_len >= width - 1` and the oldest token
            first. For autograd it is a constant.
        cache_seqlens: (batch,). Makes each state a ring, whose next place is this modulo its size.
        conv_state_indices: (batch,): each sequence's row of `conv_state`, all different. A sequence
            whose index is negative or beyond the last row is skipped, and gives 0.
    """
    op, arguments = (
        "causal_conv1d_update",
        (x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices),
    )
    dispatch.expect_tensors_or_none(
        op, bias=bias, cache_seqlens=cache_seqlens, conv_state_indices=conv_state_indices
    )
    if dispatch.is_traced(x, conv_state, weight, bias):
        return dispatch.call_op(op, None, *arguments)
    return causal_states.update(*arguments)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Each sequence's last tokens, after zeros if it has too few. It is not differentiable.

    Args:
        x: (total_tokens, dim): the sequences end to end.
        cu_seqlens: (batch + 1,): where each begins, and then where the last ends.

    Returns:
        (batch, dim, state_len)
    """
    op = "causal_conv1d_varlen_states"
    dispatch.expect_tensors(op, x=x, cu_seqlens=cu_seqlens)
    return dispatch.call_op(op, None, x, cu_seqlens, state_len)
