import torch.nn.functional as F

from tests.cases.activation import activate
from tests.cases.depthwise import Depthwise
from tests.checks import noise
from torch_ext.functional import depthwise_conv3d


class Depthwise3d(Depthwise):
    name = "depthwise_conv3d"
    ours = staticmethod(depthwise_conv3d)

    @staticmethod
    def stock(input, weight, bias=None, stride=1, padding=0, dilation=1, **activation):
        output = F.conv3d(input, weight, bias, stride, padding, dilation, input.size(-4))
        return activate(output, **activation)

    def tensors(self):
        k, channels = self.options["k"], self.shape[-4] * self.options.get("multiplier", 1)
        weight = noise(channels, 1, *((k,) * 3 if isinstance(k, int) else k), seed=2)
        bias = {"bias": noise(channels, seed=3)} if self.options.get("bias", True) else {}
        return {"input": noise(*self.shape, seed=1), "weight": weight, **bias}


def conv3d(shape, k, **options):
    return Depthwise3d(shape, {"k": k, **options})


STRIDES = 1, 2, (1, 2, 2)

TYPICAL = [
    conv3d((2, 4, 3, 5, 6), 3, padding=1),
    conv3d((2, 3, 4, 5, 5), 5, stride=(1, 2, 2), padding=2),
    conv3d((2, 4, 3, 4, 6), (1, 3, 3), padding=(0, 1, 1)),
]
TINY = [conv3d((3, 2, 4, 3, 5), 3, stride=(1, 2, 2), padding=1, activation="silu")]
CASES = [
    *TYPICAL,
    *[
        conv3d(shape, k, stride=stride, padding=k // 2)
        for shape in [(2, 5, 9, 19, 11), (1, 32, 6, 10, 14)]
        for k in (3, 5)
        for stride in STRIDES
    ],
    *[
        conv3d((1, 3, 8, 9, 12), k, stride=s, padding=(0, k // 2 - 1, 1))
        for k in (3, 5)
        for s in (1, 2)
    ],
    conv3d((1, 70, 2, 3, 4), 3, padding=1, bias=False),
    conv3d((3, 1, 40, 2, 2), 5, padding="same", activation="relu"),
    conv3d((2, 4, 1, 1, 1), 3, padding=1),
    conv3d((2, 6, 7, 4, 5), (5, 1, 1), padding=(2, 0, 0)),
    conv3d((2, 3, 7, 4, 5), (3, 1, 1), stride=(2, 1, 1), multiplier=2),
    conv3d((2, 8, 3, 9, 9), (1, 5, 5), stride=(1, 2, 2), padding=(0, 2, 2), bias=False),
    conv3d((2, 3, 3, 6, 6), (1, 3, 3), multiplier=2),
    conv3d((1, 4, 8, 8, 9), 7, padding=3),
    conv3d((2, 3, 5, 6, 7), (2, 4, 3), padding="same", dilation=(3, 1, 2)),
    conv3d((2, 17, 7, 35, 9), (3, 2, 3), stride=(3, 2, 4), padding=(2, 3, 1), multiplier=3),
    conv3d((2, 3, 9, 9, 9), 2, stride=3, dilation=2, padding=3),
    conv3d((4, 4, 5, 6), 3, padding=1),
]
