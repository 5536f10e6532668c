"""Cases whose steps host a norm, and what they share."""

import torch.nn.functional as F

from tests.cases.activation import activate
from tests.checks import KINKS, noise
from torch_ext._ops.batch_norm import Norm

VECTORS = "mean", "var", "scale", "shift"


def norm_vectors(channels, seed, prefix=""):
    values = noise(4, channels, seed=seed) / 2
    values[1:3] = values[1:3].abs() + 0.75
    return {prefix + name: v.bfloat16().double() for name, v in zip(VECTORS, values, strict=True)}


def our_norm(vectors, training, activation, prefix=""):
    return Norm(*(vectors[prefix + name] for name in VECTORS), training, activation=activation)


def stock_norm(x, vectors, training, activation, prefix=""):
    z = F.batch_norm(x, *(vectors[prefix + name] for name in VECTORS), training)
    return activate(z, activation, 0.01)


def clear_of_kinks(x, vectors, training, activation, prefix=""):
    """Moves the inputs that a rounding could carry over a kink of the norm's activation.

    Each would flip a gradient in stock too, and the tolerance follows stock's error.
    """
    x = x.bfloat16().double()
    for _ in range(4 * (activation in KINKS)):
        copies = {name: vector.clone() for name, vector in vectors.items()}
        z = stock_norm(x, copies, training, None, prefix)
        for kink in KINKS[activation]:
            x += 0.5 * (z - kink).sign() * ((z - kink).abs() < 0.05)
        x.copy_(x.bfloat16())
    return x
