"""Declare, build, execute: the Python graph API of cuDNN-frontend and hipDNN, on our kernels."""

from torch_ext.dtypes import DataType as data_type
from torch_ext.graph._errors import GraphNotSupportedError
from torch_ext.graph._graph import build_plan_policy, heur_mode, pygraph
from torch_ext.graph._handle import Handle, create_handle, destroy_handle, get_stream, set_stream
from torch_ext.graph._nodes import convolution_mode
from torch_ext.graph._plan import Plan
from torch_ext.graph._tensor import tensor

cudnnGraphNotSupportedError = GraphNotSupportedError

__all__ = [
    "GraphNotSupportedError",
    "Handle",
    "Plan",
    "build_plan_policy",
    "convolution_mode",
    "create_handle",
    "cudnnGraphNotSupportedError",
    "data_type",
    "destroy_handle",
    "get_stream",
    "heur_mode",
    "pygraph",
    "set_stream",
    "tensor",
]
