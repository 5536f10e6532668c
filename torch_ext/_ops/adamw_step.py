"""Takes an AdamW step over any mix of parameters: devices, complex numbers and shards."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import adamw_group, adamw_shards, dispatch
from torch_ext._ops.adamw_group import COMPENSATIONS, FORMULAS, Group, Scaling
from torch_ext._ops.adamw_shards import Place, local


def step(
    groups: Sequence[Group],
    scaling: Scaling,
    differentiable: bool = False,
    listed: Sequence[Tensor] = (),
) -> Tensor | None:
    """Updates every parameter, or raises and updates none. Returns the norm if it clips.

    `listed` also has the parameters without a gradient here, whose other shards may have one.
    """
    params: list[Tensor] = []
    for group in groups:
        params += group.params
    listed = listed or params
    spans_ranks = scaling.max_grad_norm is not None and adamw_shards.has_flat_shards(listed)
    if not (params or spans_ranks):
        return None
    first = (params or listed)[0]
    norm_dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
    has_dtensors = any(map(adamw_shards.is_dtensor, set(map(type, params))))
    if differentiable or spans_ranks or has_dtensors or not covers(first):
        places = _split_by_place(groups, scaling, listed if spans_ranks else ())
        norm = _step_in_places(places, scaling, norm_dtype, differentiable)
    else:
        # The op looks at every tensor before it writes, and in a fraction of Python's time.
        norm = None if scaling.max_grad_norm is None else first.new_empty((), dtype=norm_dtype)
        try:
            _run_kernels(groups, scaling, norm, measures=True, updates=True)
        except RuntimeError:
            _expect_dense_gradients(groups)
            if all(param.device == first.device and not param.is_complex() for param in params):
                raise
            norm = _step_in_places(_split_by_place(groups, scaling), scaling, norm_dtype, False)
    torch.autograd.graph.increment_version(params)
    return norm


def group_records(
    settings: Mapping[str, Any], formula: str, size: int, scalars: list[Any], held_in: type = Tensor
) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """GroupNumbers and GroupOptions of csrc/adamw/op.cpp. Settings that are `held_in` memory are
    appended to `scalars`."""
    numbers = []
    options = [size, FORMULAS.index(formula), COMPENSATIONS.index(settings.get("compensation"))]
    options += bool(settings.get("amsgrad")), bool(settings.get("maximize"))
    for value in (settings["lr"], *settings["betas"]):
        is_held = isinstance(value, held_in)
        options.append(len(scalars) if is_held else -1)
        numbers.append(0.0 if is_held else value)
        scalars += [value] * is_held
    return (*numbers, settings["eps"], settings["weight_decay"]), tuple(options)


def _expect_dense_gradients(groups: Sequence[Group]) -> None:
    for layout in {grad.layout for group in groups for grad in group.grads} - {torch.strided}:
        raise RuntimeError(
            f"torch_ext.adamw: expected dense gradients, got a {layout} one"
        ) from None


def _run_kernels(
    groups: Sequence[Group],
    scaling: Scaling,
    norm: Tensor | None = None,
    *,
    measures: bool = False,
    updates: bool = False,
) -> None:
    """For plain tensors on one device. Unless it measures or updates, it only checks them."""
    params: list[Tensor] = []
    grads: list[Tensor] = []
    names = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "residual", "step"
    state: dict[str, list[Tensor]] = {name: [] for name in names}
    seeds: list[int] = []
    scalars: list[Tensor] = []
    numbers: list[float] = []
    options: list[int] = []
    for settings, formula, own_params, own_grads, states, positions in groups:
        params += own_params
        grads += own_grads
        amsgrad, compensation = bool(settings.get("amsgrad")), settings.get("compensation")
        for name in ("exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq")[: 3 + amsgrad]:
            state[name] += map(itemgetter(name), states)
        if compensation is not None:
            adamw_group.expect_one_of("compensation", compensation, COMPENSATIONS)
            first_seed = settings.get("seed", 0) * 0x9E3779B97F4A7C15 % 2**62
            seeds += [first_seed + position for position in positions]
        if compensation == "kahan":
            pairs = zip(own_params, states, strict=True)
            state["residual"] += [
                own["residual"] for param, own in pairs if adamw_group.has_residual(settings, param)
            ]

        own_numbers, own_options = group_records(settings, formula, len(own_params), scalars)
        numbers += own_numbers
        options += own_options

    device = params[0].device
    _kernel_op(
        params,
        grads,
        *state.values(),
        seeds,
        [value if value.is_cpu else value.to(device) for value in scalars],
        numbers,
        options,
        *(None if value is None else local(value).to(device) for value in scaling[:2]),
        norm,
        scaling.max_grad_norm or 0.0,
        measures,
        updates,
    )


def _step_in_places(
    places: Mapping[Place, list[Group]],
    scaling: Scaling,
    norm_dtype: torch.dtype,
    differentiable: bool,
) -> Tensor | None:
    """Checks every place, then measures every place, and only then updates any."""
    is_ours = {
        place: bool(parts) and not differentiable and covers(parts[0].params[0])
        for place, parts in places.items()
    }
    for place, parts in places.items():
        if not is_ours[place]:
            for group in parts:
                adamw_group.stock_check(group)
        elif len(places) > 1 and scaling.max_grad_norm is None:  # measuring checks as well
            _run_kernels(parts, scaling)

    norm = None
    for place, parts in places.items() if scaling.max_grad_norm is not None else ():
        share = torch.zeros((), dtype=norm_dtype, device=place.device)
        if is_ours[place]:
            _run_kernels(parts, scaling, share, measures=True)
        elif parts:
            share = adamw_group.stock_norm(parts, scaling, norm_dtype)
        share = adamw_shards.norm_over_ranks(share, place)
        norm = share if norm is None else torch.hypot(norm, share.to(norm.device))

    for place, parts in places.items():
        if is_ours[place]:
            _run_kernels(
                parts, scaling, None if norm is None else norm.to(place.device), updates=True
            )
        else:
            for group in parts:
                adamw_group.stock_update(group, scaling, norm)
    return norm


def _split_by_place(
    groups: Sequence[Group], scaling: Scaling, listed: Sequence[Tensor] = ()
) -> dict[Place, list[Group]]:
    """Groups of local, real tensors, in an order that is the same on every rank."""
    _expect_dense_gradients(groups)
    clips = scaling.max_grad_norm is not None
    places: dict[Place, list[Group]] = {adamw_shards.place_of(one, clips): [] for one in listed}
    for group in groups:
        own_places = [adamw_shards.place_of(param, clips) for param in group.params]
        here = group._replace(
            params=[local(param) for param in group.params],
            grads=list(map(adamw_shards.local_gradient, group.params, group.grads)),
            states=[{name: local(value) for name, value in own.items()} for own in group.states],
        )
        for place in dict.fromkeys(own_places):
            places.setdefault(place, []).append(here.select([own == place for own in own_places]))
    return places


def _fake(*arguments: Any) -> None:
    dispatch.expect_one_device("adamw", [tensor for tensors in arguments[:7] for tensor in tensors])


_kernel_op = dispatch.kernel_op("adamw", "_adamw_step", _fake)
