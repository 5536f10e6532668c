import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import KINKS, Case, noise
from torch_ext.functional import depthwise_conv2d_glu


def halves(input, weight, bias=None, padding=1, input_activation=None, interleaved=False, **slope):
    both = F.conv2d(
        activate(input, input_activation, **slope), weight, bias, 1, padding, 1, input.size(-3)
    )
    return (both[..., 0::2, :, :], both[..., 1::2, :, :]) if interleaved else both.chunk(2, -3)


class Glu(Case):
    name = "depthwise_conv2d_glu"
    ours = staticmethod(depthwise_conv2d_glu)

    @staticmethod
    def stock(gate="silu", **others):
        values, gates = halves(**others)
        return values * activate(gates, gate, others.get("negative_slope", 0.01))

    def kinks(self, arguments):
        keywords = self.keywords()
        return KINKS.get(keywords.pop("gate", None), []), halves(**arguments, **keywords)[1]

    def keywords(self):
        return {k: v for k, v in self.options.items() if k != "bias"}

    def tensors(self):
        channels = self.shape[-3]
        tensors = {
            "input": noise(*self.shape, seed=1),
            "weight": noise(channels, 1, 3, 3, seed=2) / 2,
        }
        if self.options.get("bias", True):
            tensors["bias"] = noise(channels, seed=3)
        return tensors


def glu(shape, **options):
    return Glu(shape, options)


TYPICAL = [glu((2, 8, 8, 8), input_activation="silu"), glu((2, 12, 5, 7), interleaved=True)]
TINY = [glu((3, 4, 4, 5), input_activation="gelu", interleaved=True)]
CASES = [
    *TYPICAL,
    *[glu((2, c, 6, 9), interleaved=i) for c in (2, 6, 14, 116, 130) for i in (False, True)],
    *[glu((2, 8, 6, 6), input_activation=a, gate=a) for a in (None, *ACTIVATIONS)],
    *[
        glu((2, 4, 7, 6), padding=p, input_activation="silu")
        for p in (0, (0, 2), 3, "same", "valid")
    ],
    glu((2, 4, 6, 6), gate="leaky_relu", negative_slope=-0.5, bias=False),
    glu((2, 8, 1, 1)),
    glu((1, 4, 70, 130), input_activation="silu"),
    glu((4, 5, 5)),
]
