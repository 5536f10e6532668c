import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import Case, noise
from torch_ext.functional import depthwise_conv1d, depthwise_conv2d


class Depthwise(Case):
    name = "depthwise_conv2d"
    ours = staticmethod(depthwise_conv2d)

    @staticmethod
    def stock(input, weight, bias=None, stride=1, padding=0, dilation=1, **activation):
        output = F.conv2d(input, weight, bias, stride, padding, dilation, input.size(-3))
        return activate(output, **activation)

    def keywords(self):
        return {k: v for k, v in self.options.items() if k not in ("k", "multiplier", "bias")}

    def tensors(self):
        k = self.options["k"]
        channels = self.shape[-3] * self.options.get("multiplier", 1)
        tensors = {
            "input": noise(*self.shape, seed=1),
            "weight": noise(channels, 1, *((k, k) if isinstance(k, int) else k), seed=2),
        }
        if self.options.get("bias", True):
            tensors["bias"] = noise(channels, seed=3)
        return tensors


class DepthwiseByDefinition(Depthwise):
    """Stock float64 loops over images and channels, which is too slow when there are many."""

    @staticmethod
    def stock(input, weight, bias, padding):
        k = weight.size(-1)
        windows = F.pad(input.double(), [padding] * 4).unfold(2, k, 1).unfold(3, k, 1)
        output = (windows * weight[:, :, None]).sum((-2, -1)) + bias[:, None, None]
        return output.to(input.dtype)


class Depthwise1d(Depthwise):
    name = "depthwise_conv1d"
    ours = staticmethod(depthwise_conv1d)

    @staticmethod
    def stock(input, weight, bias=None, stride=1, padding=0, dilation=1, **activation):
        if padding == "causal":
            input, padding = F.pad(input, (dilation * (weight.size(2) - 1), 0)), 0
        output = F.conv1d(input, weight, bias, stride, padding, dilation, input.size(-2))
        return activate(output, **activation)

    def tensors(self):
        *leading, length = self.shape
        row = conv((*leading, 1, length), **self.options | {"k": (1, self.options["k"])})
        return {name: t if name == "bias" else t.squeeze(-2) for name, t in row.tensors().items()}


def conv1d(shape, k, **options):
    return Depthwise1d(shape, {"k": k, **options})


def conv(shape, k, **options):
    return Depthwise(shape, {"k": k, **options})


TUNED = [
    conv(shape, k, stride=stride, padding=k // 2)
    for shape in [(6, 24, 7, 7), (3, 10, 14, 14), (2, 8, 37, 70)]
    for k in (3, 5, 7)
    for stride in (1, 2)
]
SMALL_MAPS = [
    conv((19, 24, 14, 14), 7, padding=3),
    conv((35, 24, 7, 8), 7, padding=3, bias=False),
    conv((9, 8, 16, 16), 7, padding=3, activation="silu"),
    conv((17, 40, 3, 9), 5, padding=2),
    conv((3, 16, 13, 4), 7, padding=3, activation="relu"),
]
TYPICAL = [
    conv((2, 8, 8, 8), 3, padding=1),
    conv((3, 8, 9, 10), 7, padding=3),
    conv((2, 8, 6, 18), 5, padding=2),
    conv((2, 8, 9, 8), 5, stride=2, padding=2, activation="silu"),
    conv((2, 4, 6, 7), (2, 3), multiplier=2, dilation=2, padding=1),
    conv((2, 4, 10, 18), 9, padding=4),
    conv1d((2, 8, 200), 4, padding="causal", activation="silu"),
]
TINY = [
    conv((3, 2, 4, 4), 3, padding=1),
    conv((2, 4, 5, 7), 3, stride=2, padding=1, bias=False, activation="relu"),
    conv((2, 2, 5, 4), (2, 3), multiplier=2, padding="same", activation="gelu"),
    conv1d((3, 2, 9), 4, padding="causal", activation="silu"),
]
CASES = [
    *TUNED,
    *SMALL_MAPS,
    conv((23, 24, 5, 17), 7, padding=3),  # a mosaic whose last row of images is short
    *TYPICAL,
    *[conv((2, channels, 9, 9), 3, padding=1) for channels in (1, 3, 7, 58, 130)],
    *[conv((2, 58, 6, 6), k, stride=s, padding=k // 2) for k, s in [(7, 1), (5, 2)]],
    *[conv((2, 4, 11, 12), k, stride=s, padding=(0, k // 2 - 1)) for k in (3, 7) for s in (1, 2)],
    *[conv((2, 6, 6, 6), k, padding=k // 2, activation=a) for k in (3, 5) for a in ACTIVATIONS],
    conv((2, 4, 6, 6), 3, activation="leaky_relu", negative_slope=-0.5),
    conv((1, 2, 5, 700), 5, padding=2),
    conv((1, 2, 3, 2100), 3, padding=1),
    conv((2, 8, 1, 1), 7, padding=3),
    conv((2, 4, 9, 9), 1),
    conv((2, 4, 9, 9), 4, padding="same"),
    conv((2, 4, 9, 9), 3, padding="valid", bias=False),
    conv((2, 4, 9, 9), 3, padding=4),
    conv((2, 4, 12, 13), (1, 11), padding=(0, 5)),
    conv((2, 4, 14, 14), 13, padding=6),
    conv((5, 3, 13, 11), (3, 2), stride=(3, 2), dilation=(2, 3), padding=(1, 2), multiplier=3),
    conv((2, 4, 9, 9), 2, stride=4),
    conv((1, 48, 75, 75), 7, stride=2, padding=3),  # tiles of rows that end inside the image
    conv((3, 37, 15, 14), 9, stride=2, padding=4),
    conv((3, 5, 15, 14), 5, stride=(1, 2), padding=(3, 1), activation="silu"),
    conv((2, 3, 23, 22), 5, stride=(4, 2), padding=5, dilation=(2, 4)),
    conv((4, 9, 9), 3, padding=1),
    *[conv((2, 6, 14, 14), k, padding=k // 2, activation="gelu") for k in (11, 17, 19, 27)],
    conv((1, 18, 37, 70), 31, padding=15),
    conv((1, 2, 70, 150), 9, padding=4),
    *[
        conv((2, 6, 30, 28), k, padding="same")
        for k in [(21, 1), (51, 5), (5, 51), (60, 60), (8, 10)]
    ],
    *[
        conv((2, 6, 20, 21), k, padding="same", dilation=d)
        for k, d in [(3, 2), (3, 12), (5, 2), (7, 3)]
    ],
    *[conv1d((2, 8, 1009), k, padding="same") for k in (1, 2, 7, 31, 32, 33, 75)],
    *[conv1d((2, 3, 1001), k, padding="same") for k in (7, 31)],
    *[conv1d((3, c, 601), 4, padding=3, activation="silu") for c in (1, 7, 58)],
    *[conv1d((2, 4, 170), 5, padding="causal", activation=a) for a in ACTIVATIONS],
    conv1d((2, 4, 1153), 16, padding="valid", activation="gelu", bias=False),
    conv1d((19, 4, 50), 15, padding=7),
    *[conv1d((5, 37, 75), k, padding="same") for k in (3, 8, 9, 17, 24, 25, 32)],
    *[conv1d((7, 40, 75), k, padding=p) for k, p in [(5, 0), (9, 8), (18, "same"), (32, "causal")]],
    conv1d((41, 72, 3), 15, padding=7, activation="relu", bias=False),
    conv1d((3, 3, 5003), 7, padding="same", dilation=5, activation="relu"),  # in tiles
    conv1d((2, 3, 900), 2, padding="valid", dilation=200),
    conv1d((2, 6, 120), 11, padding="same", dilation=3),
    *[conv((3, 67, 11, 19), k, stride=s, padding=k // 2) for k in (3, 5, 7) for s in (1, 2)],
    conv((11, 3, 14, 15), 7, stride=4, padding=3),
    conv((9, 4, 9, 9), 3, padding=1, multiplier=2),
    conv1d((2, 4, 300), 3, padding="causal", dilation=64),
    conv1d((2, 4, 300), 87, padding="same", dilation=2),
    conv1d((2, 4, 300), 5, padding=9, stride=2, multiplier=2),
    conv1d((2, 4, 1), 4, padding="causal"),
    conv1d((4, 200), 4),
]
