"""The interface of the causal-conv1d package, on our kernels, for CUDA and the CPU."""

import sys

from torch_ext.causal_conv1d import cpp_functions
from torch_ext.causal_conv1d._interface import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "cpp_functions",
    "install",
]
__version__ = "1.7.0"  # of the interface


def install() -> None:
    """Makes `import causal_conv1d` give this module. Call it before importing whatever does so."""
    own = sys.modules[__name__]
    if sys.modules.get("causal_conv1d", own) is not own:
        raise RuntimeError(
            "torch_ext.causal_conv1d.install: expected to come before `import causal_conv1d`, got "
            "a process that has imported that package"
        )
    aliases = dict.fromkeys(["", ".causal_conv1d_interface", ".causal_conv1d_varlen"], own)
    for suffix, module in (aliases | {".cpp_functions": cpp_functions}).items():
        sys.modules[f"causal_conv1d{suffix}"] = module
