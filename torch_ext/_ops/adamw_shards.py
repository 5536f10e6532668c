"""Where a parameter's elements are: its device, and the ranks that hold its other shards."""

import gc
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_FLAT_GROUPS = WeakIdKeyDictionary()


class Place(NamedTuple):
    device: torch.device
    process_groups: tuple["dist.ProcessGroup", ...] = ()  # over which its tensors are sharded


def is_dtensor(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and so seldom there
    return module is not None and issubclass(kind, module.DTensor)


def has_flat_shards(params: Iterable[Tensor]) -> bool:
    """Whether FSDP1 manages any. Its shards are plain tensors."""
    return "torch.distributed.fsdp" in sys.modules and any(map(_is_flattened, params))


def place_of(param: Any, clips: bool) -> Place:
    if not is_dtensor(type(param)):
        return Place(param.device, _flat_groups(param) if clips and _is_flattened(param) else ())
    if any(placement.is_partial() for placement in param.placements):
        raise RuntimeError(
            f"torch_ext.adamw: expected sharded or replicated parameters, got {param.placements}"
        )
    sharded = [d for d, placement in enumerate(param.placements) if not placement.is_replicate()]
    return Place(param.device, tuple(map(param.device_mesh.get_group, sharded)))


def norm_over_ranks(share: Tensor, place: Place) -> Tensor:
    for group in place.process_groups:
        is_offloaded = share.is_cpu and dist.get_backend(group) == "nccl"
        square = share.square().cuda() if is_offloaded else share.square()
        dist.all_reduce(square, group=group)
        share = square.sqrt().to(share.device)
    return share


def local(value: Any) -> Any:
    """This rank's elements, as real numbers."""
    if is_dtensor(type(value)):
        value = value.to_local()
    if isinstance(value, Tensor) and value.is_complex():
        value = torch.view_as_real(value)
    return value


def local_gradient(param: Any, grad: Any) -> Any:
    if is_dtensor(type(param)) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad.resolve_conj() if grad.is_complex() else grad)


def is_within_zero_redundancy() -> bool:
    """Whether ZeroRedundancyOptimizer is the caller. It hands over only this rank's parameters."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.distributed.optim.zero_redundancy_optimizer" in callers


def _is_flattened(param: Tensor) -> bool:
    return "_fsdp_flattened" in vars(param)


def _flat_groups(param: Tensor) -> tuple["dist.ProcessGroup", ...]:
    # Nothing leads from a parameter to the handle that knows its ranks, so the heap is searched.
    if param not in _FLAT_GROUPS:
        from torch.distributed.fsdp._flat_param import FlatParamHandle

        for handle in gc.get_objects():
            if type(handle) is FlatParamHandle and hasattr(handle, "flat_param"):
                groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
                for owned in (handle.flat_param, *(handle.flat_param._params or ())):
                    _FLAT_GROUPS[owned] = groups
    if param not in _FLAT_GROUPS:
        raise RuntimeError(
            "torch_ext.adamw: expected the FullyShardedDataParallel of each shard with "
            "max_grad_norm, got a shard without; drop max_grad_norm, and call that module's "
            "clip_grad_norm_ before each step"
        )
    found: tuple[dist.ProcessGroup, ...] = _FLAT_GROUPS[param]
    return found
