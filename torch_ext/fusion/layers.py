"""The names that pickled models refer to.

0.1 made a class from a mixin and a stock class. Such a module now opens with its stock class.
"""

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops.batch_norm import Norm
from torch_ext._ops.run import call
from torch_ext.fusion._attachment import attach
from torch_ext.nn.batch_norm import SyncSurvivor


class FusingBlock: ...


class FusingSequential: ...


class FusingNormAct: ...


class FusingGate: ...


def _new_mixed(mixin: type, base: type[Module]) -> Module:
    if mixin is FusingNormAct and base is torch.nn.SyncBatchNorm:
        base = SyncNormAct
    return attach(object.__new__(base))


class NormActSurvivor(SyncSurvivor):
    """Keeps the children of one of timm's norms at work after `convert_sync_batchnorm`."""

    def sync_class(self) -> type[torch.nn.SyncBatchNorm]:
        return SyncNormAct


class SyncNormAct(torch.nn.SyncBatchNorm):
    drop: Module
    act: Module

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.act(self.drop(call(x, Norm.from_layer(self))))
        return result
