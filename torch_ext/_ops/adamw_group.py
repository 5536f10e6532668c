"""What an AdamW step is given, and that step in stock operators."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Positions are the kernel op's codes.
FORMULAS = ("torch", "transformers", "transformers_uncorrected")
COMPENSATIONS = (None, "stochastic", "kahan")


class Group(NamedTuple):
    """Parameters that have gradients and share hyperparameters."""

    settings: Mapping[str, Any]  # with the keys of an optimizer's parameter group
    formula: str
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[Mapping[str, Tensor]]
    positions: Sequence[int]  # in the optimizer; each has a stream of noise of its own

    def select(self, chosen: Sequence[bool]) -> "Group":
        columns: list[Any] = [list(itertools.compress(column, chosen)) for column in self[2:]]
        return Group(self.settings, self.formula, *columns)


class Scaling(NamedTuple):
    """What all groups share. The first two are a GradScaler's."""

    grad_scale: Tensor | None
    found_inf: Tensor | None
    max_grad_norm: float | None


def has_residual(settings: Mapping[str, Any], param: Tensor) -> bool:
    return settings.get("compensation") == "kahan" and param.dtype.itemsize == 2


def expect_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"torch_ext.adamw: expected {name} to be one of {listed}, got {value!r}")


def stock_check(group: Group) -> None:
    if (compensation := group.settings.get("compensation")) is not None:
        raise RuntimeError(
            "torch_ext.adamw: expected no compensation in a differentiable step or on a device "
            f"that our kernels do not cover, got {compensation!r}"
        )
    for param, grad, state in zip(group.params, group.grads, group.states, strict=True):
        for name, tensor in {"grad": grad, **state}.items():
            if name != "step" and isinstance(tensor, Tensor) and tensor.shape != param.shape:
                raise RuntimeError(
                    f"torch_ext.adamw: expected {name} of shape {list(param.shape)}, "
                    f"got {list(tensor.shape)}"
                )
        if torch.is_grad_enabled() and param.is_leaf and param.requires_grad:
            raise RuntimeError(
                "torch_ext.adamw: expected torch.no_grad() around a step that changes a leaf which "
                "requires a gradient, got gradient mode"
            )


def stock_norm(groups: Sequence[Group], scaling: Scaling, dtype: torch.dtype) -> Tensor:
    norms = [torch.linalg.vector_norm(grad.to(dtype)) for group in groups for grad in group.grads]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return norm if scaling.grad_scale is None else norm / scaling.grad_scale.to(norm).reshape(())


def stock_update(group: Group, scaling: Scaling, norm: Tensor | None) -> None:
    """For devices that our kernels do not cover, and for differentiating through a step."""
    for param, grad, state in zip(group.params, group.grads, group.states, strict=True):
        grad = grad.to(torch.promote_types(param.dtype, torch.float32))
        if scaling.grad_scale is not None:
            grad = grad / _beside(scaling.grad_scale, grad)
        if norm is not None and scaling.max_grad_norm != torch.inf:
            grad = grad * (scaling.max_grad_norm / (_beside(norm, grad) + 1e-6)).clamp(max=1)
        grad = -grad if group.settings.get("maximize") else grad
        old = {**state, "param": param}
        for name, value in _next_values(group, old, grad).items():
            if scaling.found_inf is not None:
                value = torch.where(_beside(scaling.found_inf, grad) != 0, old[name], value)
            old[name].copy_(value)


def _beside(number: Any, tensor: Tensor) -> Any:
    return number.to(tensor).reshape(()) if isinstance(number, Tensor) else number


def _next_values(group: Group, old: Mapping[str, Tensor], grad: Tensor) -> dict[str, Tensor]:
    def copy_of(name: str) -> Tensor:
        return old[name].to(grad.dtype, copy=True)  # autograd may save it, and the old one changes

    def correction(beta: Any) -> Tensor:
        """1 - beta ** step, which in fp32 would lose four digits."""
        logarithm = torch.as_tensor(beta, dtype=torch.float64).log()
        return -torch.expm1(new["step"] * _beside(logarithm, grad))

    settings = group.settings
    lr, beta1, beta2 = (_beside(number, grad) for number in (settings["lr"], *settings["betas"]))
    new = {"step": old["step"] + 1}
    mean = new["exp_avg"] = copy_of("exp_avg") * beta1 + grad * (1 - beta1)
    square = new["exp_avg_sq"] = copy_of("exp_avg_sq") * beta2 + grad.square() * (1 - beta2)
    if settings.get("amsgrad"):
        square = new["max_exp_avg_sq"] = torch.maximum(copy_of("max_exp_avg_sq"), square)
    first, second = map(correction, settings["betas"])
    kept, eps = 1 - lr * settings["weight_decay"], settings["eps"]
    if group.formula == "torch":
        new["param"] = copy_of("param") * kept - lr / first * mean / (
            (square / second).sqrt() + eps
        )
    else:
        size = lr * second.sqrt() / first if group.formula == "transformers" else lr
        new["param"] = (copy_of("param") - size * mean / (square.sqrt() + eps)) * kept
    return new
