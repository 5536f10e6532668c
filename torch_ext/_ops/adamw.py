"""AdamW as an operator over lists of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops import adamw_step, dispatch
from torch_ext._ops.adamw_group import FORMULAS, Group, Scaling, expect_one_of, has_residual

_LISTS = "params", "grads", "exp_avgs", "exp_avg_sqs", "steps", "max_exp_avg_sqs", "residuals"


def adamw_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor] = (),
    residuals: Sequence[Tensor] = (),
    *,
    lr: float | Tensor = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    maximize: bool = False,
    formula: str = "torch",
    compensation: str | None = None,
    seed: int = 0,
    max_grad_norm: float | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Takes one step in place, as `torch_ext.optim.AdamW` does. Only `grads` stay as they are.

    Args:
        steps: fp32 scalars that count the steps so far, each on its parameter's device.
        max_exp_avg_sqs: one for each parameter turns amsgrad on.
        residuals: for `compensation="kahan"`, one for each 16-bit parameter.
        formula: "torch", "transformers" or "transformers_uncorrected".
        grad_scale: divides the gradients.
        found_inf: unless it holds zero, nothing changes.
    """
    lists = params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs, residuals
    torch.ops.torch_ext.adamw_(
        *map(list, lists),
        lr if isinstance(lr, Tensor) else None,
        grad_scale,
        found_inf,
        lr=0.0 if isinstance(lr, Tensor) else lr,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        maximize=maximize,
        formula=formula,
        compensation=compensation,
        seed=seed,
        max_grad_norm=max_grad_norm,
    )


def _step_in_place(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    residuals: list[Tensor],
    tensor_lr: Tensor | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    formula: str = "torch",
    max_grad_norm: float | None = None,
    **others: Any,
) -> None:
    expect_one_of("formula", formula, FORMULAS)
    settings = {"eps": 1e-8, "weight_decay": 1e-2, **others, "amsgrad": bool(max_exp_avg_sqs)}
    settings.update(lr=lr if tensor_lr is None else tensor_lr, betas=(beta1, beta2))
    states: list[dict[str, Tensor]] = [{} for _ in params]
    compensated = [s for s, p in zip(states, params, strict=True) if has_residual(settings, p)]
    for name, tensors, owners in (
        ("grad", grads, states),
        ("exp_avg", exp_avgs, states),
        ("exp_avg_sq", exp_avg_sqs, states),
        ("step", steps, states),
        ("max_exp_avg_sq", max_exp_avg_sqs, states if max_exp_avg_sqs else []),
        ("residual", residuals, compensated),
    ):
        if len(tensors) != len(owners):
            raise RuntimeError(
                f"torch_ext.adamw: expected {len(owners)} tensors in {name}s, got {len(tensors)}"
            )
        for state, tensor in zip(owners, tensors, strict=True):
            state[name] = tensor
    inputs = *params, *grads, *exp_avgs, *exp_avg_sqs, *max_exp_avg_sqs, tensor_lr
    tensors = [t for t in (*inputs, *steps, grad_scale, found_inf) if t is not None]
    if any(tensor.is_meta for tensor in tensors):
        dispatch.expect_one_device("adamw", tensors)
    adamw_step.step(
        [Group(settings, formula, params, grads, states, range(len(params)))],
        Scaling(grad_scale, found_inf, max_grad_norm),
        differentiable=dispatch.needs_gradient(*inputs),
    )
    written = *exp_avgs, *exp_avg_sqs, *steps, *max_exp_avg_sqs, *residuals
    torch.autograd.graph.increment_version(written)


def _step_on_copies(*arguments: Any, **keywords: Any) -> tuple[list[Tensor], ...]:
    params, grads, *state = arguments[: len(_LISTS)]
    copies = [[tensor.clone() for tensor in tensors] for tensors in (params, *state)]
    others: list[Any] = [*copies[1:], *arguments[len(_LISTS) :]]
    _step_in_place(copies[0], grads, *others, **keywords)
    return tuple(copies)


def _define_ops() -> None:
    others = (
        "Tensor? tensor_lr=None, Tensor? grad_scale=None, Tensor? found_inf=None, *, "
        "float lr=0.001, float beta1=0.9, float beta2=0.999, float eps=1e-08, "
        'float weight_decay=0.01, bool maximize=False, str formula="torch", '
        "str? compensation=None, int seed=0, float? max_grad_norm=None"
    )
    written = ", ".join(
        f"Tensor[] {name}" if name == "grads" else f"Tensor({alias}!)[] {name}"
        for alias, name in zip("abcdefg", _LISTS, strict=True)
    )
    read = ", ".join(f"Tensor[] {name}" for name in _LISTS)
    results = ", ".join(f"Tensor[] next_{name}" for name in _LISTS if name != "grads")
    dispatch.define_composite_op(f"adamw_({written}, {others}) -> ()", _step_in_place)
    dispatch.define_composite_op(f"adamw({read}, {others}) -> ({results})", _step_on_copies)


_define_ops()
