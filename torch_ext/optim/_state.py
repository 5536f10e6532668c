"""Makes, saves and loads the tensors that AdamW keeps for each parameter."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.adamw_group import has_residual

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def _moment_dtype(settings: Mapping[str, Any], param: Tensor, held: Tensor | None) -> torch.dtype:
    """`held` is a moment that exists already. One in fp32 is narrowed only on request."""
    if param.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return param.dtype
    is_wide = held is not None and held.dtype is torch.float32
    return settings.get("state_dtype") or (torch.float32 if is_wide else param.dtype)


def complete(
    settings: Mapping[str, Any], params: Sequence[Tensor], states: Sequence[dict[str, Any]]
) -> None:
    """Adds the zeros that a first step needs, or the first after an option was turned on."""
    names = {"step", *_MOMENTS[: 2 + bool(settings.get("amsgrad"))]}
    if len(names) == 3 and settings.get("compensation") != "kahan" and min(map(len, states)) >= 3:
        return
    for param, state in zip(params, states, strict=True):
        missing = (names | {"residual"} if has_residual(settings, param) else names) - state.keys()
        if not missing:
            continue
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "torch_ext.adamw: expected one step before a CUDA graph is captured, got a "
                "parameter without state, which every replay would reset"
            )
        dtype = (
            state["exp_avg"].dtype if "exp_avg" in state else _moment_dtype(settings, param, None)
        )
        if "step" in missing:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        for name in (*_MOMENTS, "residual"):
            if name in missing:
                state[name] = torch.zeros_like(param, dtype=dtype if name in _MOMENTS else None)


def convert_counters(states: Mapping[Tensor, dict[str, Any]]) -> bool:
    """Makes fp32 tensors of counters that were assigned, not loaded. False if there were none."""
    converts = False
    for param, state in states.items():
        step: Any = state.get("step")
        is_tensor = isinstance(step, Tensor) and step.numel() == 1
        if isinstance(step, Real) or (
            is_tensor and (step.dtype, step.device) != (torch.float32, param.device)
        ):
            state["step"], converts = _counter(step, param), True
    return converts


def place_counters(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Saves counters where stock keeps them: from a GPU, its step would wait for each of them."""
    states = state_dict["state"]
    for group in state_dict["param_groups"]:
        for key in () if group.get("fused") or group.get("capturable") else group["params"]:
            if "step" in states.get(key, ()) and not states[key]["step"].is_meta:
                states[key] = states[key] | {"step": states[key]["step"].cpu()}


class Loader:
    """Checks and converts a state dict before PyTorch loads it, and installs it afterwards."""

    def __init__(self) -> None:
        self._states: dict[Tensor, dict[str, Any]] = {}

    def take(self, optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved_groups, others = state_dict["param_groups"], dict(state_dict["state"])
        own_sizes, saved_sizes = (
            [len(group["params"]) for group in groups]
            for groups in (optimizer.param_groups, saved_groups)
        )
        if own_sizes != saved_sizes:
            raise ValueError(
                f"torch_ext.adamw: expected a state dict with groups of {own_sizes} parameters, "
                f"got {saved_sizes}"
            )
        groups = []
        for own, saved in zip(optimizer.param_groups, saved_groups, strict=True):
            groups.append(own | saved)  # a stock checkpoint leaves our settings as they are
            for param, key in zip(own["params"], saved["params"], strict=True):
                if state := others.pop(key, None):
                    self._states[param] = _convert(groups[-1], param, key, state)
        return state_dict | {"state": others, "param_groups": groups}

    def install(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.update(self._states)


def _convert(
    settings: Mapping[str, Any], param: Tensor, key: object, saved: Mapping[str, Any]
) -> dict[str, Any]:
    for name in ("step", "exp_avg", "exp_avg_sq"):
        if name not in saved:
            raise ValueError(
                f"torch_ext.adamw: expected {name} in the state of parameter {key}, "
                f"got {list(saved)}"
            )
    state = dict(saved)
    for name in saved.keys() & {*_MOMENTS, "residual"}:
        got = list(saved[name].shape) if isinstance(saved[name], Tensor) else saved[name]
        if got != list(param.shape):
            raise ValueError(
                f"torch_ext.adamw: expected {name} of parameter {key} of shape "
                f"{list(param.shape)}, got {got}"
            )
        dtype = _moment_dtype(settings, param, saved["exp_avg_sq"]) if name in _MOMENTS else None
        state[name] = torch.empty_like(param, dtype=dtype).copy_(saved[name].detach())
    state["step"] = _counter(saved["step"], param)
    return state


def _counter(value: Any, param: Tensor) -> Tensor:
    return torch.as_tensor(value).detach().reshape(()).to(param.device, torch.float32, copy=True)
