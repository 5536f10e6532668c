"""The tokens that a causal convolution keeps between calls: collecting them, and decoding."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import dispatch, layout
from torch_ext._ops.causal import Causal, has_silu
from torch_ext._ops.run import run

_UPDATE, _ENDINGS = "causal_conv1d_update", "causal_conv1d_varlen_states"


class _Rows(NamedTuple):
    """Of the states, one for each sequence."""

    indices: Tensor  # each within the states
    exist: Tensor


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    dispatch.expect_tensors(_UPDATE, x=x, conv_state=conv_state, weight=weight)
    others = has_silu(_UPDATE, activation), cache_seqlens, conv_state_indices
    is_covered = covers(x) and not dispatch.in_func_transform()
    if is_covered and not dispatch.needs_gradient(x, weight, bias):
        output: Tensor = _update(x, conv_state, weight, bias, *others)
        torch.autograd.graph.increment_version(conv_state)
        return output

    # Autograd needs the earlier tokens as they are now.
    tokens = x[..., None] if x.dim() == 2 else x
    if is_covered:  # with no token, it only checks the arguments
        _update(tokens[..., :0] if tokens.dim() == 3 else x, conv_state, weight, bias, *others)
    rows = _rows_of(len(x), conv_state, conv_state_indices)
    own = conv_state.detach()[rows.indices]
    earlier = _places(own, cache_seqlens, 1 - weight.size(1), 0)
    output = run(tokens, (Causal(weight, bias, None, own.gather(2, earlier), activation),))
    with torch.no_grad():
        if is_covered:
            update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
        else:
            conv_state[rows.indices[rows.exist]] = _advanced(own, tokens, cache_seqlens)[rows.exist]
    return output.where(rows.exist[:, None, None], 0).view(x.shape)


def _rows_of(batch: int, states: Tensor, given: Tensor | None) -> _Rows:
    indices = torch.arange(batch, device=states.device) if given is None else given
    return _Rows(indices.clamp(0, len(states) - 1), (indices >= 0) & (indices < len(states)))


def _places(states: Tensor, positions: Tensor | None, first: int, end: int) -> Tensor:
    """Of tokens that are counted from the next one. Without positions, that is the first place."""
    places = torch.arange(first, end, device=states.device)
    places = places if positions is None else places + positions[:, None, None]
    return (places % max(states.size(2), 1)).expand(*states.shape[:2], -1)


def _advanced(states: Tensor, tokens: Tensor, positions: Tensor | None) -> Tensor:
    tokens, length = tokens.to(states), tokens.size(2)
    if positions is None:
        return torch.cat([states, tokens], 2)[..., length:]
    first = max(length - states.size(2), 0)
    return states.scatter(2, _places(states, positions, first, length), tokens[..., first:])


def endings(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    dispatch.expect_tensors(_ENDINGS, x=x, cu_seqlens=cu_seqlens)
    if covers(x):
        states: Tensor = _endings(x, cu_seqlens, state_len)
        return states
    places = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    exists = places >= cu_seqlens[:-1, None]
    return x.detach()[places.clamp(min=0)].where(exists[..., None], 0).transpose(1, 2)


def _fake_endings(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    torch._check(
        x.dim() == 2 and cu_seqlens.dim() == 1,
        lambda: (
            f"torch_ext.{_ENDINGS}: expected x of shape [total_tokens, dim] and cu_seqlens of "
            f"shape [batch + 1], got {list(x.shape)} and {list(cu_seqlens.shape)}"
        ),
    )
    return layout.empty_in_format(x, (len(cu_seqlens) - 1, x.size(1), state_len), True)


dispatch.define_composite_op(
    f"{_UPDATE}(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias=None, "
    "str? activation=None, Tensor? cache_seqlens=None, Tensor? conv_state_indices=None) -> Tensor",
    update,
)
dispatch.define_composite_op(
    f"{_ENDINGS}(Tensor x, Tensor cu_seqlens, int state_len) -> Tensor", endings
)
_update = dispatch.kernel_op(
    _UPDATE, "_causal_update", lambda x, *_: layout.empty_in_format_of(x, x.shape)
)
_endings = dispatch.kernel_op(_ENDINGS, "_causal_endings", _fake_endings)
