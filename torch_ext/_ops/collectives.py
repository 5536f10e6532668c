"""Collectives that can be traced, over a process group given by its name."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules._functions import SyncBatchNorm


def name_if_shared(group: "dist.ProcessGroup | None") -> str | None:
    """The name of a group, or of the default one, if it has more than one rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    return group.group_name if group is not None and dist.get_world_size(group) > 1 else None


def _find(group: Any) -> "dist.ProcessGroup":
    try:
        return torch._C._distributed_c10d._resolve_process_group(group)
    except RuntimeError:
        raise RuntimeError(
            f"torch_ext.batch_norm: expected the name of a live process group, got {group!r}"
        ) from None


# These are ops of our own because PyTorch's functional all-gather can crash gloo on CUDA tensors.
# With NCCL it is the stream that waits, and not the host.
@torch.library.custom_op("torch_ext::_all_gather", mutates_args=())
def all_gather(tensor: Tensor, group: str) -> Tensor:
    """Every rank's tensor, joined along the first dimension."""
    found = _find(group)
    result: Tensor = _empty_gathered(tensor, group)
    dist.all_gather(list(result.chunk(found.size())), tensor, found)
    return result


@all_gather.register_fake
def _empty_gathered(tensor: Tensor, group: str) -> Tensor:
    return tensor.new_empty(_find(group).size() * tensor.size(0), *tensor.shape[1:])


@torch.library.custom_op("torch_ext::_all_sum", mutates_args=())
def all_sum(tensor: Tensor, group: str) -> Tensor:
    result = tensor.clone()
    dist.all_reduce(result, group=_find(group))
    return result


all_sum.register_fake(lambda tensor, group: torch.empty_like(tensor))


def stock_norm(
    input: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: str,
) -> Tensor:
    if not input.is_cuda and not input.is_xpu:
        raise RuntimeError(
            "torch_ext.batch_norm: expected a GPU for a synchronised norm that stock PyTorch "
            f"runs, as under a transform, got {input.device}"
        )
    found = _find(group)
    output: Tensor = SyncBatchNorm.apply(
        input, weight, bias, mean, var, eps, momentum, found, found.size()
    )
    return output
