import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import Case, noise
from torch_ext.functional import group_norm, instance_norm


class GroupNorm(Case):
    name = "group_norm"
    ours = staticmethod(group_norm)

    @staticmethod
    def stock(input, activation=None, **others):
        return activate(F.group_norm(input.contiguous(), **others), activation, 0.01)

    def keywords(self):
        return {k: v for k, v in self.options.items() if k not in ("vectors", "tracks")}

    def tensors(self):
        channels, ones = self.shape[1], [1] * (len(self.shape) - 2)
        vectors = {"weight": 1 + noise(channels, seed=3) / 2, "bias": noise(channels, seed=4)}
        input = 2 * noise(*self.shape, seed=1) + noise(*self.shape[:2], *ones, seed=2)
        return {"input": input, **{k: vectors[k] for k in self.options.get("vectors", vectors)}}


class InstanceNorm(GroupNorm):
    name = "instance_norm"
    ours = staticmethod(instance_norm)
    buffers = "running_mean", "running_var"

    @staticmethod
    def stock(input, activation=None, **others):
        if not len(input):  # which stock cannot reshape
            return input * others["weight"].sum() * others["bias"].sum()
        return activate(F.instance_norm(input.contiguous(), **others), activation, 0.01)

    def tensors(self):
        mean, spread = (noise(self.shape[1], seed=seed) for seed in (5, 6))
        running = {"running_mean": mean, "running_var": 2 + spread.abs()}
        return super().tensors() | (running if self.options.get("tracks") else {})


def group(shape, groups, **options):
    return GroupNorm(shape, {"num_groups": groups, **options})


def instance(shape, **options):
    return InstanceNorm(shape, options)


TYPICAL = [
    group((3, 24, 6, 8), 4, activation="silu"),
    instance((2, 10, 3, 5, 7), activation="gelu"),
]
TINY = [group((3, 4, 4, 5), 2, activation="silu"), instance((3, 4, 4, 5))]
CASES = [
    *TYPICAL,
    *[group((2, 16, 5, 8), 2, activation=name) for name in ACTIVATIONS],
    *[group((2, c, 7, 7), g) for c, g in [(1, 1), (6, 6), (58, 2), (320, 32), (520, 1)]],
    group((5, 48), 3, eps=0.1),
    group((2, 12, 333), 4, vectors=()),
    group((2, 8, 3, 4, 8), 2, vectors=("weight",)),
    group((1, 8, 96, 100), 2, activation="silu"),
    instance((2, 3, 75, 71), activation="leaky_relu", vectors=()),
    instance((3, 8, 40), tracks=True, momentum=0.3),
    instance((3, 8, 6, 8), tracks=True, use_input_stats=False, activation="relu"),
]
