"""A call's arguments, and all else about it that decides which kernels run."""

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_ext._ops import dispatch
from torch_ext.fusion._replay import device
from torch_ext.fusion._source import effects

PLAIN_TENSORS = Tensor, torch.nn.Parameter
CONSTANTS = type(None), int, float, complex, str, bytes, Enum, torch.dtype, torch.device


class Nest:
    """Arguments or results, as their distinct tensors and a way to put others in their place."""

    def __init__(self, value: object) -> None:
        self._leaves, self._structure = pytree.tree_flatten(value, _is_size)
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}  # from a leaf to its tensor
        known: dict[int, int] = {}
        for place, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                self._places[place] = known.setdefault(id(leaf), len(known))
                self.tensors += [leaf] * (len(known) > len(self.tensors))
                self._leaves[place] = None

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        leaves = list(self._leaves)
        for place, index in self._places.items():
            leaves[place] = tensors[index]
        return pytree.tree_unflatten(leaves, self._structure)

    def oddity(self, place: torch.device) -> str | None:
        """What it holds that a graph can neither copy nor take for a constant."""
        for leaf in self._leaves:
            if not isinstance(leaf, (*CONSTANTS, torch.Size)):
                return f"a {type(leaf).__name__}"
        for tensor in self.tensors:
            if not is_plain(tensor):
                return f"a {type(tensor).__name__} that is not plain and dense"
            if tensor.device != place:
                return f"a tensor on {tensor.device}"
        return None

    def description(self) -> Hashable:
        tensors = ((t.shape, t.stride(), t.dtype, t.requires_grad) for t in self.tensors)
        constants = ((type(leaf), leaf) for leaf in self._leaves)
        return Structure(self._structure), *self._places.items(), *tensors, *constants


class Structure:
    """A tree's structure as a key. Some kinds of node have no hash."""

    def __init__(self, spec: pytree.TreeSpec) -> None:
        self._spec = spec

    def __hash__(self) -> int:
        return self._spec.num_nodes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._spec == other._spec


class Call:
    def __init__(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> None:
        self.arguments, self.keywords = arguments, keywords
        self.nest = Nest((arguments, keywords))
        places = (tensor.device for tensor in self.nest.tensors)
        self.device = next((place for place in places if place.type == device.TYPE), None)

    def signature(self) -> Hashable:
        """A string says why there is none."""
        assert self.device is not None
        if oddity := self.nest.oddity(self.device):
            return f"it is passed {oddity}"
        return self.nest.description(), self.device, _modes()


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in PLAIN_TENSORS and is_dense


def is_in_plain_sight() -> bool:
    """Whether nothing else is recording, transforming or repeating what runs now."""
    return not (
        dispatch.is_traced(_ANY_TENSOR)
        or dispatch.in_func_transform()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._current_graph_task_id() != -1
        or has_saved_tensor_hooks()
        or effects.has_global_hooks()
        or torch.is_anomaly_enabled()
    )


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _is_size(value: object) -> bool:
    return type(value) is torch.Size


def _modes() -> Hashable:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.TYPE) and torch.get_autocast_dtype(device.TYPE),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


_ANY_TENSOR = torch.empty(0, device="cpu")
