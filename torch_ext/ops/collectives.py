"""Collectives that can be traced, over a process group given by its name."""

import torch
import torch.distributed as dist
from torch import Tensor


def name_if_shared(group: "dist.ProcessGroup | None") -> str | None:
    """The name of a group, or of the default one, if it has more than one rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    return group.group_name if group is not None and dist.get_world_size(group) > 1 else None


def all_gather(tensor: Tensor, group: str) -> Tensor:
    """Every rank's tensor, joined along the first dimension."""
    size = dist.distributed_c10d._get_group_size_by_name(group)  # type: ignore[arg-type]
    return _wait(torch.ops._c10d_functional.all_gather_into_tensor(tensor, size, group))


def all_sum(tensor: Tensor, group: str) -> Tensor:
    return _wait(torch.ops._c10d_functional.all_reduce(tensor, "sum", group))


def _wait(pending: Tensor) -> Tensor:
    """On a GPU it is the stream that waits, and not the host."""
    result: Tensor = torch.ops._c10d_functional.wait_tensor(pending)
    return result
