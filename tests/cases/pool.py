import torch
import torch.nn.functional as F

from tests.checks import Case, noise
from torch_ext import functional


class Pool(Case):
    @property
    def ours(self):
        return getattr(functional, self.name)

    def stock(self, input, **options):
        # Stock's channels-last backward on CUDA is wrong with padding.
        is_refused = input.dim() == 5 and input.itemsize == 2 and input.is_cpu
        if is_refused and not torch.is_autocast_enabled("cpu"):
            return self.stock(input.float(), **options).to(input.dtype)
        return getattr(F, self.name)(input.contiguous(), **options)

    @property
    def name(self):
        return "adaptive_" * ("output_size" in self.options) + f"avg_pool{len(self.shape) - 2}d"

    def tensors(self):
        return {"input": noise(*self.shape, seed=1)}


def pool(shape, kernel_size, stride=None, padding=0, **options):
    stride = {} if stride is None else {"stride": stride}
    return Pool(shape, {"kernel_size": kernel_size, **stride, "padding": padding, **options})


def adaptive(shape, output_size):
    return Pool(shape, {"output_size": output_size})


UNCOUNTED = {"count_include_pad": False}
ROW_WINDOWS = [(2, 2, 0), (3, 1, 1), (3, 2, 1), (4, 4, 0), (5, 1, 2)]

TYPICAL = [
    pool((2, 8, 8, 16), 3, 1, 1, **UNCOUNTED),
    pool((2, 10, 90), 25, 1, 12),
    adaptive((2, 8, 7, 7), 1),
    pool((2, 8, 5, 4, 8), 3, 2, 1, **UNCOUNTED),
]
TINY = [
    pool((3, 2, 5, 6), 3, 2, 1, ceil_mode=True, **UNCOUNTED),
    pool((3, 2, 9), 2),
    adaptive((3, 2, 5, 7), (2, 3)),
    adaptive((3, 2, 7), 1),
    pool((3, 2, 4, 5, 6), 2),
    adaptive((3, 2, 5, 4, 7), (2, 3, 2)),
]
CASES = [
    *TYPICAL,
    *TINY,
    *[pool((2, 8, 20, 24), *window, **UNCOUNTED) for window in ROW_WINDOWS],
    *[pool((3, 8, 48), *window) for window in ROW_WINDOWS],
    *[pool((2, c, 7, 9), 3, 1, 1) for c in (1, 3, 7, 58, 130)],
    pool((2, 5, 14, 14), 2),
    pool((2, 8, 9, 11), (2, 3), (3, 1), (1, 0), ceil_mode=True),
    pool((2, 8, 9, 11), 3, 2, 1, ceil_mode=True, divisor_override=-5),
    pool((2, 8, 1, 1), 2, ceil_mode=True, **UNCOUNTED),
    pool((2, 8, 30, 31), 2, 7),
    pool((2, 8, 17, 19), 7, 1, 3, **UNCOUNTED),
    pool((2, 8, 40, 45), 31, 1, 15, **UNCOUNTED),
    pool((2, 8, 40, 12), (21, 1), 1, (10, 0)),
    pool((2, 8, 6, 70), (2, 32), (2, 16)),
    pool((2, 8, 744), 25, 1),
    pool((1, 3, 2500), 12, 1, 6, **UNCOUNTED),
    pool((2, 8, 1700), 160, 80),
    pool((2, 6, 700), 160, 3, 50, ceil_mode=True, **UNCOUNTED),
    pool((1, 8, 3000), 1000, 1, 500, **UNCOUNTED),
    pool((1, 2, 20000), 9000, 500),
    pool((67, 1, 50), 4, 3),
    *[pool((3, 5, 401), k, s, k // 2, **UNCOUNTED) for k, s in [(4, 2), (7, 2), (8, 1), (51, 1)]],
    *[pool((1, 2, 19001), k, s, 1, ceil_mode=True) for k, s in [(3, 2), (5, 1), (100, 1)]],
    *[pool((2, 5, 13, 35), k, s, k // 2, **UNCOUNTED) for k in (2, 3, 4, 5) for s in (1, 2)],
    *[pool((1, 2, 150, 131), 3, s, ceil_mode=True) for s in (1, 2)],  # in bands of rows
    adaptive((2, 16, 56, 56), 1),
    adaptive((1, 2, 130, 130), 1),
    adaptive((5, 3, 1, 3), 1),
    adaptive((3, 264, 4, 4), 1),
    pool((3, 3, 96), 24, 16, 8, ceil_mode=True, **UNCOUNTED),
    adaptive((2, 8, 60, 50), (2, 3)),
    adaptive((2, 8, 13, 10), (7, 1)),
    adaptive((2, 8, 3, 5), (7, 11)),
    adaptive((2, 8, 1, 1), (7, 7)),
    adaptive((2, 8, 6, 6), (6, 6)),
    adaptive((2, 8, 1000), 7),
    adaptive((2, 8, 3), 100),
    *[pool((2, 8, 7, 10, 16), *window, **UNCOUNTED) for window in ROW_WINDOWS],
    *[pool((2, c, 6, 7, 9), *window) for c in (1, 6, 7) for window in ROW_WINDOWS[:3]],
    pool((2, 8, 9, 9, 8), (2, 3, 1), (4, 1, 2), (1, 0, 0), ceil_mode=True, divisor_override=3),
    pool((2, 8, 8, 6, 16), (3, 2, 2), (1, 2, 2)),
    pool((2, 8, 3, 6, 8), (1, 2, 2)),
    pool((2, 8, 7, 3, 5), (3, 1, 1), (2, 1, 1), (1, 0, 0), **UNCOUNTED),
    pool((2, 8, 9, 7, 7), (8, 7, 7), 1),
    adaptive((2, 8, 4, 7, 7), 1),
    adaptive((2, 8, 4, 7, 7), (None, 1, 1)),
    adaptive((2, 8, 13, 10, 9), (3, 7, 2)),
    adaptive((2, 8, 2, 3, 5), (5, 7, 4)),
]
