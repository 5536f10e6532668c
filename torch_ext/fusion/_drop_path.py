"""Knowing a drop-path layer, which each library writes in a way of its own, by what it does."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_NAME = re.compile(r"(DropPath|StochasticDepth)$")


def drop_path(layer: Module, input: Tensor) -> Tensor:
    """Stands for its call in a graph."""
    return layer.forward(input)  # type: ignore[no-any-return]


def may_be_drop_path(layer: Module) -> bool:
    """Trying a layer out runs its code, so it must first say that it is one, and have no state."""
    is_bare = not (layer._modules or layer._parameters or layer._buffers)
    return is_bare and _NAME.search(type(layer).__name__) is not None


def settings_of(layer: Module) -> list[object]:
    """Of a rate, which may follow a schedule, only whether it is zero."""
    values = vars(layer).values()
    plain = (one for one in values if type(one) in (bool, int, float, str, type(None)))
    return [one != 0 if type(one) is float else one for one in plain]


def try_out(layer: Any) -> bool | None:
    """True if it scales each sample by a factor that ones would get too. False if it returns its
    input, and None if it does anything else."""
    outcomes, settings = set(), dict(vars(layer))
    with torch.random.fork_rng(devices=()), torch.no_grad(), torch.device("cpu"):
        for shape in (64, 2, 3, 2), (64, 3, 2), (64, 2):
            input, state = torch.rand(shape, dtype=torch.float64) + 1, torch.get_rng_state()
            try:
                output, after = layer.forward(input), torch.get_rng_state()
                torch.set_rng_state(state)
                factors = layer.forward(input.new_ones((64, *[1] * (len(shape) - 1))))
                is_scaled = torch.allclose(output, input * factors)
            except Exception:
                return None
            is_scaled = is_scaled and torch.equal(after, torch.get_rng_state())
            outcomes.add(output is not input if is_scaled else None)
    is_changed = any(vars(layer).get(name) is not value for name, value in settings.items())
    vars(layer).update(settings)
    return outcomes.pop() if len(outcomes) == 1 and not is_changed else None
