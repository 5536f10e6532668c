"""Drop-in PyTorch layers that run at the speed of memory."""

from torch_ext import dtypes, functional, graph, nn, optim
from torch_ext.fusion.accelerate import accelerate

__all__ = ["accelerate", "dtypes", "functional", "graph", "nn", "optim"]
__version__ = "0.1.0"
