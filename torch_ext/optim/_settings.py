"""Checks of an optimizer's hyperparameters."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ext._ops.adamw_group import COMPENSATIONS, expect_one_of

_STATE_DTYPES = None, torch.float32, torch.bfloat16, torch.float16


def _reject(expected: str, got: object) -> NoReturn:
    raise ValueError(f"torch_ext.adamw: expected {expected}, got {got!r}")


def _check_range(name: str, value: Any, bound: float) -> None:
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    if not (is_number and 0 <= value < bound):
        _reject(f"{name} to be one number in [0, {bound})", value)


def check(settings: Mapping[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        _check_range(name, settings[name], math.inf)
    betas = settings["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        _reject("two betas", betas)
    for index, beta in enumerate(betas):
        _check_range(f"betas[{index}]", beta, 1)
    expect_one_of("compensation", settings.get("compensation"), COMPENSATIONS)
    expect_one_of("state_dtype", settings.get("state_dtype"), _STATE_DTYPES)
    if not isinstance(settings.get("seed", 0), int):
        _reject("seed to be an integer", settings["seed"])
    if "max_grad_norm" in settings:
        _reject("max_grad_norm for the whole optimizer", "one for a parameter group")


def check_max_grad_norm(value: Any, has_one_ranks_share: bool) -> None:
    if value is not None and has_one_ranks_share:
        raise ValueError(
            "torch_ext.adamw: expected no max_grad_norm under ZeroRedundancyOptimizer, which shows "
            f"each rank only its own parameters, got {value!r}; call "
            "torch.nn.utils.clip_grad_norm_(model.parameters(), ...) before each step"
        )
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        _reject("max_grad_norm to be None or a positive number", value)
