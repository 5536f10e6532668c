"""Drop-in PyTorch layers that run at the speed of memory."""

from torch_ext import functional, nn, optim
from torch_ext.fusion.accelerate import accelerate

__all__ = ["accelerate", "functional", "nn", "optim"]
__version__ = "0.1.0"
