import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import Case, noise
from torch_ext.functional import batch_norm


class BatchNorm(Case):
    name = "batch_norm"
    ours = staticmethod(batch_norm)
    images = ("input", "residual", "grad_output")
    buffers = ("running_mean", "running_var")

    @staticmethod
    def stock(input, residual=None, activation=None, negative_slope=0.01, **others):
        output = F.batch_norm(input, **others)
        return activate(
            output if residual is None else output + residual, activation, negative_slope
        )

    def keywords(self):
        own = ("affine", "tracks", "adds")
        untracked = {} if self.options.get("tracks", True) else dict.fromkeys(self.buffers)
        return {k: v for k, v in self.options.items() if k not in own} | untracked

    def tensors(self):
        channels = self.shape[1]
        offsets = noise(channels, seed=7).view(-1, *[1] * (len(self.shape) - 2))
        tensors = {"input": 2 * noise(*self.shape, seed=1) + offsets}
        if self.options.get("tracks", True):
            tensors["running_mean"] = noise(channels, seed=2)
            tensors["running_var"] = 1 + noise(channels, seed=3).square()
        if self.options.get("affine", True):
            tensors["weight"], tensors["bias"] = (
                2 * noise(channels, seed=4),
                noise(channels, seed=5),
            )
        if self.options.get("adds"):
            tensors["residual"] = noise(*self.shape, seed=6)
        return tensors


def norm(shape, training=True, **options):
    return BatchNorm(shape, {"training": training, **options})


TYPICAL = [
    norm((2, 8, 8, 8), activation="silu"),
    norm((3, 10, 7, 7), activation="relu", adds=True),
    norm((2, 8, 5, 6), training=False, activation="gelu", adds=True),
]
TINY = [
    norm((3, 2, 4, 4)),
    norm((3, 4, 5, 3), activation="relu", adds=True),
    norm((3, 2, 4, 4), training=False, activation="silu", adds=True),
]
CASES = [
    *TYPICAL,
    *[norm(shape) for shape in [(33, 20), (5, 6, 17), (2, 4, 3, 5, 6), (9, 6, 1, 1), (1, 3, 4, 4)]],
    *[norm((4, c, 9, 9), activation="relu", adds=True) for c in (1, 3, 7, 58, 130)],
    *[
        norm((3, 12, 6, 6), activation=a, adds=adds)
        for a in (None, *ACTIVATIONS)
        for adds in (False, True)
    ],
    *[  # whole chunks in either layout, for which a GPU has a loop for each of these
        norm((5, 16, 8, 9), activation=a, adds=adds)
        for a, adds in [
            (None, False),
            ("relu", False),
            ("relu6", False),
            ("relu", True),
            ("hardswish", False),
        ]
    ],
    *[  # taken as rows of several planes or pixels
        norm(shape, activation="relu", adds=adds)
        for shape in [(17, 24, 7, 7), (16, 10, 14, 14), (16, 57, 3, 4), (40, 8, 19, 19)]
        for adds in (False, True)
    ],
    norm((16, 24, 5, 5), training=False, activation="silu"),
    *[norm((3, 12, 6, 6), False, activation=a, adds=True) for a in (None, "relu6")],
    norm((3, 4, 6, 6), activation="leaky_relu", negative_slope=-0.5, adds=True),
    norm((3, 4, 6, 6), affine=False, activation="relu"),
    norm((3, 4, 6, 6), tracks=False, eps=0.5),
    norm((3, 4, 6, 6), momentum=0.75),
    norm((12, 1100, 2, 2), activation="relu"),
    norm((24, 3, 75, 75), activation="relu", adds=True),
    norm((16, 40, 28, 28), activation="hardswish"),
]
