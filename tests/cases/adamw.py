"""Parameters, gradients and references that the optimizer tests share."""

import math

import torch

from tests.checks import assert_close, noise

SHAPES = [(5, 7), (), (4096,), (3, 4, 5, 6), (1,), (9001,)]


class TransformersByDefinition(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, correct_bias=True
    ):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"correct_bias": correct_bias})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (b1, b2) = group["lr"], group["betas"]
            for p in group["params"]:
                state = self.state[p]
                t = state["step"] = int(state.get("step", 0)) + 1
                m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * p.grad
                v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * p.grad**2
                size = lr * math.sqrt(1 - b2**t) / (1 - b1**t) if group["correct_bias"] else lr
                p -= size * m / (v.sqrt() + group["eps"])
                p -= lr * group["weight_decay"] * p


def stock_adamw(params, **options):
    return torch.optim.AdamW(params, foreach=False, **options)


def make_params(device="cpu", dtype=torch.float32, shapes=SHAPES, layout=torch.clone):
    """Values that bf16 holds, so that all dtypes start alike."""
    values = (noise(*shape, seed=i).bfloat16() for i, shape in enumerate(shapes))
    return [layout(value.to(device, dtype)).requires_grad_() for value in values]


def give_gradients(params, step, scale=1.0, layout=torch.clone):
    """Multiples of 1/16, none of them zero, times `scale`."""
    for i, param in enumerate(params):
        value = ((8 * noise(*param.shape, seed=100 * step + i + 50)).floor() + 0.5) / 8
        param.grad = layout((value * scale).to(param.device, param.dtype))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, clip=None, like=None, **gradients):
    """After each step, everything is rounded to its dtype in the optimizer `like`."""
    params = params_of(optimizer)
    vars(optimizer).setdefault("start", [param.detach().clone() for param in params])
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step, **gradients)
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
        for param, model in zip(params, snapshot(like), strict=True) if like else ():
            for name, value in ({"param": param} | optimizer.state[param]).items():
                if name != "step":
                    value.data.copy_(value.to(model[name].dtype))
    return optimizer


def snapshot(optimizer):
    """Copies of each parameter and its state."""
    return [
        {"param": param.detach().clone()}
        | {name: torch.as_tensor(v).clone() for name, v in optimizer.state.get(param, {}).items()}
        for param in params_of(optimizer)
    ]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False, equal_nan=True)


def assert_follows(ours, exact, start=None):
    """Compares all state element by element, and each parameter's change since its `start`."""
    start = exact.start if start is None else start
    for mine, wanted, first in zip(snapshot(ours), snapshot(exact), start, strict=True):
        assert mine.keys() == wanted.keys()
        steps = mine.pop("step", 0)
        assert steps == wanted.pop("step", 0)
        param, expected = mine.pop("param"), wanted.pop("param")
        # In 16 bits `exact` is rounded as it goes, and may take the other neighbour at a step.
        places = torch.finfo(param.dtype).eps * (max(int(steps), 1) if param.itemsize > 2 else 1)
        slack = places * torch.maximum(expected.abs(), first.abs())
        change = param.to(expected) - first
        assert_close(
            change, expected - first, name="change of param", dtype=param.dtype, slack=slack
        )
        for name in wanted:
            assert_close(mine[name], wanted[name], name=name)
