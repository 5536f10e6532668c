"""cuDNN-frontend's differentiable operators."""

from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext.causal_conv1d import causal_conv1d_fn

__all__ = ["causal_conv1d"]


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "identity"
) -> Tensor:
    """Of x as (B, D, L) and a weight of (D, K). `activation` is "identity" or "silu"."""
    if activation not in ("identity", "silu"):
        raise ValueError(
            "torch_ext.graph.ops.causal_conv1d: expected activation to be 'identity' or 'silu', "
            f"got {activation!r}"
        )
    dispatch.expect_tensors("graph.ops.causal_conv1d", x=x, weight=weight)
    if activation == "silu" and weight.itemsize == 2 and dispatch.needs_gradient(x, weight):
        weight = weight.float()  # which picks the kernels whose backward, like cuDNN's, rounds once
    output: Tensor = causal_conv1d_fn(
        x, weight, bias, activation=None if activation == "identity" else activation
    )  # type: ignore[assignment,unused-ignore]
    return output
