import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import Case, noise
from torch_ext.functional import depthwise_conv2d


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


def conv(shape, k, **options):
    return Depthwise(shape, {"k": k, **options})


TUNED = [
    conv(shape, k, stride=stride, padding=k // 2)
    for shape in [(6, 24, 7, 7), (3, 10, 14, 14), (2, 8, 37, 70)]
    for k in (3, 5, 7)
    for stride in (1, 2)
]
TYPICAL = [
    conv((2, 8, 8, 8), 3, padding=1),
    conv((3, 8, 9, 10), 7, padding=3),
    conv((2, 8, 9, 8), 5, stride=2, padding=2, activation="silu"),
    conv((2, 4, 6, 7), (2, 3), multiplier=2, dilation=2, padding=1),
]
TINY = [
    conv((3, 2, 4, 4), 3, padding=1),
    conv((2, 4, 5, 7), 3, stride=2, padding=1, bias=False, activation="relu"),
    conv((2, 2, 5, 4), (2, 3), multiplier=2, padding="same", activation="gelu"),
]
CASES = [
    *TUNED,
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
    conv((4, 9, 9), 3, padding=1),
]
