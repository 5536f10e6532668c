"""Drop-in PyTorch layers that run at the speed of memory."""

from torch_ext import causal_conv1d, dtypes, functional, graph, nn, optim
from torch_ext.fusion._accelerate import accelerate
from torch_ext.fusion._explain import explain
from torch_ext.fusion._revert import revert

__all__ = [
    "accelerate",
    "causal_conv1d",
    "dtypes",
    "explain",
    "functional",
    "graph",
    "nn",
    "optim",
    "revert",
]
__version__ = "0.2.0"
