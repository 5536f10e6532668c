"""Declare, build, execute: the Python graph API of cuDNN-frontend and hipDNN, on our kernels."""

from torch_ext.dtypes import DataType as data_type
from torch_ext.graph import ops
from torch_ext.graph._decorators import graph, graph_cache, jit
from torch_ext.graph._errors import GraphNotSupportedError
from torch_ext.graph._front import Graph
from torch_ext.graph._graph import build_plan_policy, heur_mode, pygraph
from torch_ext.graph._handle import Handle, create_handle, destroy_handle, get_stream, set_stream
from torch_ext.graph._operators.convolution import convolution_mode
from torch_ext.graph._operators.sample_norm import norm_forward_phase
from torch_ext.graph._plan import Plan
from torch_ext.graph._tensor import tensor

cudnnGraphNotSupportedError = GraphNotSupportedError

__version__ = "1.23.0"  # of the cuDNN-frontend that this follows


def backend_version() -> int:
    """That of the cuDNN whose nodes these follow, since programs compare it before they use one."""
    return 92200


def backend_version_string() -> str:
    return "9.22.0"


def create_kernel_cache() -> object:
    """For `pygraph(kernel_cache=)`. It holds nothing, as no kernel is compiled."""
    return object()


__all__ = [
    "Graph",
    "GraphNotSupportedError",
    "Handle",
    "Plan",
    "backend_version",
    "backend_version_string",
    "build_plan_policy",
    "convolution_mode",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "destroy_handle",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "jit",
    "norm_forward_phase",
    "ops",
    "pygraph",
    "set_stream",
    "tensor",
]
