import torch.nn.functional as F

ACTIVATIONS = ["relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu"]


def activate(values, activation=None, negative_slope=0.01):
    if activation == "leaky_relu":
        return F.leaky_relu(values, negative_slope)
    return getattr(F, activation)(values) if activation else values
