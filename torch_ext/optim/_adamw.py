"""The two AdamW optimizers."""

import functools
from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from torch_ext._ops import adamw_shards, adamw_step
from torch_ext._ops.adamw_group import Group, Scaling
from torch_ext.optim import _settings, _state

_grad_of = attrgetter("grad")


class _Base(torch.optim.Optimizer):
    max_grad_norm: float | None
    grad_norm: Tensor | None = None
    _has_one_ranks_share = False

    @functools.cached_property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, a GradScaler sets `grad_scale` and `found_inf`, and leaves the rest to us."""
        return self.defaults.get("fused") is not False

    def _initialize(
        self, params: ParamsT, defaults: dict[str, Any], max_grad_norm: float | None, **extras: Any
    ) -> None:
        self._has_one_ranks_share = adamw_shards.is_within_zero_redundancy()
        _settings.check_max_grad_norm(max_grad_norm, self._has_one_ranks_share)
        self.max_grad_norm = max_grad_norm
        # Unless they are used, our own settings stay out of the groups and so of the state dict.
        defaults |= {name: value for name, value in extras.items() if value is not None}
        _settings.check(defaults)
        torch.optim.Optimizer.__init__(self, params, defaults)

    def _formula(self, group: dict[str, Any]) -> str:
        return "torch"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _settings.check(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # The step is one op already. Tracing it would gain nothing, and would compile again for each
    # learning rate.
    @_disable_dynamo
    def _update(self) -> None:
        if self._has_one_ranks_share:
            _settings.check_max_grad_norm(self.max_grad_norm, True)
        differentiable = self.defaults.get("differentiable", False)
        scaler = vars(self).get("grad_scale"), vars(self).get("found_inf")
        scaling = Scaling(*scaler, self.max_grad_norm)
        clipped = () if self.max_grad_norm is None else self.param_groups
        listed = [param for group in clipped for param in group["params"]]
        with torch.set_grad_enabled(differentiable):
            groups = self._groups_with_gradients()
            try:
                self.grad_norm = adamw_step.step(groups, scaling, differentiable, listed)
            except RuntimeError:
                # Looking at every counter first would slow every step.
                if not _state.convert_counters(self.state):
                    raise
                self.grad_norm = adamw_step.step(groups, scaling, differentiable, listed)

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch._C._autograd._profiler_enabled():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:  # stock would first fetch each gradient
            for param in group["params"]:
                param.grad = None

    def _groups_with_gradients(self) -> list[Group]:
        # A tensor's hash is Python, so states are taken in their own order wherever that fits.
        owners, all_states = list(self.state), list(self.state.values())
        groups, first, taken = [], 0, 0
        for settings in self.param_groups:
            params = settings["params"]
            grads, positions = list(map(_grad_of, params)), range(first, first + len(params))
            first += len(params)
            group = Group(settings, self._formula(settings), params, grads, params, positions)
            if type(None) in map(type, grads):
                group = group.select([grad is not None for grad in grads])
            own = slice(taken, taken := taken + len(group.params))
            in_order = taken <= len(owners) and all(map(is_, owners[own], group.params))
            if states := all_states[own] if in_order else [self.state[p] for p in group.params]:
                _state.complete(settings, group.params, states)
                groups.append(group._replace(states=states))
        return groups

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_state.place_counters, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch would round all state to its parameter's dtype. These hooks, inside any of the
        # user's, carry it past that.
        loader = _state.Loader()
        with (
            self.register_load_state_dict_pre_hook(loader.take),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}


class AdamW(_Base, torch.optim.AdamW):  # type: ignore[override]
    """`torch.optim.AdamW`, with its arguments, results and state dict.

    `foreach` and `capturable` are only recorded: the step is always one op, and capturable.

    Args:
        fused: if False, a GradScaler unscales the gradients and skips steps itself.
        max_grad_norm: clips by the norm of all gradients together, and leaves that norm in
            `grad_norm`. The gradients themselves are not changed.
        compensation: "kahan" or "stochastic", to keep updates that 16 bits would round away.
        state_dtype: of the moments, if not the parameter's.
        seed: of the noise that `compensation` rounds with; 0 if not given.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        compensation: str | None = None,
        state_dtype: torch.dtype | None = None,
        seed: int | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        extras = {"compensation": compensation, "state_dtype": state_dtype, "seed": seed}
        self._initialize(params, defaults, max_grad_norm, **extras)


class TransformersAdamW(_Base):
    """The `AdamW` that Hugging Face transformers had until 4.50, with its arguments and state.

    It adds `eps` before the bias correction and decays a parameter after moving it. The keywords
    are those of `torch_ext.optim.AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        max_grad_norm: float | None = None,
        compensation: str | None = None,
        state_dtype: torch.dtype | None = None,
        seed: int | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
        }
        extras = {"compensation": compensation, "state_dtype": state_dtype, "seed": seed}
        self._initialize(params, defaults, max_grad_norm, **extras, fused=fused)

    def _formula(self, group: dict[str, Any]) -> str:
        return "transformers" if group["correct_bias"] else "transformers_uncorrected"
