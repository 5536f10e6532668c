import torch
import torch.nn.functional as F

from tests.checks import Case, noise
from torch_ext.functional import max_pool2d


class MaxPool(Case):
    name = "max_pool2d"
    ours = staticmethod(max_pool2d)
    stock = staticmethod(F.max_pool2d)

    def tensors(self):
        """Values that every dtype holds exactly, so that all have the same winners. Where there
        are few, as for numerical derivatives, none ties."""
        values = noise(*self.shape, seed=1)
        if values.numel() <= 256:
            values = (values.flatten().argsort().view_as(values).to(torch.float64) - 128) / 64
        return {"input": values.bfloat16().half().double()}


def max_pool(shape, kernel_size, stride=None, padding=0, **options):
    stride = {} if stride is None else {"stride": stride}
    return MaxPool(shape, {"kernel_size": kernel_size, **stride, "padding": padding, **options})


TYPICAL = [max_pool((2, 8, 12, 16), 3, 2, 1), max_pool((2, 8, 9, 7), (2, 3), 1, 1)]
TINY = [max_pool((3, 2, 5, 6), 3, 2, 1, ceil_mode=True)]
CASES = [
    *TYPICAL,
    *TINY,
    *[
        max_pool((2, 16, 13, 18), k, s, pad, ceil_mode=ceil)
        for k, s in [(3, 2), (2, 2), (3, 1)]
        for pad, ceil in [(0, False), (0, True), (1, False), ((1, 0), True)]
    ],
    *[max_pool((2, c, 7, 9), 3, 2, 1) for c in (1, 3, 58, 136)],
    max_pool((1, 8, 90, 70), 3, 2, 1),
    max_pool((2, 8, 1, 1), 2, ceil_mode=True),
    max_pool((2, 8, 1, 2), 3, 2, 1),
    max_pool((2, 8, 6, 6), 1, 2),
    max_pool((2, 8, 30, 31), 2, 7),
    *[max_pool((2, 8, 10, 11), k, 1, pad) for k, pad in [(5, 2), (5, 0), (9, 4)]],
    max_pool((2, 8, 2, 1), 5, 1, 2),
    max_pool((2, 8, 40, 70), 3, (2, 1), 1, dilation=(2, 3)),
    max_pool((2, 8, 17, 18), 16, 1),
    max_pool((2, 8, 20, 40), 17, 3, 8),
    max_pool((4, 5, 5), 2),
]
